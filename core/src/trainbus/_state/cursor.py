"""The place in the training data."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainbus._state.loaders import kept, length
from trainbus._state.progress import Progress
from trainbus._state.set_epoch import set_epoch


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

    def attach(self, source: object, loader: Iterable[Any]) -> None:
        """Take a fit's data. Other data than the last fit's is opened anew."""
        if source is not self.source:
            self.release()
        self.source, self.loader = source, loader

    def set_epoch(self, epoch: int) -> None:
        """Call the `set_epoch` methods of the loader and its parts."""
        set_epoch(self.loader, epoch)

    def open(self, progress: Progress, epoch_start: Callable[[], object]) -> None:
        """Open the data where `progress` stands. At an epoch's start, call `epoch_start` first."""
        self.set_epoch(progress.epoch)
        if not progress.batch_idx:
            epoch_start()
        self.iterator = itertools.islice(self.loader, progress.batch_idx, None)

    def fetch(self, size: int, done: int) -> list[Any]:  # noqa: ARG002
        """Return the next `size` batches, or as many as are left, after `done` others.

        They stay pending until their window has run, so an exception loses none.
        """
        pending = self.pending
        if len(pending) < size and self.iterator is not None and not self.exhausted:
            try:
                # `islice` would call `iter` again, which makes some iterators start over.
                fetched: Any = map(next, itertools.repeat(self.iterator, size - len(pending)))
                if size > 1:
                    pending[-1:] = [kept(batch, self.loader) for batch in pending[-1:]]
                    fetched = map(kept, fetched, itertools.repeat(self.loader))
                pending.extend(fetched)
            except BaseException:
                # An iterator that has raised may skip a batch or end early: open a new one.
                if not isinstance(self.loader, Iterator):
                    self.release()
                raise
            self.exhausted = len(pending) < size
        return pending[:size]

    def at_end(self, done: int, limit: int | None) -> bool:
        """Return whether the epoch is known to have no batch left."""
        reached = any(n is not None and done >= n for n in (limit, length(self.loader)))
        return done > 0 and (reached or (self.exhausted and not self.pending))

    def end_epoch(self, done: int) -> None:  # noqa: ARG002
        """Close an epoch that had `done` batches."""
        self.release()

    def pause(self) -> None:
        """The fit is over. A cursor that can find its place again may now close the data."""

    def release(self) -> None:
        """Close the data."""
        self.iterator, self.pending, self.exhausted = None, [], False
