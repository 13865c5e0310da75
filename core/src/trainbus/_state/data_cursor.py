"""The place in the training data."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from trainbus._state.loaders import holds_workers, length


class Cursor:
    """Hands out an epoch's batches. It outlives a fit, so that the next one can carry on."""

    def __init__(self) -> None:
        self.source: object = None
        """What the user passed. `loader` is what `prepare_loader` made of it."""
        self.loader: Iterable[Any] = ()
        self.iterator: Iterator[Any] | None = None
        self.pending: list[Any] = []
        """Batches that were fetched and have not been trained on."""
        self.exhausted = False
        self.used = False
        """Whether `loader` has been iterated."""
        self.origin: dict[str, Any] | None = None
        """The random states from which this epoch began."""
        self.opened: dict[str, Any] | None = None
        """The same after `epoch_start`, when the data was opened."""
        self.epoch_lengths: list[int] = []
        """For an iterator that spans epochs, the batches that each earlier epoch took."""
        self.first_origin: dict[str, Any] | None = None
        """The random states with which such an iterator was opened."""

    def attach(self, source: object, loader: Iterable[Any]) -> None:
        if source is not self.source:
            self.release()
            self.epoch_lengths, self.used = [], False
        self.source, self.loader = source, loader

    def release(self) -> None:
        self.iterator, self.pending, self.exhausted = None, [], False

    def pause(self) -> None:
        """End the workers that only the open iterator keeps alive. Carrying on replays them."""
        if getattr(self.loader, "num_workers", 0) and not holds_workers(self.loader):
            self.release()

    def fetch(self, size: int) -> list[Any]:
        """Return the next `size` batches, or as many as are left.

        They stay pending until their window has run, so an exception loses none.
        """
        pending = self.pending
        if len(pending) < size and self.iterator is not None and not self.exhausted:
            try:
                pending.extend(itertools.islice(self.iterator, size - len(pending)))
            except BaseException:
                # An iterator that has raised may skip a batch or end early: open a new one.
                if not isinstance(self.loader, Iterator):
                    self.release()
                raise
            self.exhausted = len(pending) < size
        return pending[:size]

    def at_end(self, done: int, limit: int | None) -> bool:
        """Return whether the epoch is known to have no batch left."""
        if done == 0:
            return False
        known = (limit, length(self.loader))
        return (self.exhausted and not self.pending) or any(
            n is not None and done >= n for n in known
        )

    def end_epoch(self, done: int) -> None:
        if isinstance(self.loader, Iterator) and not self.exhausted:
            self.first_origin = self.first_origin if self.epoch_lengths else self.opened
            self.epoch_lengths.append(done)
        else:
            self.epoch_lengths = []
        self.origin = self.opened = None
        self.release()
