"""Mixup (Zhang et al., 2018): train on blends of two samples, and of their targets."""

import torch
from torch import Tensor

import trainbus as tb


class Mixup:
    """Batches are `(x, y)`, and `y` holds floats, such as one-hot classes."""

    def __init__(self, alpha: float = 0.2) -> None:
        self.alpha = alpha

    def transform_batch(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x, y = batch
        if not y.is_floating_point():
            raise tb.ConfigurationError("Mixup cannot blend class numbers. Make them one-hot.")
        # The trainer saves torch's global stream, so these draws need no state of their own.
        share = torch.distributions.Beta(self.alpha, self.alpha).sample().item()
        other = torch.randperm(len(x))
        return share * x + (1 - share) * x[other], share * y + (1 - share) * y[other]
