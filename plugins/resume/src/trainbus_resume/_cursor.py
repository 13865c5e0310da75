"""Opening the training data: at an epoch's start, or at the place where a run left off."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

import trainbus as tb
from trainbus.engine import Cursor
from trainbus_resume import _optimizer_state, _snapshot
from trainbus_resume._place import place_of
from trainbus_resume._rescue import Rescue
from trainbus_resume._seek import Seek
from trainbus_resume._trail import Lap, Trail


class ResumingCursor(Trail):
    """A cursor that can go to a saved place."""

    def __init__(self, trainer: tb.Trainer, baseline: _snapshot.Baseline) -> None:
        super().__init__()
        self.trainer: Callable[[], Any] = weakref.ref(trainer)  # The trainer holds the cursor.
        self.rescue: Rescue | None = None
        self._baseline = baseline

    def go_to_loaded_place(self) -> None:
        """Bring the data and the random streams to a state that was loaded, if there is one."""
        if self.loaded is not None:
            seek = Seek(self.trainer().run_state, self, self.loaded["data"], self._start_again)
            seek.run(self.loaded["random"], replay_workers=self.replay_workers)
            self.loaded = None

    def open(self, progress: Any, epoch_start: Callable[[], object]) -> None:
        trainer = self.trainer()
        run = trainer.run_state
        if self.loaded is not None:
            self.go_to_loaded_place()
        elif progress.batch_idx or self.current.offset:
            trainer.notify(
                f"Carrying on in mid-epoch: the data's first {progress.batch_idx} batches count as "
                "done, and are skipped."
            )
            # What `epoch_start` did in this process still stands.
            place, streams = place_of(run, self), run.streams()
            Seek(run, self, place, lambda _: streams.restore(place["opened"])).run(
                streams.capture()
            )
        if self.iterator is not None:
            return
        # An epoch may be a single step, so the slow search is made ever less often.
        streams = run.streams(deeply=not self.used or progress.epoch & (progress.epoch - 1) == 0)
        again = progress.unfinished == "epoch_start"
        groups = self.current.groups if again else [len(o.param_groups) for o in run.optimizers]
        self.current = Lap(streams.capture(), groups=groups)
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
            self.iterator, self.used = iter(self.loader), True
        except Exception as error:
            if self.rescue is None or not self.rescue.loader_failed(self, error):
                raise
            self.open(progress, epoch_start)

    def fetch(self, size: int, done: int) -> list[Any]:
        if self.rescue is not None:
            return self.rescue.fetch(self, size, done)
        if self.ahead is None and self.next_excerpt >= done + size:
            return Cursor.fetch(self, size, done)  # Most windows have nothing to note.
        return Trail.fetch(self, size, done)

    def _start_again(self, lap: Lap) -> None:
        """Emit `epoch_start` for what it sets up, and undo what it counts a second time."""
        trainer = self.trainer()
        kept = _snapshot.gather(trainer, self._baseline)
        for key, value in kept["model"].items():
            if isinstance(value, Tensor):
                kept["model"][key] = value.to("cpu", copy=True)
        kept["schedulers"] = copy.deepcopy(kept["schedulers"])  # They hold the live lists.
        # A listener may add a parameter group, and torch refuses to take a parameter twice.
        entries = zip(trainer.optimizers, lap.groups, kept["optimizers"], strict=False)
        for optimizer, count, entry in entries:
            if "param_groups" in entry["state"]:
                _optimizer_state.keep_groups(optimizer, count)
        request = trainer.run_state.request
        trainer.hook.epoch_start()
        trainer.run_state.request = request  # A rewind that it asks for has been made already.
        _snapshot.apply(trainer, kept)
