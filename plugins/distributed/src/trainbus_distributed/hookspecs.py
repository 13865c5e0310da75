"""The hooks that every strategy adds, for ranks that exchange less often than each update."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from torch import Tensor

import trainbus as tb
from trainbus.engine import Hooks


@tb.hookspec(kind="action")
def local_update() -> bool:
    """Return whether each rank makes the coming window's update from its own gradients alone.

    It is asked before each window, and all ranks must answer alike. The ranks' weights and
    optimizer states then drift apart, until a plugin emits `average_tensors`. Only DDP allows it.
    """


@tb.hookspec(kind="action")
def average_tensors(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor, in place, by its mean over the ranks. Emit it on all ranks.

    It makes one reduction for each type and device, so give it all the parameters at once.
    """


if TYPE_CHECKING:

    class Emitted(Hooks):
        local_update = staticmethod(local_update)
        average_tensors = staticmethod(average_tensors)


def of(trainer: tb.Trainer) -> "Emitted":
    """Return `trainer.hook`, with the types of these hooks."""
    return cast("Emitted", trainer.hook)
