"""The values that an evaluation logs. The metrics plugin joins the ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric


class MeanLoss(Metric):
    """The weighted mean of the batches' losses, summed on the device."""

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


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's summed cross-entropy. The model's own loss may have other terms."""
    rows = zip(logits.flatten(1, -2), labels.flatten(1), strict=True)
    return torch.stack([F.cross_entropy(row.float(), own, reduction="sum") for row, own in rows])


def as_wanted(metric: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give torchmetrics' classification metrics probabilities, and labels that are whole numbers.

    They would take a batch of logits that all lie between 0 and 1 for probabilities.
    """
    kinds = (kind for part in metric.modules() for kind in type(part).__mro__)
    names = [k.__name__ for k in kinds if k.__module__.startswith("torchmetrics.classification")]
    binary, several = (any(n.startswith(s) for n in names) for s in ("Binary", "Multilabel"))
    if labels.is_floating_point():
        return (logits.sigmoid(), labels.round().long()) if binary or several else (logits, labels)
    if binary and logits.shape[-1] == 2:
        return logits.softmax(-1)[:, 1], labels
    return (logits.softmax(-1) if names else logits), labels
