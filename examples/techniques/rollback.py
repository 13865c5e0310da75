"""Rollback after a loss spike (Chowdhery et al., 2022): go back, and leave the batches between."""

from collections.abc import Mapping
from typing import Any

import trainbus as tb


class Rollback:
    """Keeps a state every `every` updates. A spike is `factor` times the losses' moving mean."""

    name = "rollback"
    before = ("checkpoint",)  # A checkpoint must hold the state that is kept at its own step.
    traits = tb.Traits(state_per_rank=True)

    def __init__(self, every: int = 100, factor: float = 3.0) -> None:
        self.every, self.factor = every, factor
        self.usual: float | None = None
        self._kept: dict[str, Any] | None = None
        self._losses: list[float] = []

    def start_over(self) -> None:
        self.load_state_dict({"kept": None, "usual": None})

    def batch_end(self, output: Mapping[str, Any]) -> None:
        if "loss" in output:
            self._losses.append(output["loss"].item())

    def window_end(self, trainer: tb.Trainer, applied: bool) -> None:
        losses = [loss for rank in trainer.all_gather(self._losses) for loss in rank]
        self._losses = []
        if not (applied and losses):
            return
        loss = sum(losses) / len(losses)
        if self._kept and self.usual and not loss <= self.factor * self.usual:  # NaN counts too.
            trainer.notify(f"The loss rose to {loss:.3g}, so training goes back.")
            trainer.rewind(self._kept, repeat_data=False)
        else:
            self.usual = loss if self.usual is None else 0.9 * self.usual + 0.1 * loss

    def save_point(self, trainer: tb.Trainer) -> None:
        if not self._kept or trainer.progress.step >= self._kept["progress"]["step"] + self.every:
            self._kept = None  # Otherwise the new state would hold a copy of the old one.
            self._kept = trainer.state_dict(copy=True)
            del self._kept["plugins"][self.name]  # A plugin with no entry is not rewound.

    def fork(self) -> None:
        """Stay out of scratch runs."""

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept, "usual": self.usual}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept, self.usual, self._losses = state["kept"], state["usual"], []
