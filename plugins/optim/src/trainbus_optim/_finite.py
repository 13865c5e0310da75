"""Failing a run whose loss is not finite, without waiting for the device on each step."""

import torch
from torch import Tensor

import trainbus as tb
from trainbus_optim._parameters import parameters_of

_CHECK_EVERY = 50


class LossCheck:
    """Keeps the losses and reads them in bulk.

    A bad loss fails the run if its update was applied. Where that cannot be told, because the
    user decides which gradients make a step, it fails the run once the weights show it.
    """

    def __init__(self, *, traceable: bool = True) -> None:
        self._traceable = traceable
        self._losses: list[Tensor] = []
        self._places: list[tuple[int, int, int]] = []
        self._applied: list[bool] = []  # for the losses whose update is over
        self._suspect: str | None = None

    def add(self, trainer: tb.Trainer, loss: Tensor) -> None:
        progress = trainer.progress
        self._losses.append(loss.detach())
        self._places.append((progress.step, progress.epoch, progress.batch_idx))

    def settle(self, applied: bool) -> None:
        self._applied += [applied and self._traceable] * (len(self._losses) - len(self._applied))

    def end_window(self, trainer: tb.Trainer) -> None:
        if len(self._losses) >= _CHECK_EVERY:
            self.settle(False)
            self.check(trainer)

    def check(self, trainer: tb.Trainer) -> None:
        if trainer.window is None:
            self.settle(False)
        count = len(self._applied)
        losses, places, applied = self._losses[:count], self._places[:count], self._applied[:]
        del self._losses[:count], self._places[:count], self._applied[:]
        for index in _non_finite(losses):
            step, epoch, batch_idx = places[index]
            found = (
                f"The loss was {losses[index].sum().item()} at step {step} (epoch {epoch}, batch "
                f"{batch_idx})"
            )
            if applied[index]:
                raise _failure(f"{found}, and that update was applied")
            self._suspect = self._suspect or found
        # One that is spared here may yet be stepped on, if gradients are gathered by hand.
        if self._suspect and not all(p.isfinite().all() for p in parameters_of(trainer.optimizers)):
            suspect, self._suspect = self._suspect, None
            raise _failure(f"{suspect}, and the weights are no longer finite")
        if self._traceable:
            self._suspect = None


def _non_finite(losses: list[Tensor]) -> list[int]:
    if not losses:
        return []
    try:
        finite = torch.stack(losses).isfinite().reshape(len(losses), -1).all(1).tolist()
    except RuntimeError:  # they differ in shape or device
        finite = [bool(loss.isfinite().all()) for loss in losses]
    return [index for index, good in enumerate(finite) if not good]


def _failure(cause: str) -> FloatingPointError:
    return FloatingPointError(
        f"{cause}. Lower the learning rate, check that batch, or add `SkipNonFinite()` to drop "
        "such updates."
    )
