"""The plugins that pass one update through Lightning's hooks."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb
from trainbus_lightning._errors import refusal
from trainbus_lightning._library import overrides
from trainbus_lightning._session import Session


def show_and_clip_gradients(session: Session, optimizer: Any) -> None:
    trainer, session.run.gradients_shown = session.trainer, True
    session.calls.emit("on_before_optimizer_step", optimizer)
    if session.automatic and (trainer.gradient_clip_val or session.clips_itself):
        session.calls.module(
            "configure_gradient_clipping",
            optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )


class _UpdatePlugin:
    traits = tb.Traits(skips_alike=True)

    def __init__(self, session: Session) -> None:
        self._session = session


class Losses(_UpdatePlugin):
    """Calls the hooks that come before there is a gradient."""

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        if not self._session.run.batch_skipped:
            self._session.calls.emit("on_before_zero_grad", optimizer)

    def before_backward(self, loss: Tensor) -> None:
        session = self._session
        factor, session.run.repeats_closure = session.trainer.accumulate_grad_batches, True
        session.calls.emit("on_before_backward", loss if factor == 1 else loss / factor)


class Gradients(Losses):
    """Calls the hooks that observe an update. The plugins below replace a part of the update."""

    name = "lightning-gradients"

    def after_backward(self, trainer: tb.Trainer, batch_idx: int) -> None:
        if trainer.world_size > 1 and not self._session.automatic:
            # Code that clips or reads gradients before its `step` counts on their being averaged.
            trainer.hook.sync_gradients(trainer.optimizers[0], 0, batch_idx, trainer.optimizers)
        self._session.calls.emit("on_after_backward")

    def transform_gradients(self, optimizer: Optimizer) -> None:
        if not self._session.run.in_own_step:
            show_and_clip_gradients(self._session, optimizer)

    def after_optimizer_step(self, optimizer: Optimizer, applied: bool) -> None:
        session = self._session
        is_shown = applied or session.run.gradients_shown or session.run.batch_skipped
        if not (is_shown or OptimizerStep.name in session.engine.plugins):
            show_and_clip_gradients(session, optimizer)  # Lightning shows a skipped update too.
        session.run.gradients_shown = False


class OptimizerStep(_UpdatePlugin):
    name = "lightning-optimizer-step"

    @tb.provides
    def optimizer_step(self, closure: Callable[[], Any]) -> None:
        session, counters = self._session, self._session.counters

        calls = []

        def deferring_skip() -> Any:
            calls.append(1)
            try:
                return closure()
            except tb.SkipUpdate as request:
                session.run.skip_request = request
                return None

        if session.run.batch_skipped:
            closure()
            return
        optimizer, session.run.in_own_step = session.optimizers.wrapped[0], True
        try:
            session.calls.module(
                "optimizer_step", counters.epoch, counters.batch_idx, optimizer, deferring_skip
            )
        finally:
            session.run.in_own_step, session.run.skip_request = False, None
        if not calls:
            raise refusal(
                "`optimizer_step` has not run its closure, which makes the training step and the "
                "backward pass. Call `optimizer.step(closure=optimizer_closure)`, or the closure."
            )


class ZeroGrad(_UpdatePlugin):
    name = "lightning-zero-grad"

    @tb.provides
    def optimizer_zero_grad(self, optimizer: Optimizer, batch_idx: int) -> None:
        session, counters = self._session, self._session.counters
        if not session.run.batch_skipped:
            batch_idx += counters.first_batch_idx
            session.calls.module("optimizer_zero_grad", counters.epoch, batch_idx, optimizer)


class Backward(_UpdatePlugin):
    name = "lightning-backward"

    @tb.provides
    def backward(self, loss: Tensor, options: Mapping[str, Any]) -> None:
        session = self._session
        session.calls.module("backward", loss, *session.run.backward_arguments, **options)


def plugins(session: Session) -> list[object]:
    """Return the listeners, and a provider for each action that the module takes over."""
    own: dict[str, type[_UpdatePlugin]] = {"backward": Backward}
    if session.automatic:
        own |= {"optimizer_step": OptimizerStep, "optimizer_zero_grad": ZeroGrad}
    providers = [plugin(session) for hook, plugin in own.items() if overrides(session.module, hook)]
    return [Gradients(session), *providers]
