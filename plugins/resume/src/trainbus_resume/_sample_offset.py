"""Going on from a sample that is not the start of a batch, after the batches have changed size."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler


class Offset:
    """A sampler without its first few items.

    It shares the sampler's attributes, so that its generators are found under the same paths.
    """

    __slots__ = ("__dict__", "count", "items")

    def __init__(self, items: Any, count: int) -> None:
        self.items, self.count = items, count
        self.__dict__ = getattr(items, "__dict__", {})

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.items, self.count, None)

    def __len__(self) -> int:
        return max(0, len(self.items) - self.count)


def leave_out(loader: Any, count: int, rank: int) -> Callable[[], None] | None:
    """Make the loader's passes leave out `count` samples, counted over all ranks.

    For a loader with no `batch_size`, `count` is in batches. Return a function that undoes the
    change, or None if the loader has no sampler that it could be made in.
    """
    holder: Any = getattr(loader, "batch_sampler", None)
    dealt = hasattr(holder, "num_replicas") and hasattr(holder, "sampler")
    if dealt and isinstance(holder.sampler, BatchSampler):
        holder = holder.sampler  # The ranks take turns at the batches of this one.
    if isinstance(holder, BatchSampler) and hasattr(loader.dataset, "__getitem__"):
        count *= 1 if loader.batch_size else holder.batch_size
        if not dealt and (ranks := getattr(holder.sampler, "num_replicas", 1)) > 1:
            count = -((rank - count) // ranks)  # The ranks take turns at the samples.
    elif not dealt:
        return None
    original = holder.sampler
    holder.sampler = Offset(original, count)
    return lambda: setattr(holder, "sampler", original)
