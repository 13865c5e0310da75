"""The hooks that every strategy adds, for ranks that exchange less often than each update."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable

from torch import Tensor

import trainbus as tb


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
