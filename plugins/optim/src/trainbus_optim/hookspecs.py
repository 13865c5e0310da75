"""The hooks that automatic optimization adds."""

# mypy: disable-error-code="empty-body"

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb
from trainbus.engine import Hooks


@tb.hookspec(tier="everyday")
def loss_terms(
    batch: Any, batch_idx: int, optimizer_idx: int | None, output: Mapping[str, Any]
) -> Tensor | None:
    """Return a scalar to add to the training step's loss, or None.

    Use it for a regularizer or a distillation loss. It runs right after the step, under the same
    autocast, and the sum is weighted with its batch. It needs automatic optimization.

    - `batch`, `batch_idx`, `optimizer_idx`: what `training_step` was given.
    - `output`: what `training_step` returned, as a mapping, with its graph and without any term.
    """


@tb.hookspec(kind="action")
def cut_window(batches: Sequence[Any]) -> Sequence[Any] | None:
    """Return the `trainbus.Pass`es in which to train these batches, or None to leave them.

    If this hook or `retry_window` is provided, every batch of a window has its `batch_start` first,
    then `train_batch` is emitted for each pass, and then every batch has its `batch_end`. There a
    batch that was cut has only the mean "loss" of the passes that had its rows, and a
    "loss_weight". The counters still count the loader's batches.
    """


@tb.hookspec(kind="action")
def retry_window(error: Exception) -> bool:
    """Return whether to undo a window that `error` has cut short, and to cut and train it again.

    The gradients, buffers, random streams, counters, logged values and metrics are put back. It is
    not asked once the weights have changed. It needs automatic optimization and one process.
    """


@tb.hookspec(kind="action", tier="engine")
def batch_weight(batch_idx: int) -> float:
    """Return the weight of a batch whose step gives none. That of a full batch is 1."""


@tb.hookspec(kind="action", tier="engine")
def join_loss(loss: Tensor | None, weight: float | Tensor) -> tuple[Tensor, float] | None:
    """Return a loss and a weight to backpropagate in place of a step's own, or None to keep those.

    A strategy provides it, to add the gradients that other ranks have for what the step gathered.
    """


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


@tb.hookspec(kind="action", tier="engine")
def follow_groups() -> None:
    """Make the schedulers cover the parameter groups that were added since they were built."""


@tb.hookspec(kind="action", tier="engine")
def latest_loss() -> float | None:
    """Return the last loss of this fit that is known without waiting for the device."""


if TYPE_CHECKING:

    class Emitted(Hooks):
        loss_terms = Hooks.event(loss_terms)
        cut_window = staticmethod(cut_window)
        retry_window = staticmethod(retry_window)
        batch_weight = staticmethod(batch_weight)
        join_loss = staticmethod(join_loss)
        window_weight = staticmethod(window_weight)
        window_loss = staticmethod(window_loss)
        window_passes = staticmethod(window_passes)
        align_pass = staticmethod(align_pass)
        follow_groups = staticmethod(follow_groups)
        latest_loss = staticmethod(latest_loss)
        rescale_gradients = staticmethod(rescale_gradients)


def of(trainer: tb.Trainer) -> "Emitted":
    """Return `trainer.hook`, with the types of these hooks."""
    return cast("Emitted", trainer.hook)
