"""Noticing that a fit spends much of its time waiting for its data."""

import math

from torch.utils.data import DataLoader

import trainbus as tb

_SECONDS, _LEAST_STEPS, _LEAST_SHARE = 10.0, 10, 0.4


class DataWait:
    """Watches one fit from its first update on, since the first batch waits for the workers."""

    def __init__(self, trainer: tb.Trainer) -> None:
        self.due = math.inf if trainer.is_fork or trainer.rank else 0.0
        """The time at which to call `check`."""
        self._step = trainer.progress.step
        self._since: tuple[float, float] | None = None

    def check(self, trainer: tb.Trainer, now: float) -> None:
        steps, waited = trainer.progress.step - self._step, trainer.run_state.seconds_fetching
        if not steps:
            return
        self.due = now + _SECONDS
        began, before = self._since = self._since or (now, waited)
        if steps > _LEAST_STEPS and waited - before > _LEAST_SHARE * (now - began) > 0:
            self.due = math.inf
            source = trainer.run_state.training.cursor.source
            if getattr(source, "live", False) is not True:  # Making such data is the work.
                trainer.notify(
                    f"Waiting for batches has taken {(waited - before) / (now - began):.0%} of "
                    f"this fit's time. {_fix(source)}"
                )


def _fix(source: object) -> str:
    if not isinstance(source, DataLoader):
        return "Prepare them ahead of the step, as a DataLoader with num_workers=4 does."
    if not source.num_workers:
        return (
            "Give the DataLoader num_workers=4 and persistent_workers=True, or for tensors in "
            "memory add `FastLoader()`."
        )
    also = "" if source.persistent_workers else ", and pass persistent_workers=True"
    return f"Raise the DataLoader's num_workers from {source.num_workers}{also}."
