"""The plugin that drives a forked trainer through the rates."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from torch import Tensor

import trainbus as tb
from trainbus.inspection import is_automatic
from trainbus_lrfind import _rates
from trainbus_lrfind._curve import Curve


class Sweeper:
    """Sets each update's rate, and takes its loss: the window's weighted mean over all ranks."""

    name = "lr-sweep"
    traits = tb.Traits(skips_alike=True)

    def __init__(
        self, lrs: Sequence[float], threshold: float | None, window: int, model_rate: Any
    ) -> None:
        self.curve = Curve()
        self.ended = "stopped"
        self._lrs, self._threshold = lrs, threshold
        self._window, self._model_rate = window, model_rate
        self._unit: float | None = None
        self._own: list[float] = []  # These are the rates that the user has given the groups.
        self._returned: list[tuple[float, float]] = []  # Each is a batch's loss and its weight.
        self._backpropagated: list[Tensor] = []

    def restore(self, trainer: tb.Trainer) -> None:
        if len(trainer.optimizers) != 1:
            raise tb.ConfigurationError(
                f"The finder sweeps one optimizer, but there are {len(trainer.optimizers)}. Sweep "
                "each by itself, with `lr_find(..., optimizers=...)`."
            )
        trainer.schedulers = []
        self._unit = _rates.reference(trainer, self._model_rate)
        self._own = list(_rates.base_rates(trainer))

    @tb.hookimpl(wrapper=True)
    def window_size(self) -> Generator[None, int, int]:
        yield
        return self._window  # Cycling a short loader must not advance an accumulation schedule.

    def should_run_window(self, trainer: tb.Trainer) -> None:
        """Set the rate here, where a rank with no batch of its own sets it too."""
        rate = self._lrs[min(len(self.curve.raw), len(self._lrs) - 1)]
        groups = trainer.optimizers[0].param_groups
        self._own += [float(group["lr"]) for group in groups[len(self._own) :]]
        for group, own in zip(groups, self._own, strict=False):
            _rates.set_rate(group, "lr", rate * (own / self._unit if self._unit else 1.0))

    @tb.hookimpl(tryfirst=True)
    def step_end(self, trainer: tb.Trainer) -> None:
        """A hook that adds a group may work its rate out from the others'."""
        for group, own in zip(trainer.optimizers[0].param_groups, self._own, strict=False):
            _rates.set_rate(group, "lr", own)

    epoch_end = step_end

    def before_backward(self, trainer: tb.Trainer, loss: Tensor) -> None:
        if not trainer.updates.replaying:
            self._backpropagated.append(loss.detach().clone())  # The step may reuse its buffer.

    def batch_end(self, output: Mapping[str, Any]) -> None:
        # A manual step need not return its loss.
        losses = [output["loss"]] if "loss" in output else self._backpropagated
        if losses and (weight := float(output.get("loss_weight", 1))):
            self._returned.append((sum(map(float, losses)), weight))
        self._backpropagated = []

    def window_end(self, trainer: tb.Trainer, applied: bool) -> None:
        shares = [share for rank in trainer.all_gather(self._returned) for share in rank]
        if not shares and applied:
            raise tb.ConfigurationError(
                "The finder saw an update but no loss. Return the loss from `training_step`."
            )
        if not shares:
            return
        loss = sum(value * weight for value, weight in shares) / sum(w for _, w in shares)
        if applied or not math.isfinite(loss):
            self._add(trainer, loss)
        # A manual step that made no update is accumulating by hand, so its losses still count.
        if applied or not math.isfinite(loss) or is_automatic(trainer.model):
            self._returned = []

    def _add(self, trainer: tb.Trainer, loss: float) -> None:
        curve, threshold = self.curve, self._threshold
        curve.add(loss)
        if threshold is not None and not math.isfinite(loss):
            self.ended = "non-finite"
        elif threshold is not None and curve.has_diverged(threshold):
            self.ended = "diverged"
        elif len(curve.raw) == len(self._lrs):
            self.ended = "still falling" if curve.is_falling() else "complete"
        else:
            return
        trainer.stop()
