"""The three parts of an update: `zero_grad`, `backward` and `step`, each sent through its hooks.

`step` is given the work of the window's last batch as a closure::

    step(closure)
        optimizer_step               by default: evaluate(), and then optimizer.step()
            evaluate()
                closure()            the forward pass, zero_grad and backward
                the gradient hooks   sync, prepare, transform, look, and perhaps skip
        count the update, and step the schedulers
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import attrs
import torch

from trainbus._bus.bus import Bus
from trainbus._bus.suggestions import warn_if_ignored
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._state.log_router import LogRouter
from trainbus._state.run_state import RunState
from trainbus._undo.buffers import Buffers, Holders
from trainbus._update.call_counting import closure_parameter, counting_calls
from trainbus._update.torch_shortcuts import changes_in_place, quick_backward
from trainbus.inspection import is_automatic

_NO_OPTIONS: Mapping[str, Any] = MappingProxyType({})


@attrs.define(eq=False)
class _Step:
    """One call of `Updates.step`. The optimizers in `indices` share the first evaluation."""

    indices: Sequence[int]
    closure: Callable[[], Any]
    partial: bool
    closure_ran: bool = False
    loss: Any = None
    index: int = 0
    """The optimizer whose turn it is. The next fields are about this optimizer."""
    evaluations: int = 0
    stepped: bool = False
    changes: int | None = None
    """What `changes_in_place` said when the gradients were ready."""


class Updates:
    """`trainer.updates`: what automatic and manual optimization are both built from."""

    def __init__(self, state: RunState, bus: Bus, logs: LogRouter) -> None:
        self.handles: Sequence[Any] = ()
        """One handle for each of `trainer.optimizers`."""
        self.replaying = False
        """Whether this evaluation counts for nothing: a closure's repeat, or a stand-in."""
        self.skipping: str | None = None
        """Why the coming update will be dropped, if it will."""
        self.applied = False
        """Whether the parameters have changed in this window."""
        self._state, self._hook, self._active, self.logs = state, bus.hook, bus.active, logs
        self._divisor: Any = 1
        self._skipping_window: str | None = None
        self._awaited: _Step | None = None  # This is set while `optimizer.step` is expected.
        self._warned = self._keeps_buffers = False
        self._watching = contextlib.ExitStack()
        self._buffers: Buffers | None = None
        self._holders: Callable[[], list[Any]] = list
        bus.result_watchers["optimizer_step"] = self._note_result

    def zero_grad(self, optimizer_idx: int, options: Mapping[str, Any] = _NO_OPTIONS) -> None:
        """Emit `before_zero_grad` and `optimizer_zero_grad`."""
        active, batch_idx = self._active, self._state.progress.batch_idx
        optimizer = self._state.optimizers[optimizer_idx]
        if active.before_zero_grad:
            try:
                self._hook.before_zero_grad(optimizer, optimizer_idx, batch_idx)
            except SkipUpdate as request:
                self.skip(request)
        if active.optimizer_zero_grad:
            self._hook.optimizer_zero_grad(optimizer, optimizer_idx, batch_idx, options)
        else:
            optimizer.zero_grad(**options)

    def backward(
        self,
        loss: torch.Tensor,
        optimizer_idx: int | None = None,
        divisor: float | torch.Tensor = 1,
        options: Mapping[str, Any] = _NO_OPTIONS,
    ) -> None:
        """Backpropagate `loss / divisor`. Listeners see `loss`."""
        active, batch_idx = self._active, self._state.progress.batch_idx
        self._divisor = divisor
        if active.before_backward:
            try:
                if results := self._hook.before_backward(loss, optimizer_idx, batch_idx):
                    warn_if_ignored("before_backward", results, loss)
            except SkipUpdate as request:
                self.skip(request)  # The pass still runs, since other ranks may be waiting in it.
        try:
            scaled = loss if type(divisor) is not torch.Tensor and divisor == 1 else loss / divisor
            if active.scale_loss:
                scaled = self._hook.scale_loss(scaled)
            if active.backward:
                self._hook.backward(scaled, optimizer_idx, batch_idx, options)
            elif options:
                scaled.backward(**options)
            else:
                quick_backward(scaled)
            if active.after_backward:
                self._hook.after_backward(loss, optimizer_idx, batch_idx)
        except SkipUpdate as request:
            self.skip(request)

    def step(
        self,
        indices: Sequence[int],
        closure: Callable[[], Any],
        options: Mapping[str, Any] = _NO_OPTIONS,
        *,
        partial: bool = False,
    ) -> Any:
        """Emit `optimizer_step` for the optimizers that share `closure`, and return its loss.

        The gradient hooks follow each evaluation of the closure. A `partial` step, for an engine
        that accumulates by itself, has no gradient hooks and is not counted.
        """
        step = _Step(indices, closure, partial)
        for index in indices:
            self._step_optimizer(step, index, options)
        if not partial:
            self.skipping = self._skipping_window
        return step.loss

    def _step_optimizer(self, step: _Step, index: int, options: Mapping[str, Any]) -> None:
        optimizer, batch_idx = self._state.optimizers[index], self._state.progress.batch_idx
        evaluate = functools.partial(self._evaluate, step)
        step.index, step.evaluations = index, 0
        step.stepped, step.changes = False, None
        outer, self._awaited = self._awaited, step
        dropped = False
        try:
            if self._hook.optimizer_step(optimizer, index, batch_idx, evaluate, options) is True:
                step.stepped = True  # A provider or a wrapper has changed the parameters itself.
        except SkipUpdate as request:
            if step.stepped or step.evaluations > 1:
                raise
            self.skip(request)
            dropped = True
        except BaseException as error:
            self._interrupted(step, error)
            raise
        finally:
            self._awaited = outer
            if step.stepped and not step.partial:
                self.applied = True
        if step.stepped and not step.evaluations:
            raise ConfigurationError(
                f"{type(optimizer).__name__} stepped without running the closure, so its "
                "gradients were stale. `optimizer_step` must call `optimizer.step(closure)`, "
                "or `closure()` and then `optimizer.step()`."
            )
        if (step.evaluations or dropped) and not step.partial:
            if self._buffers is not None and self._state.window is not None:
                self._settle_buffers(step.stepped)
            self._count(index, step.stepped)

    def _settle_buffers(self, applied: bool) -> None:
        """A skipped update takes the buffers back to the window's start, or to its last update."""
        if applied and (len(self._state.optimizers) > 1 or not is_automatic(self._state.model)):
            self.remember_buffers()
        elif not applied and self.skipping is not None and not self._keeps_buffers:
            self.put_buffers_back()

    def _evaluate(self, step: _Step) -> Any:
        """Be the `closure` that `optimizer_step` is given."""
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self._evaluate(step)
        step.evaluations += 1
        if step.evaluations > 1:
            return self._replay(step)
        counter = self._state.progress.optimizers[step.index].step
        if not step.partial:
            counter.ready += 1
        if not step.closure_ran:
            step.closure_ran = True
            # An `optimizer.step` inside the closure must not be mistaken for this update's.
            awaited, self._awaited = self._awaited, None
            try:
                step.loss = step.closure()
            except SkipUpdate as request:
                self.skip(request)
            finally:
                self._awaited = awaited
            if not step.partial:
                self._finish_gradients(step.indices)
        if not step.partial:
            counter.started += 1
            if self.skipping is not None:
                raise SkipUpdate(self.skipping)
            step.changes = changes_in_place(self._state.optimizers[step.index])
        return step.loss

    def _finish_gradients(self, indices: Sequence[int]) -> None:
        """Emit the hooks between the last backward pass and the optimizer's step."""
        active = self._active
        if active.sync_gradients:
            for index in indices:  # Other ranks wait for each exchange, also in a skipped update.
                self._emit(self._hook.sync_gradients, (index,), indices)
        watched = (
            active.prepare_gradients or active.transform_gradients or active.before_optimizer_step
        )
        if watched and self.skipping is None:
            for used, hook in (
                (active.prepare_gradients, self._hook.prepare_gradients),
                (active.transform_gradients, self._hook.transform_gradients),
                (active.before_optimizer_step, self._hook.before_optimizer_step),
            ):
                if used and not self._emit(hook, indices, indices):
                    break
        if active.should_skip:
            if self._hook.should_skip(self.skipping is not None):
                self.skip("`should_skip` asked for it")
            else:
                self.skipping = None

    def _emit(self, hook: Callable[..., Any], indices: Sequence[int], group: Sequence[int]) -> bool:
        """Emit a gradient hook for each of `indices`. Return False if it raised `SkipUpdate`."""
        optimizers, batch_idx = self._state.optimizers, self._state.progress.batch_idx
        sharing = [optimizers[index] for index in group]
        try:
            for index in indices:
                hook(optimizers[index], index, batch_idx, sharing)
        except SkipUpdate as request:
            self.skip(request)
            return False
        return True

    def _count(self, index: int, applied: bool, *, announce: bool = True) -> None:
        state, active = self._state, self._active
        state.progress.optimizers[index].step.complete(applied)
        try:
            if announce and active.after_optimizer_step:
                optimizer = state.optimizers[index]
                self._hook.after_optimizer_step(optimizer, index, state.progress.batch_idx, applied)
        finally:
            if applied and active.step_schedulers:
                self._hook.step_schedulers("step", index)

    def _replay(self, step: _Step) -> Any:
        """Evaluate the closure again, for an optimizer such as LBFGS."""
        if len(step.indices) > 1:
            raise ConfigurationError(
                "An optimizer evaluated its closure twice, but it shares its loss with others. "
                "Give `training_step` an `optimizer_idx` argument, so that each has its own."
            )
        # In a plain loop each evaluation moves the buffers, so only the plugins undo their part.
        undos = self._hook.before_attempt()
        with self.uncounted():
            try:
                loss = step.closure()
                self._finish_gradients(step.indices)
            except SkipUpdate as request:
                self.skip(request)
            finally:
                for undo in reversed(undos):
                    undo()
        return loss

    def _interrupted(self, step: _Step, error: BaseException) -> None:
        optimizer = self._state.optimizers[step.index]
        if step.evaluations == 1 and step.changes not in (None, changes_in_place(optimizer)):
            step.stepped = True  # The step was cut short, and must not be made a second time.
        if step.stepped and not step.partial:  # A listener failed, but the update stands.
            self._count(step.index, True, announce=False)
        elif step.evaluations > 1 and not step.stepped:
            error.add_note(
                "trainbus: the optimizer was cut short, and left a trial point's weights"
            )
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.state.clear()  # Its half-written history would break the next step.

    def skip(self, reason: object, *, keep_buffers: bool = False) -> None:
        """Drop this window's coming update, as raising `SkipUpdate` does.

        What its batches have written to the model's buffers is undone, unless `keep_buffers`.
        """
        if self.replaying:
            raise RuntimeError(
                f"An update was to be skipped ({reason}) while the optimizer was evaluating its "
                "closure again, when the parameters have already moved. Skip on the first "
                "evaluation, or use an optimizer that evaluates once."
            )
        if self.skipping is None:
            self.skipping, self._keeps_buffers = str(reason), keep_buffers

    def gradient_factor(self) -> float:
        """Return what the running backward pass multiplies its batch's true gradient by.

        It is the batch's share of the window times any loss scale. Ask in `after_backward`.
        """
        one = torch.ones((), device=self._state.device)
        scale = self._hook.scale_loss(one) if self._active.scale_loss else 1
        return float(scale) / float(self._divisor)

    def needs_closure(self, optimizer_idx: int) -> bool:
        """Return whether the optimizer cannot step without a closure, as one that replays."""
        parameter = closure_parameter(self._state.optimizers[optimizer_idx])
        if parameter is None or parameter.kind is parameter.VAR_POSITIONAL:
            return False
        return parameter.default is parameter.empty

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Return a context in which `replaying` is set, and what is logged is dropped."""
        outer = self.replaying
        self.replaying = self.logs.muted = True
        try:
            yield
        finally:
            self.replaying = self.logs.muted = outer

    # The rest is called by the core alone.

    def skip_window(self, reason: object) -> None:
        """Drop every update that is left in this window."""
        self.skipping = self._skipping_window = str(reason)
        self._keeps_buffers = False

    def remember_buffers(self) -> None:
        if not (holders := self._holders()):
            self._buffers = None
        elif self._buffers is None or not self._buffers.renew(holders):
            self._buffers = Buffers(holders, self._state.constants)

    def put_buffers_back(self) -> None:
        if self._buffers is not None:
            self._buffers.put_back()

    def end_window(self) -> bool:
        """Forget this window's flags, and return whether it changed the parameters."""
        applied, self.applied = self.applied, False
        self.skipping = self._skipping_window = None
        return applied

    @contextlib.contextmanager
    def watching_optimizers(self) -> Iterator[None]:
        """See the optimizers' real calls, for the length of a fit."""
        self._warned, self._holders = False, Holders(self._state.model)
        try:
            self.watch_optimizers()
            yield
        finally:
            self._watching.close()
            self._holders, self._buffers = list, None

    def watch_optimizers(self) -> None:
        self._watching.close()
        for index in range(len(self._state.optimizers)):
            self._watching.enter_context(counting_calls(self._state, index, self._saw_step))

    def _note_result(self, result: object) -> None:
        """A provider of `optimizer_step` returns True if it has changed the parameters itself."""
        if result is True and self._awaited is not None:
            self._awaited.stepped = True

    def _saw_step(self, index: int) -> None:
        """Note that an optimizer's real `step` has returned, whoever called it."""
        if self._awaited is not None and self._awaited.index == index:
            self._awaited.stepped = True
        elif self._state.window is not None:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{type(self._state.optimizers[index]).__name__}.step was called directly, so "
                    "clipping, loss scaling and other plugins did not see that update. Under "
                    "manual optimization, step the handle from `self.optimizers()`.",
                    stacklevel=3,
                )
            self.applied = True
            self._count(index, True)
