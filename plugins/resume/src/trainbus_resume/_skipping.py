"""Passing over a map-style DataLoader's batches by their indices, without loading them."""

# ruff: noqa: SLF001 (torch has no public names for a loader's kept iterator and its sampler)

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainbus.engine import RandomStreams
from trainbus.loaders import digest, excerpt
from trainbus_resume._search import all_generators
from trainbus_resume._streams import same_state


def can_skip(loader: Any) -> bool:
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and not isinstance(loader.dataset, IterableDataset)


class Skipping:
    """A sampler whose first pass leaves out those of its first `count` batches not in `wanted`."""

    def __init__(self, loader: Any, count: int) -> None:
        self._loader, self._count = loader, count
        self._slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler: Iterable[Any] = getattr(loader, self._slot)
        self.wanted: set[int] | None = None
        """None stands for all. With no workers it can be set once the pass has begun."""

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return self._filtered(iter(self._sampler))

    def _filtered(self, batches: Iterator[Any]) -> Iterator[Any]:
        count, self._count = self._count, 0  # Persistent workers' iterator keeps this object.
        for index, indices in enumerate(batches):
            if index >= count or self.wanted is None or index in self.wanted:
                yield indices

    def open(self) -> Iterator[Any]:
        """Return the loader's iterator over this sampler, and leave the loader as it was."""
        if self._loader._iterator is not None:
            self._loader._iterator._index_sampler = self
        vars(self._loader)[self._slot] = self  # DataLoader forbids `setattr` here.
        try:
            batches: Iterator[Any] = iter(self._loader)
        finally:
            vars(self._loader)[self._slot] = self._sampler
        return batches


def workers_keep_nothing(loader: Any, digests: Mapping[int, Any], *, draws_seed: bool) -> bool:
    """Return whether a new worker gives some of the saved batches again, and draws no number.

    It uses up what opening the loader would draw. `draws_seed` says if that is a seed first.
    """
    if draws_seed:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    checked = sorted(digests)[-4:]
    batches = enumerate(itertools.islice(copy.copy(getattr(loader, slot)), checked[-1] + 1))
    probe, watcher = copy.copy(loader), _Watcher(loader.collate_fn, loader.worker_init_fn)
    vars(probe).update(
        {slot: [indices for index, indices in batches if index in checked]},
        collate_fn=watcher, worker_init_fn=watcher.start, num_workers=1, persistent_workers=False,
        pin_memory=False, _iterator=None,
    )  # fmt: skip
    return list(probe) == [(digest(digests[index]), False) for index in checked]


class _Watcher:
    """Runs in a worker, and turns each batch into its digest and whether anything was drawn."""

    def __init__(self, collate: Callable[[Any], Any], init: Callable[[int], None] | None) -> None:
        self._collate, self._init = collate, init
        self._first: dict[str, Any] = {}

    def start(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        self._first = self._states()

    def __call__(self, samples: Any) -> tuple[int, bool]:
        found, now = digest(excerpt(self._collate(samples))), self._states()
        return found, not all(same_state(now[name], self._first.get(name)) for name in now)

    def _states(self) -> dict[str, Any]:
        owners = {"dataset": getattr(get_worker_info(), "dataset", None), "collate": self._collate}
        return RandomStreams(torch.device("cpu"), {}, all_generators(owners)).capture()
