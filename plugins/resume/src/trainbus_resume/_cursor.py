"""Opening the training data: at an epoch's start, or at the place where a run left off."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

import trainbus as tb
from trainbus import nested
from trainbus.engine import Cursor
from trainbus_resume import _holders, _live, _optimizer_state, _rows, _saved, _snapshot
from trainbus_resume._attributes import Attributes, Saved
from trainbus_resume._place import lap_from, place_of
from trainbus_resume._rescue import Rescue, tell_of_failure
from trainbus_resume._seek import Seek
from trainbus_resume._trail import Lap, Trail

_MOST_BYTES = 2**24  # A larger attribute of the data is taken for a cache.


class ResumingCursor(Trail):
    """A cursor that can go to a saved place."""

    def __init__(self, trainer: tb.Trainer, baseline: _snapshot.Baseline) -> None:
        super().__init__()
        self.trainer: Callable[[], Any] = weakref.ref(trainer)  # The trainer holds the cursor.
        self.rescue: Rescue | None = None
        self.rows: _rows.Summary | None = None
        self.evidence = _live.Evidence()
        self.gave_up = False
        """Whether the search for the loaded place was interrupted."""
        self._baseline, self._attributes = baseline, Attributes(_MOST_BYTES)
        self._has_changed = self._watches = False

    # These methods describe the data.

    def attach(self, source: object, loader: Iterable[Any]) -> None:
        if source is not self.source:
            self._attributes, self._has_changed = Attributes(_MOST_BYTES), False
            self.rows, self.evidence = None, _live.Evidence()
            if self.loaded is not None and self.loaded["random"] is None:
                # The fit that was resumed is over, and the next one has data of its own.
                self.current, self.loaded = lap_from(self.loaded["data"]), None
            self.current.attributes = None
        super().attach(source, loader)

    def begin(self) -> None:
        """Note how the data is as a fit begins. Only a run that is saved needs its rows."""
        trainer, self.gave_up = self.trainer(), False
        self._attributes.begin(_holders.of_data(trainer, self.source))
        if self.rows is None and trainer.listeners("save_point"):
            self.rows = self._summary()
        if self.loaded is not None and self.loaded["random"] is not None:
            place, _ = self.checked(self.loaded["data"], new_data=self.new_data)
            self.loaded = {**self.loaded, "data": place}

    def checked(self, place: Mapping[str, Any], *, new_data: bool) -> tuple[Mapping[str, Any], str]:
        """Refuse a place in other data. With `new_data`, return it for this data, and the news."""
        trainer = self.trainer()
        if trainer.stage is None or trainer.run_state.looping:
            return place, ""  # The next fit brings the data, or this one has brought it.
        if self.rows is None:
            self.rows = self._summary()
        found = trainer.all_gather(_rows.difference(place["rows"], self.rows))
        if not (difference := next(filter(None, found), None)):
            return place, ""
        if not new_data:
            raise tb.ConfigurationError(
                f"The training data is not the saved run's: {difference}. If the script splits it "
                "at random, set a seed first. For another fold or dataset, use another folder. To "
                "train on with this data, pass `new_data=True`."
            )
        trainer.notify(f"The run goes on with other data: {difference}.")
        forgotten = ("loader", "next", "previous", "attributes", "first_attributes", "first_origin")
        empty: dict[str, Any] = {"digests": {}, "memory": {}, "laps": [], "pending": []}
        now = {"rows": self.rows, "length": self.length(), "exhausted": False, "offset": 0}
        return {**place, **dict.fromkeys(forgotten), **empty, **now}, "the data is other data"

    def _summary(self) -> _rows.Summary:
        # What an environment has filled a dataset with differs from start to start.
        made = _live.uses_saved_object(self.trainer(), self.source)
        return {} if made else _rows.summary(self.source)

    def changed_attributes(self) -> Saved:
        changed = self._attributes.take(_holders.of_data(self.trainer(), self.source))
        self._has_changed = bool(changed)
        return changed

    def unchanged_rows(self) -> _rows.Summary:
        return _rows.without(self.rows or {}, self._attributes.changed_names())

    def note_changes(self) -> None:
        self._attributes.note_changes(_holders.of_data(self.trainer(), self.source))

    def set_attributes(self, saved: Saved | None) -> None:
        trainer = self.trainer()
        if saved is not None:
            self._attributes.apply(_holders.of_data(trainer, self.source), saved, trainer.device)

    def is_live(self) -> bool:
        return self.evidence.is_live(self.trainer(), self.source, has_changed=self._has_changed)

    def is_made(self) -> bool:
        """Return whether each batch depends on the model or a saved object as it is then."""
        by_model = self.evidence.calls_model and self.evidence.always
        return by_model or _live.uses_saved_object(self.trainer(), self.source)

    # These methods find the place.

    def go_to_loaded_place(self, *, may_stop: bool = False) -> None:
        """Bring the data and the random streams to a state that was loaded, if there is one."""
        if self.loaded is not None:
            random = self.loaded["random"] or self.trainer().run_state.streams().capture()
            seek = Seek(self.trainer(), self, self.loaded["data"], self._start_again)
            there = seek.run(random, replay_workers=self.replay_workers, may_stop=may_stop)
            self.loaded, self.gave_up = None if there else self.loaded, not there

    def has_an_epoch_to_end(self) -> bool:
        """Return whether the loaded state is from between the data's end and the epoch's."""
        loaded = self.loaded
        return bool(loaded and loaded["random"] is not None and loaded["data"]["exhausted"])

    def stay(self) -> None:
        """Leave things as the saved fit did, since this one has nothing to do."""
        if self.loaded is not None and self.loaded["random"] is not None:
            self.trainer().run_state.streams().restore(self.loaded["random"])
            self.set_attributes(self.loaded["data"]["attributes"])
            self.loaded = {**self.loaded, "random": None}

    def at_end(self, done: int, limit: int | None) -> bool:
        return not self.gave_up and super().at_end(done, limit)

    def end_epoch(self, done: int) -> None:
        self.evidence.ends |= self.exhausted
        super().end_epoch(done)

    def open(self, progress: Any, epoch_start: Callable[[], object]) -> None:
        trainer = self.trainer()
        run = trainer.run_state
        if self.loaded is not None:
            self.go_to_loaded_place()
        elif progress.batch_idx or self.current.offset:
            place, streams = place_of(trainer, self), run.streams()
            if not place["live"]:
                trainer.notify(
                    f"Carrying on in mid-epoch: the data's first {progress.batch_idx} batches "
                    "count as done, and are skipped."
                )
            # What `epoch_start` did in this process still stands.
            seek = Seek(trainer, self, place, lambda _: streams.restore(place["opened"]))
            seek.run(streams.capture())
        if self.iterator is not None:
            return
        # An epoch may be a single step, so the slow search is made ever less often.
        self._watches = not self.used or progress.epoch & (progress.epoch - 1) == 0
        streams = run.streams(deeply=self._watches)
        again = progress.unfinished == "epoch_start"
        groups = self.current.groups if again else [len(o.param_groups) for o in run.optimizers]
        self.current = Lap(streams.capture(), groups=groups)
        if self._watches or self._has_changed or self.rescue is not None:
            self.current.attributes = self.changed_attributes()
        self.set_epoch(progress.epoch)
        if again:
            self._start_again(self.current)
            progress.unfinished = None
        else:
            epoch_start()
        if run.request:
            # The data stays closed, so that the state after a rewind is one that can be resumed.
            streams.restore(self.current.origin or {})
            progress.unfinished = "epoch_start"
            return
        self.current.opened = streams.capture()
        try:
            with self._watching(opening=True):
                self.iterator, self.used = iter(self.loader), True
        except Exception as error:
            if self.rescue is None:
                tell_of_failure(trainer, error)
            if self.rescue is None or not self.rescue.loader_failed(self, error):
                raise
            self.open(progress, epoch_start)

    def fetch(self, size: int, done: int) -> list[Any]:
        if self.rescue is not None:
            return self.rescue.fetch(self, size, done)
        try:
            if self.ahead is None and self.next_excerpt >= done + size:
                return Cursor.fetch(self, size, done)  # Most windows have nothing to note.
            return self.fetch_and_note(size, done)
        except Exception as error:
            tell_of_failure(self.trainer(), error)
            raise

    def fetch_and_note(self, size: int, done: int) -> list[Any]:
        pending = self.pending
        try:
            if self.next_excerpt >= done + size or len(pending) >= size or self.exhausted:
                return Trail.fetch(self, size, done)
            with self._watching(opening=False):
                return Trail.fetch(self, size, done)
        except BaseException:
            self.give_back(pending)
            raise

    def give_back(self, pending: list[Any]) -> None:
        """Close the data, so that the batches which were not trained on are fetched again."""
        if not isinstance(self.loader, Iterator):
            self.release()
        if pending and self.is_live():  # These batches cannot be fetched again.
            self.pending = pending

    def _watching(self, *, opening: bool) -> contextlib.AbstractContextManager[None]:
        if not self._watches or _live.is_declared(self.source):
            return contextlib.nullcontext()
        return self.evidence.watching(self.trainer(), self.source, opening=opening)

    def _start_again(self, lap: Lap) -> None:
        """Emit `epoch_start` for what it sets up, and undo what it counts a second time."""
        trainer = self.trainer()
        kept = _snapshot.gather(trainer, self._baseline)
        for key, value in kept["model"].items():
            if isinstance(value, Tensor):
                kept["model"][key] = value.to("cpu", copy=True)
        for name, plugin in trainer.plugins.items():
            if isinstance(plugin, _saved.Saved):  # The listeners may fill its objects in place.
                kept["plugins"][name] = nested.copied(kept["plugins"][name])
        kept["schedulers"] = copy.deepcopy(kept["schedulers"])  # They hold the live lists.
        # A listener may add a parameter group, and torch refuses to take a parameter twice.
        entries = zip(trainer.optimizers, lap.groups, kept["optimizers"], strict=False)
        for optimizer, count, entry in entries:
            if "param_groups" in entry["state"]:
                _optimizer_state.keep_groups(optimizer, count)
        request = trainer.run_state.request
        kept["setup"] = self._baseline.setup
        trainer.hook.epoch_start()
        self._baseline.setup = kept["setup"]  # A listener may have replaced the optimizers again.
        trainer.run_state.request = request  # A rewind that it asks for has been made already.
        _snapshot.apply(trainer, self._baseline, kept, takes_shards=True)
