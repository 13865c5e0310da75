"""Sharpness-aware minimization (Foret et al., 2021): use the gradient from a little way uphill."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus.inspection import evaluates_once, is_automatic, parameters_of, plugins_with


class SharpnessAware:
    """Evaluates each window twice. `radius` is how far uphill the second evaluation is."""

    traits = tb.Traits(standard_updates=True, skips_alike=True)

    def __init__(self, radius: float = 0.05) -> None:
        self.radius = radius

    def fit_start(self, trainer: tb.Trainer, model: nn.Module) -> None:
        first, *others = trainer.optimizers
        if others or not (is_automatic(model) and evaluates_once(first)):
            raise tb.ConfigurationError(
                "SharpnessAware replays the window, so it needs automatic optimization and one "
                "optimizer such as SGD or AdamW."
            )
        if plugins_with(trainer, "scales_loss"):
            raise tb.ConfigurationError("SharpnessAware cannot skip an overflow uphill. Use bf16.")

    @tb.provides
    @torch.no_grad()
    def optimizer_step(
        self, model: nn.Module, optimizer: Optimizer, closure: Callable[[], Any]
    ) -> None:
        closure()
        gradients = {p: p.grad for p in parameters_of([optimizer]) if p.grad is not None}
        scale = self.radius / (nn.utils.get_total_norm(gradients.values()) + 1e-12)
        # The buffers are kept too, so that BatchNorm counts each batch once.
        kept = [(tensor, tensor.clone()) for tensor in (*gradients, *model.buffers())]
        try:
            for parameter, gradient in gradients.items():
                parameter.add_(gradient * scale)
            closure()
        finally:
            for tensor, values in kept:
                tensor.copy_(values)
        optimizer.step()
