"""One stage's loaders, their lengths, and any iterator that was started ahead of the loop."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trainbus.engine import RandomStreams
from trainbus_lightning._data import _samplers
from trainbus_lightning._library import overrides

Count = int | float
"""A count is a number of batches. It is infinite for unsized data."""

PREFIXES = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}
"""For each kind of run, this gives the prefix of its data in Lightning's hooks and flags."""


class Source:
    """The loaders are `given`, or else come from a hook of `owner`. `_loading` fills them in."""

    def __init__(self, prefix: str, given: Any = None, owner: Any = None) -> None:
        self.prefix, self.given, self.owner = prefix, given, owner
        self.hook = f"{prefix}_dataloader"
        self.combined: Any = None
        self.collection: Any = None
        """This holds the loaders in the list or dict that the user made."""
        self.parts: list[Any] = []
        self.loaders: list[Any] = []
        """The loop iterates these: each part, or one loader that combines the parts."""
        self.counts: list[Count] = []
        self.max_counts: list[Count] = []
        """Each is a loader's count on the rank that has the most batches."""
        self.same_on_all_ranks = True
        self.total: Count = math.inf
        self.loaded_in_epoch: int | None = None
        self.opened_from: torch.Tensor | None = None
        """This was torch's random state before the latest pass, if `open` began that pass."""
        self.draws: list[dict[str, Any]] = []
        """These were all random states before the latest training pass, and its first batch."""
        self._opened: tuple[int, int, Iterator[Any]] | None = None

    @functools.cached_property
    def defined(self) -> bool:
        return self.given is not None or overrides(self.owner, self.hook)

    def request(self, calls: Any) -> Any:
        """Return the loaders as the user's code gives them."""
        return calls.on(self.owner, self.hook) if self.given is None else self.given

    def expire(self) -> None:
        """Have the loaders asked for again when they are next needed."""
        self.loaded_in_epoch = None
        self.close()

    def nonempty(self) -> list[int]:
        """Return the indices of the loaders that have a batch on some rank."""
        return [index for index, count in enumerate(self.max_counts) if count]

    def stateful(self) -> list[Any]:
        return [p for p in self.parts if hasattr(p, "state_dict") and hasattr(p, "load_state_dict")]

    def open(self, epoch: int, index: int = 0) -> None:
        """Begin a pass ahead of the loop, where Lightning does, because it draws random numbers."""
        _samplers.set_epoch(self.parts, epoch)
        self.opened_from = torch.get_rng_state()
        self._note_draws(0, ())
        self._opened = epoch, index, iter(self.loaders[index])

    def close(self) -> None:
        self._opened = None

    def batches(self, epoch: int, index: int, limit: Count, draws: Sequence[Any]) -> Iterator[Any]:
        """With `draws`, it is the pass that had them."""
        opened_epoch, opened_index, iterator = self._opened or (epoch, None, None)
        self.close()
        # A resume can change the epoch after workers were sent the order of the earlier one.
        outdated = opened_epoch != epoch and any(map(_samplers.orders_ahead, self.parts))
        if iterator is None or opened_index != index or outdated or draws:
            self._note_draws(0, draws)
            iterator, self.opened_from = iter(self.loaders[index]), None
        self._note_draws(1, draws)
        return iterator if limit == math.inf else itertools.islice(iterator, int(limit))

    def streams(self) -> RandomStreams:
        return RandomStreams(torch.device("cpu"), {"loaders": self.parts}, {})

    def _note_draws(self, at: int, given: Sequence[Any]) -> None:
        if self.prefix == "train":
            (streams := self.streams()).restore(given[at] if given else {})
            self.draws[at:] = [streams.capture()]
