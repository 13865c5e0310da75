"""Giving each rank its share of a DataLoader, with no padding and no dropped sample."""

import collections
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

import trainbus as tb
from trainbus_distributed._random_streams import CommonStreams, global_states

_STEPS_AHEAD = 512


def distributed_sampler(loader: object) -> Any:
    """Return the loader's sampler that already knows of ranks, if it has one."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
        getattr(loader, "sampler", None),
    )
    knowing = (s for s in samplers if hasattr(s, "num_replicas") or hasattr(s, "rank"))
    return next(knowing, None)


def knows_length(loader: Any) -> bool:
    """Return whether `len` is exact. For a stream or a custom sampler it may be a guess."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return type(loader) in (list, tuple)
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler) in (Shard, BatchSampler):
        sampler = vars(sampler)["sampler"]
    return type(sampler).__module__.startswith("torch.") and hasattr(sampler, "__len__")


def shard_of(loader: object) -> "Shard | None":
    found = distributed_sampler(loader)
    return found if isinstance(found, Shard) else None


def sharded(trainer: tb.Trainer, loader: Any, *, training: bool) -> Any:
    """Return a copy of the loader, of the same class and settings, that reads this rank's share."""
    generators = [getattr(owner, "generator", None) for owner in (loader, loader.sampler)]
    own = [generator for generator in generators if isinstance(generator, torch.Generator)]
    states, common = trainer.broadcast(([g.get_state() for g in own], global_states()))
    for generator, state in zip(own, states, strict=True):
        generator.set_state(state)
    clone = copy.copy(loader)
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    shard = Shard(getattr(loader, slot), trainer.rank, trainer.world_size, common, training)
    shard.after_seed, shard.seeds_once = loader.generator is None, loader.persistent_workers
    vars(clone).update({slot: shard, "_iterator": None})  # DataLoader forbids `setattr` here.
    if loader.generator is not None and trainer.rank:
        clone.worker_init_fn = _WorkerSeed(trainer.rank, loader.worker_init_fn)
    return clone


class Shard(CommonStreams):
    """Deals out a sampler's batches, one to each rank in turn.

    Every rank runs the sampler on private copies of rank 0's random streams, so all see one order
    without a message.
    """

    def __init__(
        self, sampler: Iterable[Any], rank: int, ranks: int, states: Any, training: bool
    ) -> None:
        super().__init__(states)
        self.sampler, self.rank, self.num_replicas = sampler, rank, ranks
        self.after_seed = False
        """It is true if the loader draws its workers' seed from the global stream first."""
        self.seeds_once = False
        self._given = self._resume_at = 0
        # With torch's own BatchSampler, the ranks' training batches act as one large batch.
        batched = isinstance(sampler, BatchSampler)
        standard = batched and type(sampler).__iter__.__module__.startswith("torch")
        self._plain: Any = sampler if training and standard else None

    def __len__(self) -> int:
        steps, rest = divmod(len(self.sampler), self.num_replicas)  # type: ignore[arg-type]
        if self._plain is None:
            return steps + (self.rank < rest)
        steps, sizes = self._last_step()
        return steps + bool(sizes[self.rank])

    def state_dict(self) -> dict[str, int]:
        """Return the position, so that a StatefulDataLoader need not read what it skips."""
        return {"given": self._given}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._resume_at = state["given"]

    def __iter__(self) -> Iterator[Any]:
        shares, skip, self._resume_at, self._given = self._counted(), self._resume_at, 0, 0
        collections.deque(itertools.islice(shares, skip), maxlen=0)
        return shares

    def _counted(self) -> Iterator[Any]:
        for share in self._shares():
            self._given += 1
            yield share

    def _shares(self) -> Iterator[Any]:
        ranks = self.num_replicas
        with self.as_global():
            if self.after_seed:  # Draw the seed as one process would, to get the same order.
                torch.empty((), dtype=torch.int64).random_()
                self.after_seed = not self.seeds_once
            batches = iter(self.sampler)
        while True:
            with self.as_global():
                ahead = list(itertools.islice(batches, _STEPS_AHEAD * ranks))
            for start in range(0, len(ahead), ranks):
                yield from self._share(ahead[start : start + ranks])
            if len(ahead) < _STEPS_AHEAD * ranks:
                return

    def weight(self, batch_idx: int, *, alone: bool = True) -> float:
        """Return this batch's size over a full one's, or if `alone`, over the ranks' mean."""
        if self._plain is None or not hasattr(self._plain.sampler, "__len__"):
            return 1.0
        steps, sizes = self._last_step()
        full = sum(sizes) if alone else self._plain.batch_size * self.num_replicas
        return sizes[self.rank] * self.num_replicas / full if batch_idx == steps else 1.0

    def ends_unevenly(self) -> bool:
        """Return whether the ranks' parts of an epoch's last batch differ in size."""
        sized = self._plain is not None and hasattr(self._plain.sampler, "__len__")
        return sized and len(set(self._last_step()[1])) > 1

    def _share(self, step: list[Any]) -> list[Any]:
        plain = self._plain
        if plain is None or (len(step) == self.num_replicas and len(step[-1]) == plain.batch_size):
            return step[self.rank : self.rank + 1]
        samples = [index for batch in step for index in batch]
        sizes = self._split(len(samples))
        start = sum(sizes[: self.rank])
        return [samples[start : start + sizes[self.rank]]] if sizes[self.rank] else []

    def _last_step(self) -> tuple[int, list[int]]:
        """Return the number of full steps, and each rank's samples in the one after."""
        plain = self._plain
        steps, rest = divmod(len(plain.sampler), plain.batch_size * self.num_replicas)
        return steps, self._split(rest)

    def _split(self, samples: int) -> list[int]:
        dropped = self._plain is not None and self._plain.drop_last
        each, extra = divmod(0 if dropped else samples, self.num_replicas)
        return [each + (rank < extra) for rank in range(self.num_replicas)]


class _WorkerSeed:
    """Reseeds a worker by its rank. Otherwise all ranks' workers would augment alike."""

    def __init__(self, rank: int, then: Callable[[int], None] | None) -> None:
        self._rank, self._then = rank, then

    def __call__(self, worker: int) -> None:
        tb.seed_everything(hash((torch.initial_seed(), self._rank)) % 2**32)
        if self._then is not None:
            self._then(worker)
