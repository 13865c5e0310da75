"""One stage's loaders: where they come from, how many batches they give, and passes over them."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import trainbus as tb
from trainbus_lightning import _samplers
from trainbus_lightning._callbacks import of_kind
from trainbus_lightning._library import is_a, overrides, unsupported

if TYPE_CHECKING:
    from trainbus_lightning._session import Session

Count = int | float
"""A number of batches. Unsized data has infinitely many."""


class Source:
    """`prefix` is "train", "val", "test" or "predict", as in Lightning's hooks and flags."""

    def __init__(self, session: "Session", prefix: str, given: Any) -> None:
        self.prefix = prefix
        self.shown: Any = None
        """The loaders, in the collection that the user made."""
        self.parts: list[Any] = []
        self.loaders: list[Any] = []
        """What is iterated: each part, or one loader that combines them."""
        self.counts: list[Count] = []
        self.most: list[Count] = []
        """Each loader's count on the rank that has the most."""
        self.even = True
        """Whether all ranks have the same counts."""
        self.opened_from: Tensor | None = None
        """torch's random state before the latest pass, if that was begun ahead of the loop."""
        self._session, self._given = session, given
        self._hook = f"{prefix}_dataloader"
        self._loaded_in: int | None = None
        self._opened: tuple[int, Iterator[Any]] | None = None
        self._opened_in = 0

    @functools.cached_property
    def defined(self) -> bool:
        return self._given is not None or overrides(self._owner, self._hook)

    @property
    def _owner(self) -> Any:
        return self._session.supplier or self._session.module

    def load(self) -> bool:
        """Ask for the loaders, unless those at hand are still good. Return whether it did."""
        session = self._session
        epoch, every = session.counters.epoch, session.trainer.reload_dataloaders_every_n_epochs
        if self._loaded_in is not None and not (every and epoch - self._loaded_in >= every):
            return False
        combined = self._combined()
        combined.flattened = self.parts = [self._prepared(part) for part in combined.flattened]
        self.shown, self._opened = combined.iterables, None
        counts = [self._count(part) for part in self.parts]
        mode = combined._mode  # noqa: SLF001 (it has no public name)
        if mode == "sequential" and self.prefix == "train":
            raise unsupported('Training on CombinedLoader(mode="sequential")', "Use another mode.")
        if mode == "sequential" or (counts and self.shown is self.parts[0]):
            self.loaders = self.parts
        else:
            combined.limits = counts
            self.loaders = [_Together(combined)]
            counts = [(min if mode == "min_size" else max)(counts, default=0)]
        self._agree(counts)
        self._loaded_in = epoch
        return True

    def set_epoch(self) -> None:
        for part in self.parts:
            _samplers.set_epoch(part, self._session.counters.epoch)

    def open(self, index: int = 0) -> None:
        """Begin a pass ahead of the loop, because that draws from the random streams."""
        self.set_epoch()
        self.opened_from, self._opened_in = torch.get_rng_state(), self._session.counters.epoch
        self._opened = index, iter(self.loaders[index])

    def close(self) -> None:
        self._opened = None

    def batches(self, index: int, limit: Count) -> Iterator[Any]:
        opened, self._opened = self._opened, None
        if opened and opened[0] == index and not self._is_outdated():
            iterator = opened[1]
        else:
            iterator, self.opened_from = iter(self.loaders[index]), None
        return iterator if limit == math.inf else itertools.islice(iterator, int(limit))

    def _is_outdated(self) -> bool:
        """Whether workers have been sent the order of another epoch, before a resume moved it."""
        moved = self._opened_in != self._session.counters.epoch
        return moved and any(map(_samplers.orders_ahead, self.parts))

    def stateful(self) -> list[Any]:
        return [p for p in self.parts if hasattr(p, "state_dict") and hasattr(p, "load_state_dict")]

    def _combined(self) -> Any:
        session, data = self._session, self._given
        if not self.defined:
            raise tb.ConfigurationError(
                f"There is no {self.prefix} data. Pass a loader or a data module, or define "
                f"`{self._hook}` on {type(self._owner).__name__}."
            )
        if data is None and session.supplier is not None:
            data = getattr(session.supplier, self._hook)()
        elif data is None:
            data = session.calls.module(self._hook)
        if is_a(data, "CombinedLoader"):
            return data
        mode = "max_size_cycle" if self.prefix == "train" else "sequential"
        return session.library.get("utilities.combined_loader.CombinedLoader")(data, mode)

    def _prepared(self, loader: Any) -> Any:
        session, engine = self._session, self._session.engine
        if isinstance(loader, str) or not (
            isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
        ):
            raise tb.ConfigurationError(
                f"The {self.prefix} data holds {loader!r:.80}, which is no iterable of batches. "
                f"Give a DataLoader, or a list or dict of them, from `{self._hook}` or directly."
            )
        if engine.world_size > 1 and session.use_distributed_sampler:
            training = self.prefix == "train"
            loader = _samplers.sharded(
                session.library, loader, engine.rank, engine.world_size, training=training
            )
        if self.prefix == "predict" and of_kind(session.trainer.callbacks, "BasePredictionWriter"):
            loader = _samplers.recording(loader)
        if isinstance(loader, DataLoader):  # for `seed_everything(workers=True)`
            session.library.fabric("utilities.data._auto_add_worker_init_fn")(loader, engine.rank)
        return loader

    def _count(self, loader: Any) -> Count:
        flag = f"limit_{self.prefix}_batches"
        limit: Count = getattr(self._session.trainer, flag)
        try:
            length: Count = len(loader)
        except (TypeError, NotImplementedError):
            length = math.inf
        if isinstance(limit, int) or limit == 0:
            return min(length, int(limit))
        if limit == 1 or length == 0:
            return length
        if length == math.inf or length * limit < 1:
            found = "has no length" if length == math.inf else f"has only {length} batches"
            raise tb.ConfigurationError(
                f"{flag}={limit} is a fraction, but the loader {found}. Give a number of batches."
            )
        return int(length * limit)

    def _agree(self, counts: list[Count]) -> None:
        ranks = self._session.engine.all_gather(counts)
        self.even = all(other == counts for other in ranks)
        if self.prefix == "train" and not self.even:
            raise tb.ConfigurationError(
                f"The ranks have {[sum(other) for other in ranks]} training batches. Lightning's "
                "callbacks need as many on each: even them out, or set `limit_train_batches`."
            )
        most = [max(column) for column in zip(*ranks, strict=True)]
        if self._loaded_in is not None and list(map(bool, most)) != list(map(bool, self.most)):
            raise unsupported(
                f"A reload of `{self._hook}` that adds, removes or empties a loader",
                "Return as many each time.",
            )
        self.counts, self.most = counts, most


class _Together:
    """A CombinedLoader that gives a batch of each part at once, without its two indices."""

    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (item[0] for item in self._combined)


class Pass:
    """One loader as trainbus sees it. It reads whichever its source holds, so reloads show."""

    def __init__(self, source: Source, index: int = 0, limit: Count = math.inf) -> None:
        self.parts = source.parts  # where trainbus looks for random generators to save
        self._source, self._index, self._limit = source, index, limit

    def _count(self) -> Count:
        return min(self._source.counts[self._index], self._limit)

    def __len__(self) -> int:
        if (count := self._count()) == math.inf:
            raise TypeError("The loader has no length.")
        return int(count)


class EvaluationPass(Pass):
    def __init__(self, session: "Session", source: Source, index: int, limit: Count) -> None:
        super().__init__(source, index, limit)
        self._session = session

    def __iter__(self) -> Iterator[Any]:
        self._session.loader_idx = self._index
        return self._source.batches(self._index, self._count())


class TrainingPass(Pass):
    """Leaves out what a resumed epoch has done, and can end an epoch early."""

    def __init__(self, session: "Session") -> None:
        super().__init__(session.sources["train"])
        self._session = session

    def __len__(self) -> int:
        return max(0, super().__len__() - self._session.counters.first_batch_idx)

    def __iter__(self) -> Iterator[Any]:
        session, count = self._session, self._count()
        done = session.counters.first_batch_idx
        skip = 0 if session.loaders_restored else done
        batches = self._source.batches(0, count - done + skip)
        collections.deque(itertools.islice(batches, skip), maxlen=0)
        session.epoch_length, session.loaders_restored = count, False
        if session.abandoned:  # before it began. The loop takes no epoch without a batch.
            yield None
            return
        for batch in self._looking_ahead(batches, done) if count == math.inf else batches:
            yield batch
            if session.abandoned:
                return

    def _looking_ahead(self, batches: Iterator[Any], done: int) -> Iterator[Any]:
        """Find the end of unsized data before its last batch runs."""
        ahead = list(itertools.islice(batches, 1))
        while ahead:
            batch, ahead, done = ahead[0], list(itertools.islice(batches, 1)), done + 1
            if not ahead:
                self._session.epoch_length = done
            yield batch
