"""A batch-size ramp (Smith et al., 2018): accumulate ever more batches for each update."""

from torch import nn

import trainbus as tb
from trainbus.inspection import is_automatic


class BatchRamp:
    """Goes from `first` to `last` batches an update, in `steps` updates. It replaces Accumulate.

    The number of updates in an epoch is then unknown, so size a schedule by `max_steps`.
    """

    def __init__(self, first: int, last: int, steps: int) -> None:
        self.first, self.last, self.steps = first, last, steps

    def fit_start(self, model: nn.Module) -> None:
        if not is_automatic(model):
            raise tb.ConfigurationError("BatchRamp accumulates, so the trainer must do the steps.")

    @tb.provides
    def window_size(self, trainer: tb.Trainer) -> int:
        step = min(trainer.progress.step, self.steps)
        return self.first + (self.last - self.first) * step // self.steps
