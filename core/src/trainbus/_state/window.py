"""The batches of one update, and the passes that they may be cut into."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs


@attrs.frozen(eq=False)
class Pass:
    """One forward and backward pass of a window that `cut_window` has cut.

    Args:
        batch: What `training_step` is given.
        shares: For each batch with rows here, by its position in the window, their fraction of it.
            If the step returns no `loss_weight`, the sum of the shares is the pass's weight.
    """

    batch: Any
    shares: Mapping[int, float]


@attrs.define(eq=False)
class Window:
    """The batches of one update. Those up to `position`, the running one, are on the device.

    While a window that was cut is training, `batches` holds its passes' batches.
    """

    batches: list[Any]
    first_batch_idx: int
    position: int = 0
    batch_indices: Sequence[int] = ()
    """The `batch_idx` of each of `batches`. A pass has that of the last batch with rows in it."""
    evaluating: int = 0
    """The position of the batch that a step has. It is behind `position` during a replay."""
    passes: Sequence[Pass] = ()
    """It is empty unless the window was cut."""
    fetched: Sequence[Any] = ()
    """For `cut_window`: the batches as the loader gave them, before they left the host."""
