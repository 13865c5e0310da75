"""Failing a run whose loss is not finite, without waiting for the device on each step."""

import torch
from torch import Tensor

import trainbus as tb

_CHECK_EVERY = 50


class LossCheck:
    """Keeps the losses of applied updates, and reads them in bulk."""

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._places: list[tuple[int, int, int]] = []
        self._applied = 0  # how many of the losses have reached the parameters

    def add(self, trainer: tb.Trainer, loss: Tensor) -> None:
        progress = trainer.progress
        self._losses.append(loss.detach())
        self._places.append((progress.step, progress.epoch, progress.batch_idx))

    def settle(self, applied: bool) -> None:
        """Keep the losses of an update that was applied. A skipped one did no harm."""
        if not applied:
            del self._losses[self._applied :], self._places[self._applied :]
        self._applied = len(self._losses)

    def check_if_due(self) -> None:
        if len(self._losses) >= _CHECK_EVERY:
            self.check()

    def check(self) -> None:
        count = self._applied
        losses, places = self._losses[:count], self._places[:count]
        # What never reaches an update is dropped, or manual optimization could pile it up.
        keep = max(count, len(self._losses) - _CHECK_EVERY)
        del self._losses[:keep], self._places[:keep]
        self._applied = 0
        if not losses:
            return
        try:
            finite = torch.stack(losses).isfinite().flatten(1 if losses[0].dim() else 0)
            good = (finite.all(1) if finite.dim() > 1 else finite).tolist()
        except RuntimeError:  # they differ in shape or device
            good = [bool(loss.isfinite().all()) for loss in losses]
        if not all(good):
            first = good.index(False)
            step, epoch, batch_idx = places[first]
            raise FloatingPointError(
                f"The loss was {losses[first].sum().item()} at step {step} (epoch {epoch}, batch "
                f"{batch_idx}), and that update was applied. Lower the learning rate, check that "
                "batch, or add `SkipNonFinite()` to drop such updates."
            )
