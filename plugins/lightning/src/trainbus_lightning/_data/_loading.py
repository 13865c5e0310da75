"""Getting a stage's loaders from the user's code, and presenting them to trainbus's loop."""

import collections
import datetime
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
from torch.utils.data import DataLoader

from trainbus_lightning._bridge import _profiling
from trainbus_lightning._data import _samplers
from trainbus_lightning._data._source import Count, Source
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._flags._callbacks import of_kind
from trainbus_lightning._library import is_a
from trainbus_lightning._session import Session


def load(session: Session, source: Source) -> bool:
    """Ask for the loaders, unless those at hand are still good. Return whether it asked."""
    epoch, every = (session.counters.epoch, session.trainer.reload_dataloaders_every_n_epochs)
    loaded_in = source.loaded_in_epoch
    if loaded_in is not None and not (every and epoch - loaded_in >= every):
        return False
    combined = _combined(session, source)
    combined.flattened = source.parts = [_prepared(session, source, p) for p in combined.flattened]
    source.combined, source.collection = combined, combined.iterables
    source.close()
    counts = [_count(session, f"limit_{source.prefix}_batches", part) for part in source.parts]
    mode = combined._mode  # noqa: SLF001 (it has no public name)
    if mode == "sequential" and source.prefix == "train":
        raise unsupported('Training on CombinedLoader(mode="sequential")', "Use another mode.")
    if mode == "sequential" or (counts and source.collection is source.parts[0]):
        source.loaders = source.parts
    else:
        combined.limits = counts
        source.loaders = [_CombinedBatches(combined)]
        counts = [(min if mode == "min_size" else max)(counts, default=0)]
    _set_counts(source, counts, session.engine.all_gather(counts))
    source.loaded_in_epoch = epoch
    return True


def load_training(session: Session, *, reopen: bool = False) -> None:
    """Load the training data, and work out from its length when to validate."""
    trainer, source = session.trainer, session.sources["train"]
    if not (trainer.limit_train_batches and load(session, source)):
        return
    count, interval = source.counts[0], trainer.val_check_interval
    source.total = count
    if isinstance(interval, datetime.timedelta):
        trainer.val_check_batch = None
    elif isinstance(interval, int):
        if interval > count and trainer.check_val_every_n_epoch and trainer.enable_validation:
            raise refusal(
                f"val_check_interval={interval}, but an epoch has {count} batches. Lower it, "
                "or count across epochs with check_val_every_n_epoch=None."
            )
        trainer.val_check_batch = interval
    elif count == math.inf and interval != 1:
        raise refusal(
            f"val_check_interval={interval} is a fraction, but the training data has no "
            "length. Give a number of batches."
        )
    else:
        trainer.val_check_batch = max(1, count if interval == 1 else int(count * interval))
    # Lightning begins a pass here, and so draws a seed, even if the epoch begins another.
    source.open(session.counters.epoch)
    if reopen:
        source.close()


def load_as_in(session: Session, source: Source, epoch: int) -> None:
    """On a resume, get the loaders that the saved run got in `epoch`, unless new ones are due."""
    counters, every = session.counters, session.trainer.reload_dataloaders_every_n_epochs
    now, training = counters.epoch, source.prefix == "train"
    # A resumed epoch is started again, and so loads its own training data again.
    if epoch == source.loaded_in_epoch or now - epoch >= every or (training and epoch == now):
        return
    source.expire()
    counters.epoch = epoch
    if training:
        load_training(session, reopen=True)
    else:
        load(session, source)
    counters.epoch = now


def _combined(session: Session, source: Source) -> Any:
    if not source.defined:
        raise refusal(
            f"There is no {source.prefix} data. Pass a loader or a data module, or define "
            f"`{source.hook}` on {type(source.owner).__name__}."
        )
    data = source.request(session.calls)
    if is_a(data, "CombinedLoader"):
        return data
    mode = "max_size_cycle" if source.prefix == "train" else "sequential"
    return session.library.get("utilities.combined_loader.CombinedLoader")(data, mode)


def _prepared(session: Session, source: Source, loader: Any) -> Any:
    engine, prefix = session.engine, source.prefix
    iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if isinstance(loader, str) or not iterable:
        raise refusal(
            f"The {prefix} data holds {loader!r:.80}, which is no iterable of batches. "
            f"Give a DataLoader, or a list or dict of them, from `{source.hook}` or directly."
        )
    overfits = bool(session.trainer.overfit_batches) and session.state.fn in (None, "fit")
    if (
        overfits
        and prefix in ("train", "val")
        and (ordered := _samplers.in_order(loader)) is not loader
    ):
        loader = ordered
        warnings.warn(
            f"`overfit_batches` needs the same batches in each epoch, so the {prefix} loader reads "
            "its samples in order, and its own sampler is not used.",
            stacklevel=2,
        )
    if engine.world_size > 1 and session.settings.use_distributed_sampler:
        training = prefix == "train"
        loader = _samplers.sharded(
            session.library, loader, engine, training=training, shuffles=training and not overfits
        )
    if prefix == "predict" and of_kind(session.trainer.callbacks, "BasePredictionWriter"):
        loader = _samplers.recording(loader)
    if isinstance(loader, DataLoader):  # `seed_everything(workers=True)` depends on this.
        session.library.fabric("utilities.data._auto_add_worker_init_fn")(loader, engine.rank)
    return loader


def _count(session: Session, flag: str, loader: Any) -> Count:
    limit: Count = getattr(session.trainer, flag)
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
        raise refusal(
            f"{flag}={limit} is a fraction, but the loader {found}. Give a number of batches."
        )
    return int(length * limit)


def _set_counts(source: Source, counts: list[Count], ranks: list[list[Count]]) -> None:
    source.same_on_all_ranks = all(other == counts for other in ranks)
    if source.prefix == "train" and not source.same_on_all_ranks:
        raise refusal(
            f"The ranks have {[sum(other) for other in ranks]} training batches. Lightning's "
            "callbacks need as many on each: even them out, or set `limit_train_batches`."
        )
    most = [max(column) for column in zip(*ranks, strict=True)]
    reloaded = source.loaded_in_epoch is not None
    if reloaded and list(map(bool, most)) != list(map(bool, source.max_counts)):
        raise unsupported(
            f"A reload of `{source.hook}` that adds, removes or empties a loader",
            "Return as many each time.",
        )
    source.counts, source.max_counts = counts, most


@attrs.define(eq=False)
class _CombinedBatches:
    """Iterates a CombinedLoader, and drops the two indices that it gives with each batch."""

    _combined: Any

    def __iter__(self) -> Iterator[Any]:
        return (item[0] for item in self._combined)


class LoaderView:
    """trainbus's loop gets this for a loader. It reads through the source, so reloads show."""

    def __init__(
        self, session: Session, source: Source, index: int = 0, limit: Count = math.inf
    ) -> None:
        self.parts = source.parts  # trainbus looks here for random generators to save.
        self._session, self._source, self._index, self._limit = session, source, index, limit

    def _count(self) -> Count:
        return min(self._source.counts[self._index], self._limit)

    def __len__(self) -> int:
        if (count := self._count()) == math.inf:
            raise TypeError("The loader has no length.")
        return int(count)

    def __iter__(self) -> Iterator[Any]:
        self._session.run.loader_idx = self._index
        return self._batches(self._count())

    def _batches(self, count: Count, draws: Sequence[Any] = ()) -> Iterator[Any]:
        session, source = self._session, self._source
        batches = source.batches(session.counters.epoch, self._index, count, draws)
        if _profiling.is_on(session.trainer):
            return _profiling.timed_batches(session.trainer, source.prefix, batches)
        return batches


class TrainingView(LoaderView):
    """Leaves out the batches that a resumed epoch has done, and can end an epoch early."""

    def __len__(self) -> int:
        return max(0, super().__len__() - self._session.counters.first_batch_idx)

    def __iter__(self) -> Iterator[Any]:
        session, count = self._session, self._count()
        done = session.counters.first_batch_idx
        skip = 0 if session.run.loaders_restored else done
        draws, session.run.draws = session.run.draws if skip else [], []
        batches = self._batches(count - done + skip, draws)
        collections.deque(itertools.islice(batches, skip), maxlen=0)
        if draws:
            self._source.streams().restore(draws[-1])
        session.run.epoch_length, session.run.loaders_restored = count, False
        if session.run.epoch_aborted:  # The loop refuses an epoch without a batch, so it gets None.
            yield None
            return
        for batch in self._looking_ahead(batches, done) if count == math.inf else batches:
            yield batch
            if session.run.epoch_aborted:
                return

    def _looking_ahead(self, batches: Iterator[Any], done: int) -> Iterator[Any]:
        """Find the end of unsized data before its last batch runs."""
        ahead = list(itertools.islice(batches, 1))
        while ahead:
            batch, ahead, done = ahead[0], list(itertools.islice(batches, 1)), done + 1
            if not ahead:
                self._session.run.epoch_length = done
            yield batch
