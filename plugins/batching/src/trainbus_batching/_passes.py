"""One loader of a `Mix`: its passes as one endless row of batches, of which each rank takes some.

A pass runs from a seed of its own, so its place is its number and a count of batches.
"""

import contextlib
import copy
import hashlib
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import trainbus as tb
from trainbus import nested
from trainbus.engine import RandomStreams, set_epoch

_END = object()
_OF_A_PASS = ("origin", "first", "order")


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


class Passes:
    """Hands out one rank's batches."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader
        self.is_own = False
        """Whether the loader is this rank's share already."""
        self._number = self._done = 0  # The ranks together have had so many batches of this pass.
        self._origin: dict[str, Any] | None = None  # The loader's generators began the pass so.
        self._first: int | None = None  # This stands for a stream's first batch of the pass.
        self._order: list[Any] | None = None  # A sampler of the user's gave these indices.
        self._pass: _Indexed | _Streamed | None = None

    def next(self, seed: int, rank: int, ranks: int) -> Any:
        """Take a batch for each rank, and return this one's."""
        rank, ranks = (0, 1) if self.is_own else (rank, ranks)
        place, mine = self._place(), None
        try:
            for turn in range(ranks):
                batch = self._take(seed, (rank - turn) % ranks, ranks)
                mine = batch if turn == rank else mine
        except BaseException:
            self._go_to(place)
            raise
        return mine

    def _take(self, seed: int, until_mine: int, ranks: int) -> Any:
        while True:
            if self._pass is None:
                self._pass = self._open(seed, until_mine, ranks)
            if (batch := self._pass.take(wanted=not until_mine)) is not _END:
                self._done, self._first = self._done + 1, self._pass.first
                return batch
            if not self._done:
                raise tb.ConfigurationError(f"Mix's loader {self._name!r} is empty. Leave it out.")
            self._go_to({"pass": self._number + 1, "done": 0, **dict.fromkeys(_OF_A_PASS)})

    def _open(
        self, seed: int, until_mine: int, ranks: int, running: Any = None
    ) -> "_Indexed | _Streamed":
        loader, seed = self._loader, seed_from(seed, self._name, self._number)
        by_index = isinstance(loader, DataLoader) and not isinstance(
            loader.dataset, IterableDataset
        )
        streams = _streams_of(loader)
        if self._origin is None:
            self._origin = {k: v for k, v in streams.capture().items() if k.startswith("loader.")}
        if by_index or isinstance(loader, (list, tuple)):
            # What the dataset's own generators have drawn since is the trainer's to restore.
            with streams.preserved() if self._done else contextlib.nullcontext():
                streams.restore(self._origin)
                set_epoch(loader, self._number)
                return _Indexed(
                    loader, self._indices(seed), seed, self._done + until_mine, ranks, self._done
                )
        if running is not None and self._keeps_its_place():
            return _Streamed(loader, seed, 0, running)
        streams.restore(self._origin)
        set_epoch(loader, self._number)
        opened = _Streamed(loader, seed, self._done)
        if self._done and opened.first != self._first:
            warnings.warn(
                f"The resume is not exact: Mix's loader {self._name!r} begins its pass with "
                "another batch than in the saved run. Derive its order in a `set_epoch` method.",
                stacklevel=2,
            )
        return opened

    def _indices(self, seed: int) -> Any:
        """Return a pass's batches of indices. Only torch's samplers are sure to give them again."""
        loader = self._loader
        if not isinstance(loader, DataLoader) or self._order is not None:
            return loader if self._order is None else self._order
        with _global_streams().preserved():
            _seed_host(seed)
            indices = list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        samplers = filter(None, map(_module_of, (loader.sampler, loader.batch_sampler)))
        self._order = None if all(name.startswith("torch") for name in samplers) else indices
        return indices

    def _keeps_its_place(self) -> bool:
        parts = self._loader, getattr(self._loader, "dataset", None)
        return any(getattr(part, "live", False) is True for part in parts) or self._has_state()

    def _has_state(self) -> bool:
        """A library's state may leave out a shuffle buffer, which only a replay fills again."""
        theirs = _module_of(self._loader).startswith(("torch", "datasets"))
        return hasattr(self._loader, "load_state_dict") and not theirs

    def state_dict(self) -> dict[str, Any]:
        running = None
        if isinstance(self._pass, _Streamed) and self._keeps_its_place():
            own = self._loader.state_dict() if self._has_state() else None
            running = {"own": own, "random": self._pass.states}
        return self._place() | {"running": running}

    def _place(self) -> dict[str, Any]:
        origin = self._origin
        if origin is None:
            states = _streams_of(self._loader).capture()
            origin = {name: state for name, state in states.items() if name.startswith("loader.")}
        found = dict(zip(_OF_A_PASS, (origin, self._first, self._order), strict=True))
        return {"pass": self._number, "done": self._done, **found}

    def load_state_dict(self, state: Mapping[str, Any], seed: int, rank: int, ranks: int) -> None:
        self._go_to(state)
        if self._done:
            rank, ranks = (0, 1) if self.is_own else (rank, ranks)
            self._pass = self._open(seed, rank, ranks, state["running"])

    def take_generators(self, state: Mapping[str, Any]) -> None:
        """Begin this pass again from another rank's generators, so that both have one order."""
        self._go_to({**self._place(), "origin": state["origin"]})

    def _go_to(self, place: Mapping[str, Any]) -> None:
        self._number, self._done, self._pass = place["pass"], place["done"], None
        self._origin, self._first, self._order = (place[key] for key in _OF_A_PASS)


class _Indexed:
    """A pass that loads only this rank's batches, and none of those that are done."""

    first = None

    def __init__(
        self, loader: Any, indices: Any, seed: int, start: int, ranks: int, done: int
    ) -> None:
        if not isinstance(loader, DataLoader):
            self._left, self._mine = len(loader) - done, iter(loader[start::ranks])
            return
        slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        own = copy.copy(loader)
        changes = {slot: indices[start::ranks], "_iterator": None, "persistent_workers": False}
        vars(own).update(changes, generator=torch.Generator())  # DataLoader forbids `setattr`.
        if loader.num_workers:
            reseeding = _Reseeding(loader, seed, start, ranks)
            vars(own).update(collate_fn=reseeding, worker_init_fn=reseeding.start, in_order=True)
        self._left, self._mine = len(indices) - done, iter(own)

    def take(self, *, wanted: bool) -> Any:
        self._left -= 1
        if self._left < 0:
            return _END
        return next(self._mine) if wanted else None


class _Reseeding:
    """Seeds a worker for each batch, so that a batch does not depend on those before it."""

    def __init__(self, loader: Any, seed: int, first: int, ranks: int) -> None:
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._init: Callable[[int], None] | None = loader.worker_init_fn
        self._seed, self._next, self._ranks = seed, first, ranks

    def start(self, worker: int) -> None:
        if self._init is not None:
            self._init(worker)
        self._advance(worker)

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        self._advance(getattr(get_worker_info(), "num_workers", 1))  # Workers take turns.
        return batch

    def _advance(self, batches: int) -> None:
        self._next += batches * self._ranks
        seed = seed_from(self._seed, self._next)
        _seed_host(seed)


class _Streamed:
    """A pass that reads every batch. It has global random streams of its own, for all ranks."""

    def __init__(self, loader: Any, seed: int, done: int, running: Any = None) -> None:
        self.first: int | None = None
        self._global = _global_streams()
        own = loader
        if isinstance(loader, DataLoader):
            own = copy.copy(loader)
            vars(own).update(_iterator=None, persistent_workers=False)
        with self._global.preserved():
            _seed_host(seed)
            if running is not None and running["own"] is not None:
                loader.load_state_dict(running["own"])
            self._batches: Iterator[Any] = iter(own)
            for batch in itertools.islice(self._batches, done):
                self._note(batch)
            self.states = running["random"] if running else self._global.capture()

    def take(self, *, wanted: bool) -> Any:  # noqa: ARG002
        with self._global.preserved():
            self._global.restore(self.states)
            batch = next(self._batches, _END)
            self.states = self._global.capture()
        self._note(batch)
        return batch

    def _note(self, batch: Any) -> None:
        if self.first is None:
            tensors = (x for x in nested.leaves(batch) if type(x) is Tensor and x.is_cpu)
            dense = (x.flatten()[:64].tolist() for x in tensors if x.layout is torch.strided)
            self.first = seed_from(*dense)


def _module_of(value: object) -> str:
    return "" if value is None else type(value).__module__


def _streams_of(loader: Any) -> RandomStreams:
    return RandomStreams(torch.device("cpu"), {"loader": loader}, {})


def _global_streams() -> RandomStreams:
    return RandomStreams(torch.device("cpu"), {}, {})


def _seed_host(seed: int) -> None:
    """Seed the host's streams. `seed_everything` would seed a device's too, for good."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (the global stream is the one that datasets use)
    torch.default_generator.manual_seed(seed)
