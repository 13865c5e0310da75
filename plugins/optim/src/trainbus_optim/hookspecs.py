"""The hooks that automatic optimization adds, for strategies that hold or share gradients."""

# mypy: disable-error-code="empty-body"

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb


@tb.hookspec(kind="action", tier="engine")
def window_weight(total: float, last: float) -> float:
    """Return what to divide the window's weighted losses by; 0 skips the update.

    Emitted between the last batch's forward and backward passes. `total` is the sum of this
    process's loss weights, and the default. `last` is that batch's: if 0, no backward follows.
    """


@tb.hookspec(kind="action", tier="engine")
def window_loss(loss: Tensor | None, optimizers: Sequence[Optimizer]) -> Tensor | None:
    """Return the loss that the closure gives the optimizer. The default is this process's."""


@tb.hookspec(kind="action", tier="engine")
def window_passes() -> int:
    """Return how many backward passes every rank makes in this window.

    A strategy provides it if each pass is a collective. `align_pass` then takes the place of
    `window_weight`.
    """


@tb.hookspec(kind="action", tier="engine")
def align_pass(
    loss: Tensor | None, weight: float, optimizer_idx: int | None
) -> tuple[Tensor | None, float]:
    """Return a loss to backpropagate, and the mean of the ranks' weights in this pass.

    `loss` is None if this rank has no batch left, or skipped this one. A loss that is returned
    in its place is given the weight 0.
    """


@tb.hookspec(kind="action", tier="engine")
def rescale_gradients(optimizers: Sequence[Optimizer], factor: float) -> None:
    """Multiply the gradients that the window has accumulated so far by `factor`."""
