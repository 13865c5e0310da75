"""The mean loss of an evaluation, summed on the device. The metrics plugin joins the ranks."""

import torch
from torch import Tensor
from torchmetrics import Metric


class MeanLoss(Metric):
    """The weighted mean of the batches' losses."""

    full_state_update = False
    total: Tensor
    weight: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        dtype = torch.float32 if device.type == "mps" else torch.float64
        for name in ("total", "weight"):
            self.add_state(name, torch.zeros((), dtype=dtype), dist_reduce_fx="sum")

    def update(self, total: Tensor, weight: Tensor | float) -> None:
        self.total += total
        self.weight += weight

    def compute(self) -> Tensor:
        return self.total / self.weight


class Perplexity(MeanLoss):
    """The exponential of the mean, which is not the mean of the batches' exponentials."""

    def compute(self) -> Tensor:
        return super().compute().exp()
