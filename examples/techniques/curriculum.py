"""A sequence-length curriculum (Li et al., 2022): begin with short sequences."""

from collections.abc import Sequence

from torch import Tensor

import trainbus as tb


class LengthCurriculum:
    """Cuts sequences to a length that grows from `first` to `last` in `steps` updates.

    A batch is a sequence of tensors. Those at the places in `fields` are `(rows, length, ...)`.
    """

    def __init__(self, first: int, last: int, steps: int, fields: Sequence[int] = (0, 1)) -> None:
        self.first, self.last, self.steps, self.fields = first, last, steps, fields

    def transform_batch(self, trainer: tb.Trainer, batch: Sequence[Tensor]) -> list[Tensor] | None:
        # The length follows from the trainer's own counter, so a resume needs no state.
        step = trainer.progress.step
        if step >= self.steps:
            return None
        length = self.first + (self.last - self.first) * step // self.steps
        return [part[:, :length] if at in self.fields else part for at, part in enumerate(batch)]
