"""The plugins that pass one update through Lightning's hooks."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb
from trainbus_lightning._library import overrides

if TYPE_CHECKING:
    from trainbus_lightning._session import Session

_BACKWARD_ARGUMENTS = ("gradient", "retain_graph", "create_graph", "inputs")


class Updates:
    """What the plugins below and the optimizers' `step` share."""

    def __init__(self, session: "Session") -> None:
        self.arguments: Sequence[Any] = ()
        """What `manual_backward` got by position."""
        self.inspected = False
        """Whether `on_before_optimizer_step` has been called for this update."""
        self.own_step = False
        """Whether the module's own `optimizer_step` is running."""
        self.dropped: tb.SkipUpdate | None = None
        self._session = session

    def inspect(self, optimizer: Any) -> None:
        """Let the hooks see the gradients, and then clip them."""
        session, trainer = self._session, self._session.trainer
        self.inspected = True
        session.calls.emit("on_before_optimizer_step", optimizer)
        if session.automatic and (trainer.gradient_clip_val or session.clips_itself):
            session.calls.module(
                "configure_gradient_clipping",
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def manual_backward(
        self, loss: Tensor, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        if overrides(self._session.module, "backward"):
            self.arguments = arguments
        else:
            options = {**dict(zip(_BACKWARD_ARGUMENTS, arguments, strict=False)), **options}
        try:
            self._session.engine.updates.backward(loss, options=options)
        finally:
            self.arguments = ()

    def step(self, optimizer: Any, closure: Callable[[], Any], options: Mapping[str, Any]) -> Any:
        """What `step` of a LightningOptimizer does."""
        session = self._session
        if self.own_step:
            return self._step_inside_hook(optimizer, closure, options)
        if session.engine.stage is None:
            return optimizer.step(closure, **options)
        idle = getattr(closure, "__name__", "") == "do_nothing_closure"
        handle = next(h for h in session.engine.updates.handles if h.raw is optimizer)
        result = handle.step(None if idle else closure, **options)
        session.counters.global_step += session.calls.current == "training_step"
        return result

    def _step_inside_hook(
        self, optimizer: Any, closure: Callable[[], Any], options: Mapping[str, Any]
    ) -> Any:
        def inspected() -> Any:
            loss = closure()
            self.inspect(optimizer)
            if self.dropped is not None:
                raise self.dropped
            return loss

        try:
            return optimizer.step(closure=inspected, **options)
        except tb.SkipUpdate:
            return None  # the rest of the module's hook still runs


class _Part:
    skips_alike = True

    def __init__(self, session: "Session") -> None:
        self._session = session


class Gradients(_Part):
    """The hooks that only listen."""

    name = "lightning-gradients"

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        if not self._session.muted:
            self._session.calls.emit("on_before_zero_grad", optimizer)

    def before_backward(self, loss: Tensor) -> None:
        session = self._session
        factor = session.trainer.accumulate_grad_batches
        session.calls.emit("on_before_backward", loss if factor == 1 else loss / factor)

    def after_backward(self, trainer: tb.Trainer, batch_idx: int) -> None:
        if trainer.world_size > 1 and not self._session.automatic:
            # Code that clips or reads gradients before its `step` counts on their being averaged.
            trainer.hook.sync_gradients(trainer.optimizers[0], 0, batch_idx, trainer.optimizers)
        self._session.calls.emit("on_after_backward")

    def transform_gradients(self, optimizer: Optimizer) -> None:
        if not self._session.updates.own_step:
            self._session.updates.inspect(optimizer)

    def after_optimizer_step(self, optimizer: Optimizer, applied: bool) -> None:
        session, updates = self._session, self._session.updates
        if not (applied or updates.inspected or session.muted or session.steps_itself):
            updates.inspect(optimizer)  # Lightning shows an update that comes to nothing too
        updates.inspected = False


class OptimizerStep(_Part):
    name = "lightning-optimizer-step"

    @tb.provides
    def optimizer_step(self, closure: Callable[[], Any]) -> None:
        session, updates, counters = self._session, self._session.updates, self._session.counters

        def whole() -> Any:
            try:
                return closure()
            except tb.SkipUpdate as request:
                updates.dropped = request
                return None

        if session.muted:
            closure()
            return
        optimizer, updates.own_step = session.optimizers.wrapped[0], True
        try:
            session.calls.module(
                "optimizer_step", counters.epoch, counters.batch_idx, optimizer, whole
            )
        finally:
            updates.own_step, updates.dropped = False, None


class ZeroGrad(_Part):
    name = "lightning-zero-grad"

    @tb.provides
    def optimizer_zero_grad(self, optimizer: Optimizer, batch_idx: int) -> None:
        session, counters = self._session, self._session.counters
        if not session.muted:
            batch_idx += counters.first_batch_idx
            session.calls.module("optimizer_zero_grad", counters.epoch, batch_idx, optimizer)


class Backward(_Part):
    name = "lightning-backward"

    @tb.provides
    def backward(self, loss: Tensor, options: Mapping[str, Any]) -> None:
        self._session.calls.module("backward", loss, *self._session.updates.arguments, **options)


def plugins(session: "Session") -> list[object]:
    """Return the listeners, and a provider for each action that the module takes over."""
    own: dict[str, type[_Part]] = {"backward": Backward}
    if session.automatic:
        own |= {"optimizer_step": OptimizerStep, "optimizer_zero_grad": ZeroGrad}
    taken: list[type[_Part]] = [Gradients]
    taken += [part for hook, part in own.items() if overrides(session.module, hook)]
    return [part(session) for part in taken]
