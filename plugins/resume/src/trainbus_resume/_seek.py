"""Finding a saved place in the training data again, and checking that the data is the same.

Whatever the loader drew before that place, it draws again from the same random states. That gives
it the same order and the same worker seeds, without running the model. Batches are passed over by
their indices where loading them would leave nothing behind.
"""

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

import trainbus as tb
from trainbus.engine import RandomStreams, length
from trainbus.loaders import digest, excerpt
from trainbus_resume import hookspecs
from trainbus_resume._live import calls_of, is_declared, keeper_of_state
from trainbus_resume._loaders import has_shuffle_buffer, loads_in_process, ordered_in_advance
from trainbus_resume._place import lap_from, next_batch
from trainbus_resume._sample_offset import leave_out
from trainbus_resume._saved import Saved
from trainbus_resume._search import UNREADABLE, small_values
from trainbus_resume._skipping import Skipping, can_skip, workers_keep_nothing
from trainbus_resume._streams import same_state
from trainbus_resume._trail import Lap

_GLOBAL_STREAMS = ("python", "numpy", "torch")
_ENOUGH_TO_COMPARE = 5


class _StoppedError(Exception):
    """The fit was interrupted on its way to the place."""


class Seek:
    """One search for a place. `start_epoch` emits `epoch_start` for what it sets up."""

    def __init__(
        self,
        trainer: tb.Trainer,
        cursor: Any,
        place: Mapping[str, Any],
        start_epoch: Callable[[Lap], None],
    ) -> None:
        self._trainer, self._state = trainer, trainer.run_state
        self._cursor, self._place, self._start_epoch = cursor, place, start_epoch
        self._loader: Any = self._cursor.loader
        self._comparable = True  # It is false if the batches are known to have changed.
        self._workers_started = self._may_stop = False
        self._replay_workers = True
        self._lost: list[str] = []  # The saved loader had these values, and this one lacks them.
        self._if_next_differs: tuple[str, ...] = ()  # It is a finding, and the advice for it.

    def run(
        self, random: Mapping[str, Any], *, replay_workers: bool = True, may_stop: bool = False
    ) -> bool:
        """Bring the cursor to the place, and leave the random streams in the states `random`.

        With `may_stop`, an interruption ends a replay, and the result is False.
        """
        cursor, place, progress = self._cursor, self._place, self._state.progress
        self._replay_workers, self._may_stop, done = replay_workers, may_stop, progress.batch_idx
        self._streams().restore(random)
        self._now = {**random, **self._streams().capture()}
        cursor.current = lap_from(place)
        cursor.previous = place["previous"] and lap_from(place["previous"])
        cursor.epoch_lengths, cursor.first_origin = list(place["laps"]), place["first_origin"]
        cursor.evidence.calls_model |= place["made"]
        cursor.set_attributes(place["attributes"])
        try:
            with self._leaving_no_trace():
                if place["live"] or is_declared(cursor.source):
                    self._go_on_live()
                else:
                    self._go_back()
            cursor.used = True
        except BaseException as error:
            cursor.release()
            progress.batch_idx = done
            # The signal that interrupts a replay may also have ended the loader's workers.
            if not (may_stop and self._state.interrupted and isinstance(error, Exception)):
                raise
            return False
        finally:
            cursor.set_attributes(place["attributes"])
            self._streams().restore(self._now)
        checks = self._if_next_differs and self._comparable and place["next"] is not None
        found = next_batch(self._state, cursor, self._streams(), place) if checks else None
        if found not in (None, place["next"]):
            _warn_not_exact(*self._if_next_differs)
        return True

    def _leaving_no_trace(self) -> contextlib.AbstractContextManager[object]:
        if self._place["live"] or not self._place["made"]:
            return contextlib.nullcontext()
        saved = (p for p in self._trainer.plugins.values() if isinstance(p, Saved))
        return self._trainer.remember(*saved)

    def _go_on_live(self) -> None:
        """Live data keeps its own place, so it is only opened."""
        cursor, place, done = self._cursor, self._place, self._state.progress.batch_idx
        cursor.evidence.changes_model |= place["live"]
        if place["loader"] is not None and (keeper := keeper_of_state(self._loader)) is not None:
            keeper.load_state_dict(place["loader"])
        if not (done or place["pending"]):
            cursor.current = Lap(groups=cursor.current.groups)
            return
        cursor.pending, cursor.exhausted = list(place["pending"]), place["exhausted"]
        cursor.iterator = iter(()) if cursor.exhausted else iter(self._loader)
        size = length(self._loader)
        if size is not None and place["loader"] is None and not place["attributes"]:
            cursor.iterator = itertools.islice(cursor.iterator, max(0, size - done))

    def _go_back(self) -> None:
        cursor, place, progress = self._cursor, self._place, self._state.progress
        self._lost = self._forgotten()
        self._follow_changed_batches()
        own_state = place["loader"] if self._can_load() else None
        begun = bool(progress.batch_idx or cursor.current.offset)
        no_next = place["next"] in (None, digest(excerpt([])))
        unchecked = begun and no_next and loads_in_process(self._loader)
        if own_state is not None and unchecked and self._forgets(own_state):
            own_state = None  # With no next batch to compare, only a replay can tell.
        # Persistent workers carry their random states into the next epoch, so they are replayed.
        persistent = own_state is None and getattr(self._loader, "persistent_workers", False)
        exhausted = place["exhausted"] and not (persistent and self._replay_workers)
        if own_state is None and (place["laps"] or (begun and not exhausted)):
            _check_fresh(self._loader)
        if own_state is None:
            self._replay_spanned_epochs()
        if begun:
            self._enter(cursor.current, progress.epoch)
        elif self._may_remember(own_state):
            self._replay_previous_epoch()
        if own_state is None:
            self._start_persistent_workers(progress.epoch + exhausted)
        else:
            self._made_generators(self._now)
            self._loader.load_state_dict(own_state)
            self._if_next_differs = _INCOMPLETE_STATE
        if begun and not exhausted:
            self._reopen(replay=own_state is None)
        elif own_state is not None and isinstance(self._loader, DataLoader):
            iter(self._loader)  # It applies a state on its next pass, and that pass is over.
        if begun and exhausted:
            cursor.iterator, cursor.exhausted = iter(()), True
        if not begun:
            cursor.current = Lap(groups=cursor.current.groups)

    def _streams(self) -> RandomStreams:
        """Search anew each time, since starting an epoch may replace a generator."""
        return self._state.streams()

    def _follow_changed_batches(self) -> None:
        """Convert the place to this run's batches, and say so if they are other ones."""
        place, progress, current = self._place, self._state.progress, self._cursor.current
        old, new = place["batch_size"], getattr(self._loader, "batch_size", None)
        if not (isinstance(old, int) and isinstance(new, int)):
            old = new = 1
        loaded = self._cursor.loaded
        # A further fit that begins with an epoch has nothing to carry on, whatever its loader is.
        carries_on = loaded is None or loaded["random"] is not None or progress.batch_idx
        if (old, place["ranks"]) != (new, self._state.world_size):
            old, new = old * place["ranks"], new * self._state.world_size
            if old != new and carries_on:
                _warn(f"the batch size changed from {old} to {new}", "The new one is used.")
            seen = progress.batch_idx * old + current.offset
            progress.batch_idx, current.offset = divmod(seen, new)
            self._comparable = False
        elif place["length"] != (batches := length(self._loader)):
            cause = f"the loader's length changed from {place['length']} to {batches}"
            if carries_on:
                _warn(cause, f"The new loader is used, from its batch {progress.batch_idx}.")
            self._comparable = False
        if not self._comparable:
            current.excerpts, self._cursor.previous = {}, None

    def _can_load(self) -> bool:
        """Return whether to use the loader's own state, which leaves out its workers' streams."""
        workers = getattr(self._loader, "num_workers", 0) > 0
        if not (self._comparable and hasattr(self._loader, "load_state_dict")):
            return False
        if workers:
            return not self._replay_workers
        if self._replay_workers and has_shuffle_buffer(self._loader):
            return False
        return not _would_fast_forward(self._place["loader"], self._loader)

    def _replay_spanned_epochs(self) -> None:
        if self._cursor.epoch_lengths:
            self._streams().restore(self._place["first_origin"])
            self._cursor.set_attributes({} if self._place["attributes"] else None)
            total = sum(self._cursor.epoch_lengths)
            for done, _ in enumerate(itertools.islice(self._loader, total), 1):
                self._tell(done, total)

    def _tell(self, done: int, total: int) -> None:
        hookspecs.of(self._trainer).replay_progress(done, total)
        if self._may_stop and self._state.interrupted:
            raise _StoppedError

    def _start_persistent_workers(self, epoch: int) -> None:
        """Only the pass that starts them draws their seed, and that was the first epoch's."""
        if getattr(self._loader, "persistent_workers", False) and epoch > 0:
            if not self._workers_started:
                with self._streams().preserved():
                    iter(self._loader)
            if not self._workers_started and self._place["digests"] is None:
                _warn(_WORKERS, _WORKERS_ADVICE)  # An older state has nothing to compare with.
            self._workers_started = True

    def _enter(self, one: Lap, epoch: int) -> None:
        """Start an epoch again, up to the point where its data was opened."""
        self._streams().restore(one.origin or {})
        self._cursor.set_attributes(one.attributes)
        self._cursor.set_epoch(epoch)
        with calls_of(self._trainer.model) as has_called:
            self._start_epoch(one)
        if has_called() and one is self._cursor.current:  # Other weights have filled the data anew.
            self._cursor.set_attributes(self._place["attributes"])
            self._streams().restore(one.opened or {})
        if not self._comparable and one.opened:
            one.opened = _for_these_ranks(one.opened, self._streams().capture())
            self._streams().restore(one.opened)
            one.origin = {**(one.origin or {}), **_private_copies(one.opened)}
            one.origin |= {name: one.opened[name] for name in _GLOBAL_STREAMS if name in one.opened}
        elif one.opened and self._made_generators(one.opened):
            self._streams().restore(one.opened)
        if one.offset:
            self._cursor.full_length = length(self._loader)
            self._cursor.undo_offset = leave_out(self._loader, one.offset, self._state.rank)
            if self._cursor.undo_offset is None:
                _warn("this loader can skip only whole batches", "A few samples are repeated.")
                one.offset = 0

    def _made_generators(self, saved: Mapping[str, Any]) -> bool:
        """Read a batch if the data lacks a saved generator, which it may make when first read."""
        streams = self._streams()
        missing = saved.keys() - streams.capture().keys()
        lacks = any(name.startswith(("train.", "source.")) for name in missing)
        if not lacks or isinstance(self._loader, Iterator):
            return False
        with streams.preserved():
            next(iter(self._loader), None)
        return True

    def _reopen(self, *, replay: bool) -> None:
        cursor, done = self._cursor, self._state.progress.batch_idx
        if not replay:
            cursor.set_attributes(self._place["attributes"])
            cursor.iterator = iter(self._loader)
            return
        restored = bool(self._place["memory"]) and not self._forgotten()
        cursor.iterator, skipping = self._opened(cursor.current, done)
        found, differing, shared = self._replay(cursor.iterator, cursor.current, done, skipping)
        if found < done and self._comparable:
            _warn(f"the data ended after {found} of the {done} batches done", "The epoch ends.")
        elif self._place["made"]:
            if self._place["carries"]:  # The weights have changed since those batches were made.
                _warn(_CARRIES, "If one feeds the next batch, keep it in an attribute.")
        # Whoever restored the loader's memory may have changed it in mid-epoch, as a curriculum.
        elif differing is not None and not (restored and not self._forgotten()):
            self._warn_of_other_data(f"batch {differing} of this epoch")
        elif shared in _GLOBAL_STREAMS and not ordered_in_advance(self._loader):
            cause = f"the data and the model both draw from the global {shared} random stream"
            advice = "If the data's order depends on those draws, give it a generator of its own."
            if self._place["next"] is None:
                _warn(cause, advice)
            cursor.draws_globally, self._if_next_differs = True, (cause, advice)

    def _opened(self, one: Lap, count: int) -> tuple[Iterator[Any], Skipping | None]:
        """Open the loader, in a way that can leave out some of its first `count` batches."""
        workers, trusted = getattr(self._loader, "num_workers", 0), not self._replay_workers
        known = self._place["digests"] is not None and not self._lost
        if not (can_skip(self._loader) and (known or (workers and trusted))):
            return iter(self._loader), None
        skipping = Skipping(self._loader, count)
        if workers and (trusted or self._workers_keep_nothing(one, count)):
            skipping.wanted = {0, count - 1}
        return skipping.open(), skipping

    def _workers_keep_nothing(self, one: Lap, count: int) -> bool:
        """Find out whether the workers' batches depend on those that they loaded before."""
        loader = self._loader
        if not self._comparable:
            return True  # Their random streams could not be the saved run's in any case.
        checked = {index: parts for index, parts in one.excerpts.items() if index < count}
        # Until each worker has had a few batches, a replay is as quick, and tells more.
        if max(checked, default=0) < 4 * loader.num_workers or not ordered_in_advance(loader):
            return False
        with self._streams().preserved():
            return workers_keep_nothing(loader, checked, draws_seed=not self._workers_started)

    def _replay(
        self,
        batches: Iterator[Any],
        one: Lap,
        count: int,
        skipping: Skipping | None = None,
        *,
        give_up: bool = False,
    ) -> tuple[int, int | None, str | None]:
        """Pass over batches, and return how many there were and the first that has changed.

        The third result names a stream that both the data and the model draw from.
        """
        found, differing, first = 0, [], {}
        for index in range(count):
            if skipping and skipping.wanted is not None and index not in skipping.wanted:
                continue
            if (batch := next(batches, self)) is self:
                break
            found, saved = index + 1, one.excerpts.get(index)
            if saved is not None and digest(saved) != digest(excerpt(batch)):
                differing.append(index)
            if index == 0 and differing and give_up:
                return found, 0, None
            if index == 0:
                first = self._streams().capture()
            if index == 1 and skipping and loads_in_process(self._loader) and self._is_fixed(first):
                skipping.wanted = {max(one.excerpts, default=0), count - 1}
            self._tell(found, count)
        last = self._streams().capture() if found else {}
        drawn = (name for name in last if not same_state(last[name], first.get(name)))
        shared = next((n for n in drawn if not same_state(last[n], self._now.get(n))), None)
        # The model's draws are not replayed, nor is what a hook does to the data's attributes.
        only_first = shared or self._place["attributes"] or not self._replay_workers
        unknown_start = self._place["attributes"] and one.attributes is None
        differing = [at for at in differing if not (unknown_start or (at and only_first))]
        return found, next(iter(differing), None), shared

    def _is_fixed(self, first: Mapping[str, Any]) -> bool:
        """Return whether the order of the rows is the same whether or not they are loaded."""
        now = self._streams().capture()
        drawn = [name for name in now if not same_state(now[name], first.get(name))]
        by_sampler = any("sampler" in name or name.endswith("train.generator") for name in drawn)
        return not drawn or (ordered_in_advance(self._loader) and not by_sampler)

    def _forgotten(self) -> list[str]:
        """Return the values that the saved run's loader had changed, and this one's lacks."""
        memory = self._place["memory"]
        values = small_values(self._cursor.source) if memory else {}
        return [
            path
            for path, value in memory.items()
            if value == UNREADABLE or values.get(path) != value
        ]

    def _may_remember(self, own_state: object) -> bool:
        """Return whether the loader may have carried something over from the last epoch."""
        if not self._cursor.previous or isinstance(self._loader, Iterator):
            return False
        if self._place["made"]:
            return False
        self._cursor.set_epoch(self._state.progress.epoch - 1)
        persistent = getattr(self._loader, "persistent_workers", False)
        return (persistent and self._replay_workers) or self._forgets(own_state)

    def _forgets(self, own_state: object) -> bool:
        """Return whether the loader lacks a saved value that its own state will not bring back."""
        if own_state is not None and not isinstance(self._loader, DataLoader):
            return False
        names = ("dataset", "sampler", "batch_sampler") if own_state is not None else ()
        saving = (n for n in names if hasattr(getattr(self._loader, n), "load_state_dict"))
        covered = tuple(f"loader.{name}." for name in saving)
        return not all(path.startswith(covered) for path in self._forgotten())

    def _replay_previous_epoch(self) -> None:
        """Go through the last epoch again, to find out whether the loader's memory matters.

        The first epoch is replayed whole, which restores that memory. Of a later epoch a few
        batches are enough to compare.
        """
        progress, previous = self._state.progress, self._cursor.previous
        assert previous is not None
        progress.epoch, progress.batch_idx = progress.epoch - 1, previous.batches
        try:
            self._start_persistent_workers(progress.epoch)
            self._enter(previous, progress.epoch)
            whole = progress.epoch == 0
            if whole and not self._lost and can_skip(self._loader) and self._loader.num_workers:
                whole = not self._workers_keep_nothing(previous, previous.batches)
            count = previous.batches if whole else min(previous.batches, _ENOUGH_TO_COMPARE)
            batches = iter(self._loader)
            self._workers_started = True
            _, differing, _ = self._replay(batches, previous, count, give_up=True)
            if (
                whole
                and differing is None
                and previous.batches != self._state.limits.batches("train")
            ):
                next(batches, None)  # A sampler may count a pass when the pass ends.
        finally:
            progress.epoch, progress.batch_idx = progress.epoch + 1, 0
            self._cursor.release()
        if differing is not None:
            self._warn_of_other_data(f"batch {differing} of the last epoch")

    def _warn_of_other_data(self, batch: str) -> None:
        cause = "The data or its order has changed, or depends on a state that is not saved."
        if forgotten := self._lost or self._forgotten():
            cause = f"The likely cause is a state that is not saved, such as `{forgotten[0]}`."
        advice = (
            "Keep such a state in a number or a tensor, or derive it from the epoch in a "
            "`set_epoch` method."
        )
        if getattr(self._loader, "persistent_workers", False):
            cause, advice = f"The likely cause is that {_WORKERS}.", _WORKERS_ADVICE
        _warn_not_exact(f"{batch} is not the one that the saved run had", f"{cause} {advice}")


_INCOMPLETE_STATE = (
    "after loading its own state, the loader gives another batch than the saved run's",
    "That state leaves something out, such as a shuffle buffer. Save it too, or use a plain "
    "DataLoader: a resume replays its epoch, and so fills such a buffer again.",
)
_CARRIES = "the model makes the data in a generator whose variables cannot be saved"
_WORKERS = "the loader's persistent workers keep random states that cannot be saved"
_WORKERS_ADVICE = "If the dataset draws random numbers, set persistent_workers=False."


def _private_copies(states: Mapping[str, Any]) -> dict[str, Any]:
    """Return the copies of the global streams on which data is dealt out to the ranks."""
    names = (f"train.{s}{n}" for s in ("sampler.", "batch_sampler.", "") for n in _GLOBAL_STREAMS)
    return {name: states[name] for name in names if name in states}


def _for_these_ranks(saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """Return states that give the saved order, if only one of the two runs has such copies."""
    states, old, new = dict(saved), _private_copies(saved), _private_copies(live)
    for name in old.keys() - new.keys():
        states[name.rpartition(".")[2]] = states.pop(name)
    for name in new.keys() - old.keys():
        states[name] = saved[name.rpartition(".")[2]]
    return states


def _would_fast_forward(state: Any, loader: Any) -> bool:
    """Return whether torchdata would itself replay a stream or a sampler that has no state.

    It then counts a stream's batches twice, and runs a sampler from the wrong random states.
    """
    if not isinstance(loader, DataLoader):
        return False
    if not isinstance(loader.dataset, IterableDataset):
        keys = ("_sampler_iter_state", "_index_sampler_state")
        return all((state or {}).get(key, True) is None for key in keys)
    fetcher = (state or {}).get("fetcher_state") or {}
    return not (hasattr(loader.dataset, "load_state_dict") or fetcher.get("dataset_iter_state"))


def _check_fresh(loader: object) -> None:
    if inspect.isgenerator(loader) and inspect.getgeneratorstate(loader) != inspect.GEN_CREATED:
        raise tb.ConfigurationError(
            "The run resumes by skipping the batches it has seen, but the training generator has "
            "been started already. Pass a new one."
        )


def _warn(cause: str, advice: str) -> None:
    warnings.warn(
        f"The resumed run may differ from an uninterrupted one: {cause}. {advice}", stacklevel=2
    )


def _warn_not_exact(finding: str, advice: str) -> None:
    warnings.warn(f"The resume is not exact: {finding}. {advice}", stacklevel=2)
