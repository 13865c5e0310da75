"""What a cursor notes of its way through the data, so that the way can be gone again."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch

from trainbus.engine import Cursor, RandomStreams, holds_workers, length
from trainbus.loaders import excerpt
from trainbus_resume._attributes import Saved
from trainbus_resume._loaders import loads_in_process, ordered_in_advance
from trainbus_resume._search import small_values
from trainbus_resume._streams import same_state


@attrs.define(eq=False)
class Lap:
    """What it takes to go through one epoch's data again, and to tell whether it is the same."""

    origin: dict[str, Any] | None = None
    """The random states from which the epoch began."""
    opened: dict[str, Any] | None = None
    """The same after `epoch_start`, when the data was opened."""
    excerpts: dict[int, Any] = attrs.Factory(dict)
    """An excerpt, or a digest, of batch 0 and of each batch whose index is a power of two."""
    offset: int = 0
    """How many samples come before batch 0, after a resume with batches of another size."""
    groups: list[int] = attrs.Factory(list)
    """How many parameter groups each optimizer had before `epoch_start`."""
    batches: int = 0
    """How many batches the epoch had, once it has ended."""
    attributes: Saved | None = None
    """The data's changed attributes when the epoch began, if they were noted."""


@attrs.define(eq=False)
class LookAhead:
    """The next batch, if it was fetched early so that a saved state could describe it."""

    loader_state: Any
    before: Mapping[str, Any]
    """What the place said of the data's attributes before the fetch."""
    batches: list[Any]
    error: Exception | None
    hand_over: Callable[[], None]
    """It moves the random streams on, as the fetch would have."""


class Trail(Cursor):
    """A cursor that takes notes."""

    def __init__(self) -> None:
        super().__init__()
        self.loaded: Mapping[str, Any] | None = None
        """The "random" and "data" of a loaded state, until the cursor has gone to that place.

        "random" is None once the streams have been set, and may have moved on.
        """
        self.replay_workers, self.new_data = True, False
        self.ahead: LookAhead | None = None
        self.used = False
        """Whether `loader` has been iterated."""
        self.current = Lap()
        self.previous: Lap | None = None
        self.epoch_lengths: list[int] = []
        """For an iterator that spans epochs, the batches that each earlier epoch took."""
        self.first_origin: dict[str, Any] | None = None
        """The random states with which such an iterator was opened."""
        self.fresh_values: dict[str, Any] = {}
        """The source's small values before it was first iterated."""
        self.full_length: int | None = None
        """The loader's length with no offset."""
        self.undo_offset: Callable[[], None] | None = None
        self.next_excerpt = 0
        self.draws_globally = False
        """Whether a stream was seen to draw from a global generator after its first batch."""

    def attach(self, source: object, loader: Iterable[Any]) -> None:
        if source is not self.source:
            self.epoch_lengths, self.used, self.previous = [], False, None
            self.current.excerpts = {}
            self.fresh_values = small_values(source)
        super().attach(source, loader)

    def release(self) -> None:
        super().release()
        self.ahead, self.next_excerpt = None, 0
        if self.undo_offset is not None:
            self.undo_offset()
            self.undo_offset = None

    def pause(self) -> None:
        """End the workers that only the open iterator keeps alive. Carrying on replays them."""
        workers = getattr(self.loader, "num_workers", 0) and not holds_workers(self.loader)
        if workers or self.undo_offset is not None:
            self.release()

    def length(self) -> int | None:
        return length(self.loader) if self.undo_offset is None else self.full_length

    def fetch(self, size: int, done: int) -> list[Any]:
        watched = 0 < done <= self.next_excerpt < done + size and self._global_states()
        if self.ahead is not None and len(self.pending) < size:
            self._take_look_ahead(self.ahead)
        batches = super().fetch(size, done)
        if watched and not all(map(same_state, watched, self._global_states())):
            self.draws_globally = True
        while (index := self.next_excerpt) < done + len(self.pending):
            if index >= done:
                self.current.excerpts.setdefault(index, excerpt(self.pending[index - done]))
            self.next_excerpt = 2 * index or 1
        return batches

    def end_epoch(self, done: int) -> None:
        if isinstance(self.loader, Iterator) and not self.exhausted:
            self.first_origin = self.first_origin if self.epoch_lengths else self.current.opened
            self.epoch_lengths.append(done)
        else:
            self.epoch_lengths = []
        self.current.batches = done
        self.previous, self.current = self.current, Lap()
        self.release()

    def _global_states(self) -> list[Any]:
        if not loads_in_process(self.loader) or ordered_in_advance(self.loader):
            return []
        return list(RandomStreams(torch.device("cpu"), {}, {}).capture().values())

    def _take_look_ahead(self, ahead: LookAhead) -> None:
        self.ahead = None
        ahead.hand_over()
        if ahead.error is not None:
            if not isinstance(self.loader, Iterator):
                self.release()
            raise ahead.error
        self.pending += ahead.batches
        self.exhausted = not ahead.batches
