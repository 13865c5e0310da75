"""Failing a run whose loss is not finite, without waiting for the device on each step."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, default_collate

import trainbus as tb
from trainbus.inspection import local_shard, parameters_of

STEPS = 50  # The losses are read after so many steps.
_MOST_KEPT = 10_000
_CONTAINERS = (list, tuple, dict)

Loss = tuple[Tensor, int, int, int]


class LossCheck:
    """Keeps the losses and reads them in bulk. A finite one on the host need not be kept.

    A bad loss fails the run if its update was applied. Where that cannot be told, because the
    user decides which gradients make a step, it fails the run once the weights show it.
    """

    def __init__(self, *, traceable: bool = True) -> None:
        self._traceable = traceable
        self.kept: list[Loss | bool] = []
        """Each loss with its step, epoch and batch; after an update's, whether it was applied."""
        self.empty: set[tuple[int, int]] = set()
        """The epoch and index of batches with no rows. Their mean loss is NaN, its gradient 0."""
        self.latest: float | None = None
        """The last loss that was read."""
        self._suspect: str | None = None
        self._checked_at = 0

    def is_due(self, trainer: tb.Trainer) -> bool:
        old = abs(trainer.progress.step - self._checked_at) >= STEPS  # A rewind goes back.
        return old or len(self.kept) >= _MOST_KEPT

    def check(self, trainer: tb.Trainer) -> None:
        kept, self._checked_at = self.kept[:], trainer.progress.step
        if trainer.window is not None:  # The running update's losses wait for its outcome.
            while kept and not isinstance(kept[-1], bool):
                kept.pop()
        del self.kept[: len(kept)]
        places = [at for at, item in enumerate(kept) if type(item) is tuple]
        losses: list[Any] = [kept[at] for at in places]
        values = _read([item[0] for item in losses])
        self.latest = values[-1] if values else self.latest
        for index in (at for at, value in enumerate(values) if not math.isfinite(value)):
            _, step, epoch, batch_idx = losses[index]
            if (epoch, batch_idx) in self.empty:
                continue
            found = (
                f"The loss was {values[index]} at step {step} (epoch {epoch}, batch {batch_idx})"
            )
            applied = next(
                (item for item in kept[places[index] :] if isinstance(item, bool)), False
            )
            if applied and self._traceable:
                raise failure(f"{found}, and that update was applied")
            self._suspect = self._suspect or found
        if trainer.window is None:
            self.empty.clear()
        # One that is spared here may yet be stepped on, if gradients are gathered by hand.
        if self._suspect and not all(
            local_shard(parameter).isfinite().all()
            for parameter in parameters_of(trainer.optimizers)
        ):
            suspect, self._suspect = self._suspect, None
            raise failure(f"{suspect}, and the weights are no longer finite")
        if self._traceable:
            self._suspect = None


def may_give_no_rows(loader: Any) -> bool:
    """Return whether each batch has to be looked at."""
    if type(loader) in (list, tuple):
        return any(map(has_no_rows, loader))
    by_size = type(getattr(loader, "batch_sampler", None)) is BatchSampler
    return not (by_size and getattr(loader, "collate_fn", None) is default_collate)


def has_no_rows(batch: Any) -> bool:
    while type(batch) in _CONTAINERS and batch:
        batch = next(iter(batch.values())) if type(batch) is dict else batch[0]
    return type(batch) is Tensor and not batch.numel()


def _read(losses: list[Tensor]) -> list[float]:
    """Return a number for each loss, which is finite only if all of the loss is."""
    try:
        return torch.stack(losses).reshape(len(losses), -1).mean(1).tolist() if losses else []
    except RuntimeError:  # They differ in shape or device.
        return [loss.cpu().double().mean().item() if loss.numel() else 0.0 for loss in losses]


def failure(cause: str) -> FloatingPointError:
    return FloatingPointError(
        f"{cause}. Lower the learning rate, check that batch, or add `SkipNonFinite()` to drop "
        "such updates."
    )
