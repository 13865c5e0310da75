"""The `spikes` plugin."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import trainbus as tb
from trainbus_spikes import hookspecs


class Spikes:
    """Emits `loss_spike` when a positive loss is over `factor` times its moving average."""

    name = "spikes"
    hookspecs = hookspecs

    def __init__(self, factor: float = 3.0) -> None:
        self.factor = factor
        self.usual: dict[int | None, float] = {}  # for each optimizer that has its own loss

    def before_backward(self, trainer: tb.Trainer, loss: Tensor, optimizer_idx: int | None) -> None:
        value = loss.item()
        if trainer.updates.replaying or not math.isfinite(value):
            return
        usual = self.usual.get(optimizer_idx, value)
        self.usual[optimizer_idx] = 0.9 * usual + 0.1 * value
        if value > self.factor * usual > 0:
            trainer.hook.loss_spike(loss=value, usual=usual)

    def start_over(self) -> None:
        self.usual = {}

    def fork(self) -> "Spikes":
        return copy.deepcopy(self)

    def state_dict(self) -> dict[str, Any]:
        return {"usual": dict(self.usual)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.usual = dict(state["usual"])
