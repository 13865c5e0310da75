"""Plugins that act on an update's true gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb
from trainbus import options
from trainbus.inspection import gradients_of, is_automatic, local_shard, parameters_of


@attrs.frozen(eq=False, kw_only=True)
class ClipGradients:
    """Clips each element to `value`, then the whole gradient to `norm`, whichever are given.

    Optimizers that share a loss are clipped together, by one norm.

    Args:
        norm: The largest norm that all the gradients together may have.
        value: The largest absolute value that one element may have.
        norm_type: Which norm: 2 is the Euclidean one, and `math.inf` the largest element.
    """

    name: ClassVar[str] = "clip-gradients"
    traits = tb.Traits(
        clips=True,
        skips_alike=True,
        unique="The result would depend on their order. Use one, as in "
        "ClipGradients(norm=..., value=...).",
    )

    norm: float | None = attrs.field(default=None, validator=options.number(above=0, optional=True))
    value: float | None = attrs.field(
        default=None, validator=options.number(above=0, optional=True)
    )
    norm_type: float = attrs.field(default=2.0, validator=options.number(above=0))

    def __attrs_post_init__(self) -> None:
        if self.norm is None and self.value is None:
            raise tb.ConfigurationError("ClipGradients() would do nothing. Give norm= or value=.")

    def transform_gradients(self, optimizer: Optimizer, optimizers: Sequence[Optimizer]) -> None:
        if optimizer is not optimizers[0]:
            return
        parameters = [p for p in parameters_of(optimizers) if p.grad is not None]
        if any(p.grad is not None and p.grad.is_sparse for p in parameters):
            parameters = [_dense_stand_in(parameter) for parameter in parameters]
        if parameters and self.value is not None:
            torch.nn.utils.clip_grad_value_(parameters, self.value)
        if parameters and self.norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, self.norm, self.norm_type)


def _dense_stand_in(parameter: Tensor) -> Tensor:
    """torch cannot clip a sparse gradient, but it can clip that gradient's values in place."""
    if parameter.grad is None or not parameter.grad.is_sparse:
        return parameter
    parameter.grad = parameter.grad.coalesce()
    stand_in = torch.empty_like(parameter.grad.values())
    stand_in.grad = parameter.grad.values()
    return stand_in


@attrs.define(eq=False, kw_only=True)
class SkipNonFinite:
    """Drops each update whose loss or gradient is not finite. It waits for the device each step.

    Args:
        patience: How many updates in a row may be dropped before the run fails.
    """

    name: ClassVar[str] = "skip-non-finite"
    # Clipping by value would hide an infinite gradient, and loss scaling must see its overflows.
    after: ClassVar[tuple[str, ...]] = ("trait:scales_loss",)

    patience: int = attrs.field(default=100, validator=options.count())

    _finite_losses: list[Tensor] = attrs.field(factory=list, init=False, repr=False)
    _in_a_row: dict[int, int] = attrs.field(factory=dict, init=False, repr=False)

    def fork(self) -> "SkipNonFinite":
        return attrs.evolve(self)

    def fit_start(self) -> None:
        self._finite_losses, self._in_a_row = [], {}

    def before_backward(self, trainer: tb.Trainer, model: object, loss: Tensor) -> None:
        # Under manual optimization a loss may never reach a step, so only gradients count.
        if is_automatic(model) and not trainer.updates.replaying:
            self._finite_losses.append(loss.detach().isfinite().all())

    def prepare_gradients(
        self,
        trainer: tb.Trainer,
        optimizer: Optimizer,
        optimizer_idx: int,
        optimizers: Sequence[Optimizer],
    ) -> None:
        if optimizer is not optimizers[0]:
            return
        gradients = (g.coalesce().values() if g.is_sparse else g for g in gradients_of(optimizers))
        flags = [*self._finite_losses, *(local_shard(g).isfinite().all() for g in gradients)]
        finite = [flag.to(trainer.device) for flag in flags]
        if not finite or torch.stack(finite).all():
            self._in_a_row[optimizer_idx] = 0
            return
        count = self._in_a_row[optimizer_idx] = self._in_a_row.get(optimizer_idx, 0) + 1
        if count > self.patience:
            raise FloatingPointError(
                f"The loss or gradient was not finite for {count} updates in a row, from step "
                f"{trainer.progress.step} on. Lower the learning rate or check the data; if it "
                "will pass, raise SkipNonFinite's `patience`."
            )
        raise tb.SkipUpdate("the loss or a gradient is not finite")

    def before_attempt(self) -> Callable[[], None]:
        losses = self._finite_losses
        return functools.partial(losses.__delitem__, slice(len(losses), None))

    def after_optimizer_step(self) -> None:
        self._finite_losses.clear()
