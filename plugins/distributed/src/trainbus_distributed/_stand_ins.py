"""A stand-in is a batch that a rank runs with the weight 0 when it has no usable batch."""

import contextlib
import copy
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

import trainbus as tb

CANDIDATES = 4
"""A rank has to try at most this many batches."""


class StandIn:
    """Holds the latest batch that one stage's step accepted, or until then some to try."""

    def __init__(self) -> None:
        self.settled = False
        """It is true once every rank is known to have a batch that its step accepts."""
        self._accepted: list[tuple[Any, int]] = []
        self._untried: list[tuple[Any, int]] = []
        self._at_last_update: tuple[list[tuple[Any, int]], bool] = [], False

    def entry(self, batch: Any, batch_idx: int) -> tuple[Any, int]:
        """Return what to `keep` if the step, which is about to run, takes this batch."""
        return _shallow_copy(batch), batch_idx

    def keep(self, entry: tuple[Any, int]) -> None:
        self._accepted, self._untried = [entry], []

    def try_another(self) -> None:
        self._untried = self._untried[1:] + self._untried[:1]

    def review(self, applied: bool) -> None:
        """Forget a skipped window's batch, because a non-finite gradient times 0 is still NaN."""
        if applied:
            self._at_last_update = self._accepted, self.settled
        else:
            self._accepted, self.settled = self._at_last_update

    def borrow(
        self,
        gather: Callable[[Any], list[Any]],
        batches: Sequence[Any],
        counts: Sequence[int],
        batch_idx: int,
    ) -> None:
        """Take two ranks' batches while some rank may lack a stand-in. Every rank must call it."""
        if self.settled:
            return
        holders = [rank for rank, count in enumerate(counts) if count]
        lenders = sorted({holders[0], holders[-1]})
        offers = gather(_shallow_copy(batches[0]) if dist.get_rank() in lenders else None)
        lent = [offers[rank] for rank in lenders]
        if not self._accepted:
            # A step may also skip by the index.
            self._untried = [(batch, batch_idx + later) for later in (0, 1) for batch in lent]

    def run(
        self, trainer: tb.Trainer, step: str, rest: Sequence[object], ran: Callable[[Any], bool]
    ) -> object:
        """Return the step's result on the first stand-in for which `ran` holds."""

        def attempt(batch: Any, batch_idx: int) -> object:
            batch = _shallow_copy(batch)
            if not self._accepted and trainer.stage == "train":  # Others are on the device.
                batch = trainer.hook.transfer_batch(batch, batch_idx)
            with contextlib.suppress(tb.SkipUpdate):
                return getattr(trainer.hook, step)(batch, batch_idx, *rest)
            return None

        for entry in self._accepted or self._untried:
            with trainer.remember(), trainer.updates.uncounted():
                result = attempt(*entry)
            if ran(result):
                return result
        return None


def _shallow_copy(batch: Any) -> Any:
    """Copy the container, since steps often `pop` their labels."""
    return copy.copy(batch) if isinstance(batch, (dict, list, UserDict)) else batch
