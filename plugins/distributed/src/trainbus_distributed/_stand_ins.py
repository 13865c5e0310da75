"""The batch that a rank runs, with no weight, when it has none of its own that will do."""

import contextlib
import copy
import functools
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import trainbus as tb

CANDIDATES = 4
"""How many batches, at most, a rank has to try."""


class StandIn:
    """One stage's stand-in: the latest batch that the step took, or until then some to try."""

    def __init__(self) -> None:
        self.settled = False
        """Whether every rank is known to have one that its step takes."""
        self._proven: list[tuple[Any, int]] = []
        self._untried: list[tuple[Any, int]] = []
        self._sound: tuple[list[tuple[Any, int]], bool] = [], False  # at the last applied update

    def entry(self, batch: Any, batch_idx: int) -> tuple[Any, int]:
        """Return what to `keep` if the step, which is about to run, takes this batch."""
        return _spare(batch), batch_idx

    def keep(self, entry: tuple[Any, int]) -> None:
        self._proven, self._untried = [entry], []

    def try_another(self) -> None:
        self._untried = self._untried[1:] + self._untried[:1]

    def review(self, applied: bool) -> None:
        """Forget a dropped window's batch: a gradient that is not finite stays so times 0."""
        if applied:
            self._sound = self._proven, self.settled
        else:
            self._proven, self.settled = self._sound

    def stock_up(
        self, trainer: tb.Trainer, batches: Sequence[Any], counts: Sequence[int], batch_idx: int
    ) -> None:
        """On every rank: while any may lack a stand-in, lend it two ranks' batches."""
        if self.settled:
            return
        holders = [rank for rank, count in enumerate(counts) if count]
        own = _spare(batches[0]) if batches else None
        lent = [trainer.broadcast(own, rank) for rank in sorted({holders[0], holders[-1]})]
        if not self._proven:
            # A step may also skip by the index.
            self._untried = [(batch, batch_idx + later) for later in (0, 1) for batch in lent]

    def run(
        self, trainer: tb.Trainer, step: str, rest: Sequence[object], ran: Callable[[Any], bool]
    ) -> object:
        """Return the step's result on the first stand-in for which `ran` holds."""

        def attempt(batch: Any, batch_idx: int) -> object:
            batch = _spare(batch)
            if not self._proven and trainer.stage == "train":  # evaluation's are on the device
                batch = trainer.hook.transfer_batch(batch, batch_idx)
            with contextlib.suppress(tb.SkipUpdate):
                return getattr(trainer.hook, step)(batch, batch_idx, *rest)
            return None

        for entry in self._proven or self._untried:
            if ran(result := trainer.hook.stand_in(functools.partial(attempt, *entry))):
                return result
        return None


def _spare(batch: Any) -> Any:
    """Return a container of its own, since steps often `pop` their labels."""
    return copy.copy(batch) if isinstance(batch, (dict, list, UserDict)) else batch
