"""Knowledge distillation (Hinton et al., 2015): also learn a teacher's soft predictions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import trainbus as tb


class Distillation:
    """Batches are `(x, y)`, and the step returns `{"loss": ..., "logits": ...}`."""

    def __init__(self, teacher: nn.Module, weight: float = 1.0, temperature: float = 2.0) -> None:
        self.teacher, self.weight, self.temperature = teacher, weight, temperature

    def fit_start(self, trainer: tb.Trainer) -> None:
        self.teacher.to(trainer.device).eval()

    def loss_terms(self, batch: tuple[Tensor, Tensor], output: Mapping[str, Any]) -> Tensor:
        if "logits" not in output:
            raise tb.ConfigurationError('Distillation needs the step to return its "logits" too.')
        with torch.no_grad():
            target = F.softmax(self.teacher(batch[0]) / self.temperature, dim=-1)
        student = F.log_softmax(output["logits"] / self.temperature, dim=-1)
        divergence = F.kl_div(student, target, reduction="batchmean")
        return self.weight * self.temperature**2 * divergence
