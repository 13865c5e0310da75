"""The three parts of an update, each sent through its hooks and counted."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch.optim import Optimizer

from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._handle import make_handle
from trainbus._module import is_automatic
from trainbus._progress import StepTracker
from trainbus._stock import clears_plainly, evaluates_once, quick_step
from trainbus._watch import closure_parameter, stepped_by, watching

if TYPE_CHECKING:
    from trainbus._trainer import Trainer

_NONE: Mapping[str, Any] = MappingProxyType({})


class Updates:
    """`trainer.updates`: what automatic and manual optimization are both built from."""

    def __init__(self, trainer: "Trainer") -> None:
        self.handles: Sequence[Any] = ()
        """One handle for each of `trainer.optimizers`."""
        self.replaying = False
        """Whether this evaluation counts for nothing: a closure's repeat, or a stand-in."""
        self.skipping: str | None = None
        """Why the coming update will be dropped, if it will."""
        self._trainer, self._live = trainer, trainer._bus.live
        # By optimizer, where its methods are torch's own: what stands in for them during a fit.
        self._stock_zero_grads: dict[int, object] = {}
        self._stock_steps: dict[int, tuple[object, Any]] = {}  # and the method itself
        self._applied = False  # in this window
        self._window_skip: str | None = None  # a reason to drop all of the window's updates
        self._stepping: int | None = None  # the optimizer inside `optimizer_step`
        self._stepped = False
        self._warned = False

    def zero_grad(self, optimizer_idx: int, options: Mapping[str, Any] = _NONE) -> None:
        """Emit `before_zero_grad` and `optimizer_zero_grad`."""
        live, progress = self._live, self._trainer.progress
        optimizer = self._trainer.optimizers[optimizer_idx]
        if live.before_zero_grad:
            try:
                live.before_zero_grad(optimizer, optimizer_idx, progress.batch_idx)
            except SkipUpdate as request:
                self.skip(request)
        if live.optimizer_zero_grad:
            live.optimizer_zero_grad(optimizer, optimizer_idx, progress.batch_idx, options)
        elif options or optimizer.zero_grad is not self._stock_zero_grads.get(optimizer_idx):
            optimizer.zero_grad(**options)
        else:
            # All that torch's own method does, less a profiler label that costs ten times as much.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
            tracker = progress.optimizers[optimizer_idx].zero_grad
            tracker.ready = tracker.started = tracker.completed = tracker.completed + 1

    def backward(
        self,
        loss: torch.Tensor,
        optimizer_idx: int | None = None,
        divisor: float = 1,
        options: Mapping[str, Any] = _NONE,
    ) -> None:
        """Backpropagate `loss / divisor`. Listeners see `loss`."""
        live, batch_idx = self._live, self._trainer.progress.batch_idx
        if live.before_backward:
            try:
                live.before_backward(loss, optimizer_idx, batch_idx)
            except SkipUpdate as request:
                self.skip(request)  # and go on: other ranks may be waiting in this backward pass
        try:
            scaled = loss if divisor == 1 else loss / divisor
            if live.scale_loss:
                scaled = live.scale_loss(scaled)
            if live.backward:
                live.backward(scaled, optimizer_idx, batch_idx, options)
            elif options:
                scaled.backward(**options)
            else:
                scaled.backward()
            if live.after_backward:
                live.after_backward(loss, optimizer_idx, batch_idx)
        except SkipUpdate as request:
            self.skip(request)

    def skip(self, reason: object) -> None:
        """Drop this window's coming update, as raising `SkipUpdate` does."""
        if self.replaying:
            raise RuntimeError(
                f"An update was to be skipped ({reason}) while the optimizer was evaluating its "
                "closure again, when the parameters have already moved. Skip on the first "
                "evaluation, or use an optimizer that evaluates once."
            )
        if self.skipping is None:
            self.skipping = str(reason)

    def needs_closure(self, optimizer_idx: int) -> bool:
        """Whether the optimizer cannot step without a closure, which marks one that replays."""
        parameter = closure_parameter(self._trainer.optimizers[optimizer_idx])
        return (
            parameter is not None
            and parameter.kind is not parameter.VAR_POSITIONAL
            and parameter.default is parameter.empty
        )

    def step(
        self,
        indices: Sequence[int],
        closure: Callable[[], Any],
        options: Mapping[str, Any] = _NONE,
        *,
        partial: bool = False,
    ) -> Any:
        """Emit `optimizer_step` for the optimizers that share `closure`, and return its loss.

        The gradient hooks follow each evaluation of the closure. A `partial` step, for an engine
        that accumulates by itself, has no gradient hooks and is not counted.
        """
        if len(indices) > 1 or partial or self._live.optimizer_step or options:
            return self._step_by_hook(indices, closure, options, partial)
        index, trainer = indices[0], self._trainer
        watched, unwatched = self._stock_steps.get(index, (None, None))
        if trainer.optimizers[index].step is not watched or not torch.is_grad_enabled():
            return self._step_by_hook(indices, closure, options, partial)
        # The same for the usual case, in which the closure can simply run before the step.
        tracker, loss = trainer.progress.optimizers[index].step, None
        tracker.ready += 1
        try:
            loss = closure()
        except SkipUpdate as request:
            self.skip(request)
        if self._live.gradients:
            self._finish_gradients(indices)
        tracker.started += 1
        if applied := self.skipping is None:
            try:
                unwatched()
                self._applied = True
            except SkipUpdate:
                applied = False
        self.skipping = self._window_skip
        self._count(index, applied)
        return loss

    def _step_by_hook(
        self,
        indices: Sequence[int],
        closure: Callable[[], Any],
        options: Mapping[str, Any],
        partial: bool,
    ) -> Any:
        trainer = self._trainer
        update = _Update(self, indices, closure, partial)
        for index in indices:
            optimizer, batch_idx = trainer.optimizers[index], trainer.progress.batch_idx
            update.tracker = StepTracker() if partial else trainer.progress.optimizers[index].step
            update.calls, dropped, outer = 0, False, self._stepping
            self._stepping, self._stepped = index, False
            try:
                said = trainer.hook.optimizer_step(optimizer, index, batch_idx, update.run, options)
                self._stepped |= said is True
            except SkipUpdate as request:
                if self._stepped or update.calls > 1:
                    raise
                self.skip(request)
                dropped = True
            except BaseException as error:
                self._interrupted(index, error, replayed=update.calls > 1, counted=not partial)
                raise
            finally:
                self._stepping = outer
                self._applied |= self._stepped and not partial
            if self._stepped and not update.calls:
                raise ConfigurationError(
                    f"{type(optimizer).__name__} stepped without running the closure, so its "
                    "gradients were stale. `optimizer_step` must call `optimizer.step(closure)`, "
                    "or `closure()` and then `optimizer.step()`."
                )
            if (update.calls or dropped) and not partial:
                self._count(index, self._stepped)
        if not partial:
            self.skipping = self._window_skip
        return update.loss

    def _interrupted(self, index: int, error: BaseException, replayed: bool, counted: bool) -> None:
        optimizer = self._trainer.optimizers[index]
        if self._stepped and counted:  # a listener failed, but the update stands
            self._count(index, True, announce=False)
        elif replayed and not self._stepped:
            error.add_note(
                "trainbus: the optimizer was cut short, and left a trial point's weights"
            )
            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.state.clear()  # its half-written history would break the next step

    def _finish_gradients(self, indices: Sequence[int]) -> None:
        if not self._live.gradients:
            return
        trainer = self._trainer
        hook, batch_idx = trainer.hook, trainer.progress.batch_idx
        group = [trainer.optimizers[index] for index in indices]
        for index in indices:
            try:
                hook.sync_gradients(trainer.optimizers[index], index, batch_idx, group)
            except SkipUpdate as request:
                self.skip(request)
        if self.skipping is None:
            try:
                for emit in (
                    hook.prepare_gradients,
                    hook.transform_gradients,
                    hook.before_optimizer_step,
                ):
                    for index in indices:
                        emit(trainer.optimizers[index], index, batch_idx, group)
            except SkipUpdate as request:
                self.skip(request)
        if hook.should_skip(self.skipping is not None):
            self.skip("`should_skip` asked for it")
        else:
            self.skipping = None

    def _replay(self, indices: Sequence[int], closure: Callable[[], Any]) -> Any:
        if len(indices) > 1:
            raise ConfigurationError(
                "An optimizer evaluated its closure twice, but it shares its loss with others. "
                "Give `training_step` an `optimizer_idx` argument, so that each has its own."
            )
        self._set_replaying(True)
        try:
            loss = self._trainer.hook.replay_closure(closure)
            self._finish_gradients(indices)
        except SkipUpdate as request:
            self.skip(request)
        finally:
            self._set_replaying(False)
        return loss

    def _set_replaying(self, replaying: bool) -> None:
        self.replaying = replaying
        self._trainer._route_logs()

    def _count(self, index: int, applied: bool, *, announce: bool = True) -> None:
        trainer, live = self._trainer, self._live
        tracker = trainer.progress.optimizers[index].step
        tracker.ready = tracker.started = tracker.completed = tracker.completed + 1
        if applied:
            tracker.applied += 1
        else:
            tracker.skipped += 1
        try:
            if announce and live.after_optimizer_step:
                live.after_optimizer_step(
                    trainer.optimizers[index], index, trainer.progress.batch_idx, applied
                )
        finally:
            if applied and (trainer.schedulers or live.step_schedulers):
                trainer.hook.step_schedulers("step", index)

    def _adopt(self, optimizers: Sequence[Optimizer]) -> None:
        self.handles = [
            make_handle(
                optimizer,
                functools.partial(self._handle_step, index),
                functools.partial(self._handle_zero_grad, index),
            )
            for index, optimizer in enumerate(optimizers)
        ]

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        """Count the optimizers' real calls, for the length of the block."""
        self._warned = False
        with contextlib.ExitStack() as stack:
            stack.callback(self._stock_zero_grads.clear)
            stack.callback(self._stock_steps.clear)
            for index, optimizer in enumerate(self._trainer.optimizers):
                zeroing, zeroed, stepped = (
                    functools.partial(saw, index)
                    for saw in (self._saw_zeroing, self._saw_zeroed, self._saw_step)
                )
                stock = clears_plainly(optimizer)
                step = quick_step(optimizer) if evaluates_once(optimizer) else None
                stack.enter_context(watching(optimizer, "zero_grad", zeroing, zeroed))
                stack.enter_context(watching(stepped_by(optimizer), "step", None, stepped))
                if stock:
                    self._stock_zero_grads[index] = optimizer.zero_grad
                if step is not None:
                    self._stock_steps[index] = optimizer.step, step
            yield

    def _saw_zeroing(self, index: int) -> None:
        tracker = self._trainer.progress.optimizers[index].zero_grad
        tracker.ready += 1
        tracker.started += 1

    def _saw_zeroed(self, index: int) -> None:
        self._trainer.progress.optimizers[index].zero_grad.completed += 1

    def _saw_step(self, index: int) -> None:
        trainer = self._trainer
        if index == self._stepping:
            self._stepped = True
        elif trainer.window is not None:
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"{type(trainer.optimizers[index]).__name__}.step was called directly, so "
                    "clipping, loss scaling and other plugins did not see that update. Under "
                    "manual optimization, step the handle from `self.optimizers()`.",
                    stacklevel=3,
                )
            self._applied = True
            self._count(index, True)

    def _handle_step(
        self, index: int, closure: Callable[[], Any] | None, options: Mapping[str, Any]
    ) -> Any:
        trainer = self._trainer
        if trainer.current_hook == "optimizer_step" or trainer.stage is None:
            given = () if closure is None else (closure,)
            return trainer.optimizers[index].step(*given, **options)
        if is_automatic(trainer.model):
            raise ConfigurationError(
                "An optimizer's handle was stepped under automatic optimization, which steps it "
                "too. Remove the call, or set `automatic_optimization = False` on the model."
            )
        if closure is None and self.needs_closure(index):
            raise ConfigurationError(
                f"{type(trainer.optimizers[index]).__name__} needs a closure. Call "
                "`step(closure)` with a function that clears and computes the gradients."
            )
        run = functools.partial(trainer.hook.manual_closure, closure) if closure else lambda: None
        return self.step((index,), run, options)

    def _handle_zero_grad(self, index: int, options: Mapping[str, Any]) -> None:
        if self._trainer.current_hook == "optimizer_zero_grad" or self._trainer.stage is None:
            self._trainer.optimizers[index].zero_grad(**options)
        else:
            self.zero_grad(index, options)


@attrs.define(eq=False)
class _Update:
    """The closure that optimizers are given. Those that share it share its first evaluation."""

    updates: Updates
    indices: Sequence[int]
    closure: Callable[[], Any]
    partial: bool
    tracker: StepTracker = attrs.field(init=False)
    calls: int = 0  # by the optimizer whose turn it is
    evaluated: bool = False
    loss: Any = None

    def run(self) -> Any:
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.run()
        updates = self.updates
        self.calls += 1
        if self.calls > 1:
            return updates._replay(self.indices, self.closure)
        self.tracker.ready += 1
        if not self.evaluated:
            # A step that the closure itself makes is not the one that is being waited for.
            self.evaluated, stepping, updates._stepping = True, updates._stepping, None
            try:
                self.loss = self.closure()
            except SkipUpdate as request:
                updates.skip(request)
            finally:
                updates._stepping = stepping
            if not self.partial:
                updates._finish_gradients(self.indices)
        self.tracker.started += 1
        if updates.skipping is not None and not self.partial:
            raise SkipUpdate(updates.skipping)
        return self.loss
