"""Copies of a DataLoader that read one rank's share, or note which samples they read."""

import copy
import itertools
import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

import trainbus as tb
from trainbus_lightning._errors import refusal
from trainbus_lightning._library import Library


def _is_indexed(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _samplers_of(loader: object) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    found = (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    return list({id(sampler): sampler for sampler in found}.values())


def set_epoch(loaders: list[Any], epoch: int) -> None:
    for sampler in itertools.chain.from_iterable(map(_samplers_of, loaders)):
        if callable(getattr(sampler, "set_epoch", None)):
            sampler.set_epoch(epoch)


def orders_ahead(loader: object) -> bool:
    """Return whether the loader's workers fix an epoch's order as soon as a pass begins."""
    takes_epoch = any(hasattr(sampler, "set_epoch") for sampler in _samplers_of(loader))
    return takes_epoch and getattr(loader, "num_workers", 0) > 0


def in_order(loader: Any) -> Any:
    """Return the loader if it reads its samples in order, and otherwise a copy that does."""
    if not _is_indexed(loader) or type(_source_of(loader, "overfit_batches")) is SequentialSampler:
        return loader
    return _with_sampler(loader, SequentialSampler(loader.dataset))


def _source_of(loader: Any, flag: str) -> Any:
    """Return the sampler that chooses the loader's samples. `flag` wants to replace it."""
    batches = loader.batch_sampler
    if batches is not None and not hasattr(batches, "sampler"):
        raise refusal(
            f"The batch sampler {type(batches).__name__} has no `sampler`, which `{flag}` would "
            f"replace. Have it choose the right samples itself, and turn `{flag}` off."
        )
    return loader.sampler if batches is None else batches.sampler


def _with_sampler(loader: Any, sampler: Any) -> Any:
    if (batches := loader.batch_sampler) is not None:
        batches = copy.copy(batches)
        batches.sampler = sampler
    return _copy_with(loader, sampler=sampler, batch_sampler=batches)


def sharded(
    library: Library, loader: Any, engine: tb.Trainer, *, training: bool, shuffles: bool
) -> Any:
    """Share the samples among the ranks as Lightning does, but do not pad an evaluation."""
    knows_ranks = any(hasattr(sampler, "num_replicas") for sampler in _samplers_of(loader))
    if knows_ranks or not _is_indexed(loader):
        return loader
    source = _source_of(loader, "use_distributed_sampler")
    seed = int(os.environ.get("PL_GLOBAL_SEED", "0"))
    shuffle = shuffles or isinstance(source, RandomSampler)
    options = (engine.world_size, engine.rank, shuffle, seed)
    if isinstance(source, (RandomSampler, SequentialSampler)):
        sampler: Any = DistributedSampler(loader.dataset, *options)
    else:
        wrapper = library.fabric("utilities.distributed.DistributedSamplerWrapper")
        sampler = wrapper(source, *options)
    return _with_sampler(loader, sampler if training else _Unpadded(sampler))


def recording(loader: Any) -> Any:
    """Return the loader with a `Recorder` for its batch sampler, if it has one."""
    if not _is_indexed(loader) or loader.batch_sampler is None:
        return loader
    return _copy_with(loader, batch_sampler=Recorder(loader.batch_sampler))


def _copy_with(loader: Any, **parts: Any) -> Any:
    clone = copy.copy(loader)
    vars(clone).update(parts, _iterator=None)  # A DataLoader forbids assigning these.
    return clone


class _Unpadded:
    """Wraps a distributed sampler, and drops the repeated samples at its end."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.rank, self.num_replicas = sampler.rank, sampler.num_replicas
        self.set_epoch = sampler.set_epoch

    def __len__(self) -> int:
        return len(range(self.rank, len(self._sampler.dataset), self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._sampler, len(self))


class Recorder:
    """Wraps a batch sampler, and keeps the indices that it has given for a prediction writer."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches
        self.seen: list[list[int]] = []

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        self.seen = []
        for indices in self._batches:
            self.seen.append(indices)
            yield indices
