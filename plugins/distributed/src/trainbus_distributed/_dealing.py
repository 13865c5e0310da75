"""Dealing out the batches of data that can only be read from its start to its end."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from trainbus.engine import kept
from trainbus_distributed._random_streams import CommonStreams

_SETTINGS = ("batch_size", "num_workers", "persistent_workers")


class Begun:
    """Data whose first pass was begun in order to compare the ranks, and is to be finished."""

    def __init__(self, source: Iterable[Any], first_pass: Iterator[Any]) -> None:
        self.dataset, self._first_pass = source, [first_pass]

    def __iter__(self) -> Iterator[Any]:
        return self._first_pass.pop() if self._first_pass else iter(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS:
            raise AttributeError(name)
        return getattr(self.dataset, name)


class Dealt(CommonStreams):
    """Every rank reads all the batches, on copies of rank 0's random streams, and keeps its own."""

    def __init__(self, source: Any, rank: int, ranks: int, states: Any, drop_last: bool) -> None:
        super().__init__(states)
        self.dataset, self.rank, self.num_replicas = source, rank, ranks
        self._least = ranks if drop_last else rank + 1

    def __iter__(self) -> Iterator[Any]:
        with self.as_global():
            return self._shares(iter(self.dataset))

    def __len__(self) -> int:
        steps, rest = divmod(len(self.dataset), self.num_replicas)
        return steps + (rest >= self._least)

    __getattr__ = Begun.__getattr__

    def _shares(self, batches: Iterator[Any]) -> Iterator[Any]:
        count = self.num_replicas
        while count == self.num_replicas:
            count, own = 0, None
            with self.as_global():
                for batch in map(next, itertools.repeat(batches, self.num_replicas)):
                    own = kept(batch, self.dataset) if count == self.rank else own
                    count += 1
            if count >= self._least:
                yield own


class DealtOnce(Dealt):
    """The same for an iterator, which goes on in the next epoch where it has stopped."""

    _left: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._left = self._left or self._shares(self.dataset)
        return next(self._left)
