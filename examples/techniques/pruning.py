"""Gradual magnitude pruning (Zhu and Gupta, 2017): zero ever more of the smallest weights."""

from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.inspection import is_sharded
from trainbus.weights import plain_name


class MagnitudePruning:
    """Prunes each matrix after every `every` updates, to reach `sparsity` at step `steps`."""

    def __init__(self, sparsity: float, steps: int, every: int = 100) -> None:
        self.sparsity, self.steps, self.every = sparsity, steps, every
        self.pruned: dict[str, Tensor] = {}

    def fit_start(self, model: nn.Module) -> None:
        if any(is_sharded(p) or hasattr(p, "ds_id") for p in model.parameters()):
            raise tb.ConfigurationError("Pruning ranks whole matrices, but these are sharded.")

    @torch.no_grad()
    def window_end(self, trainer: tb.Trainer, model: nn.Module, applied: bool) -> None:
        step = trainer.progress.step
        matrices = {plain_name(name): p for name, p in model.named_parameters() if p.ndim > 1}
        for name, weight in matrices.items() if applied else ():
            if name in self.pruned:  # Momentum has moved the pruned weights again.
                weight.masked_fill_(self.pruned[name].to(weight.device), 0)
            if step == self.steps or (step < self.steps and step % self.every == 0):
                share = self.sparsity * (1 - (1 - step / self.steps) ** 3)
                places = weight.abs().flatten().argsort(stable=True).argsort().view_as(weight)
                self.pruned[name] = places < int(share * weight.numel())
                weight.masked_fill_(self.pruned[name], 0)

    def start_over(self) -> None:
        self.pruned = {}

    def fork(self) -> None:
        """Stay out of scratch runs."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self.pruned)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pruned = dict(state)
