"""Stochastic weight averaging (Izmailov et al., 2018): end with the mean of the late weights."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

import trainbus as tb


class StochasticWeightAveraging:
    """Averages from step `start` on. The mean's BatchNorm statistics are taken over `loader`."""

    def __init__(self, loader: Iterable[Any], start: int, every: int = 1) -> None:
        self._loader, self.start, self.every = loader, start, every
        self.start_over()

    def start_over(self) -> None:
        self.count = 0
        self.means: list[Tensor] = []

    @torch.no_grad()
    def window_end(self, trainer: tb.Trainer, model: nn.Module, applied: bool) -> None:
        since = trainer.progress.step - self.start
        if applied and since >= 0 and since % self.every == 0:
            self.count += 1
            weights = list(model.parameters())
            pairs = zip(self.means or weights, weights, strict=True)
            self.means = [mean.to(new.device).lerp(new, 1 / self.count) for mean, new in pairs]

    @contextlib.contextmanager
    def final_weights(self, trainer: tb.Trainer, model: nn.Module) -> Iterator[None]:
        training = copy.deepcopy(model.state_dict())
        try:
            if self.count:
                for parameter, mean in zip(model.parameters(), self.means, strict=True):
                    parameter.detach().copy_(mean)
                update_bn(self._loader, model, trainer.device)
            yield
        finally:
            model.load_state_dict(training)

    def fork(self) -> None:
        """Stay out of scratch runs."""

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "means": self.means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.means = state["count"], state["means"]
