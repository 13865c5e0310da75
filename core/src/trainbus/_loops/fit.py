"""The training loop: the plain loop, with the batches of one update fetched together."""

import contextlib
from time import perf_counter
from typing import Any

from trainbus import options
from trainbus._bus.bus import Bus
from trainbus._loops.validation import Validation
from trainbus._loops.window import train_window
from trainbus._state.loaders import empty
from trainbus._state.run_state import RunState
from trainbus._state.total_steps import check_planned_size
from trainbus._update.updates import Updates


class FitLoop:
    """One fit, from `fit_start` to `fit_end`."""

    def __init__(self, state: RunState, bus: Bus, updates: Updates) -> None:
        self._state, self._bus, self._updates = state, bus, updates
        self._hook, self._active = bus.hook, bus.active
        self._first_epoch = state.progress.epoch
        self._validation = Validation(state, bus)

    def run(self) -> None:
        state, hook = self._state, self._hook
        state.looping = True
        hook.fit_start()
        hook.step_done(epoch_done=False)  # This closes what `fit_start` has logged.
        with contextlib.ExitStack() as stack:
            for context in hook.loop_context():
                stack.enter_context(context)
            self._loop()
        if (self._out_of_epochs() or self._out_of_steps()) and not state.progress.unfinished:
            self._validation.warn_if_unused()
        state.looping = False
        hook.fit_end()

    def _loop(self) -> None:
        state, hook, active = self._state, self._hook, self._active
        stopping = self._between_windows(worked=False)
        while not self._out_of_epochs():
            # A stop that falls on an epoch's last window still lets the epoch end.
            if stopping and not self._epoch_is_over():
                break
            batches = self._fetch_window()
            if state.request:  # A listener of `epoch_start` wants something done first.
                stopping = self._between_windows(worked=False)
                continue
            epoch_done = not batches
            if active.should_run_window:  # Another rank may have batches left.
                epoch_done = not hook.should_run_window(batches)
            if epoch_done:
                self._end_epoch(stopping)
            elif stopping:
                break  # The loader is longer than its `len`.
            else:
                self._run_window(batches)
            del batches  # They must be freed before the next ones are fetched.
            if active.step_done:
                hook.step_done(epoch_done)
            stopping = self._between_windows(worked=True, epoch_done=epoch_done)

    def _fetch_window(self) -> list[Any]:
        state, hook, size = self._state, self._hook, 1
        cursor, progress = state.training.cursor, state.progress
        if cursor.iterator is None:
            cursor.open(progress, hook.epoch_start)
            if state.request:
                return []
        done, limit = progress.batch_idx, state.limits.batches("train")
        if self._active.window_size:
            size = hook.window_size(progress.epoch)
            if type(size) is not int or size < 1:
                options.count(least=1).check(size, "window_size")
            check_planned_size(state, size)
        began = perf_counter()
        batches = cursor.fetch(size if limit is None else max(0, min(size, limit - done)), done)
        # A provider of `window_full` gets one more batch at a time, until it has enough.
        while "window_full" in self._bus.provided and len(batches) == size and done + size != limit:
            if hook.window_full(batches):
                break
            size += 1
            batches = cursor.fetch(size, done)
        state.seconds_fetching += perf_counter() - began
        return batches

    def _run_window(self, batches: list[Any]) -> None:
        applied = train_window(self._state, self._bus, self._updates, batches)
        if self._active.window_end:
            self._hook.window_end(applied)
        if self._state.training.val_sources:
            self._validation.after_window(applied)
        if self._active.step_end:
            self._hook.step_end(applied)

    def _end_epoch(self, stopping: bool) -> None:
        progress, cursor = self._state.progress, self._state.training.cursor
        if not any(self._hook.rank_group().all_gather(progress.batch_idx)):
            cursor.release()
            raise empty(cursor.loader, f"training data of epoch {progress.epoch}")
        self._validation.at_an_end(epoch_done=True, last=stopping or self._out_of_epochs(ahead=1))
        self._hook.epoch_end()
        self._hook.step_schedulers("epoch", None)
        cursor.end_epoch(progress.batch_idx)
        progress.epoch += 1
        progress.batch_idx = 0

    def _between_windows(self, *, worked: bool, epoch_done: bool = False) -> bool:
        """Be the one point at which a fit is changed, stopped and saved. Return whether to stop.

        `worked` says whether a window or an epoch's end has run since the last time. A request
        returns True if it has done such work itself.
        """
        state, again = self._state, False
        while True:
            while request := state.request:
                state.request, epoch_done = None, False
                worked |= bool(request())
            stopping = self._stop_is_due()
            last = stopping or self._out_of_epochs()
            if not (worked or (again and last)):
                return stopping
            if last:  # The metrics must describe the final weights.
                at_limit = self._out_of_epochs() or self._out_of_steps()  # It ends the epoch too.
                self._validation.at_an_end(epoch_done=at_limit and not epoch_done, last=True)
            if not self._active.save_point:
                return stopping
            self._hook.save_point(epoch_done, last)
            if not state.request and (last or not self._out_of_epochs()):
                return stopping
            worked, again = False, True  # The last save must come after the last change.

    def _epoch_is_over(self) -> bool:
        state = self._state
        over = state.training.cursor.at_end(state.progress.batch_idx, state.limits.batches("train"))
        return all(self._hook.rank_group().all_gather(over))

    def _stop_is_due(self) -> bool:
        requested = self._state.stop_requested
        if self._active.should_stop:
            requested = self._hook.should_stop(requested)
        return bool(requested) or self._out_of_steps()

    def _out_of_steps(self) -> bool:
        limit = self._state.limits.max_steps
        return limit is not None and self._state.progress.step >= limit

    def _out_of_epochs(self, ahead: int = 0) -> bool:
        limits = self._state.limits
        limit = self._first_epoch + 1 if limits.fast_dev_run else limits.max_epochs
        return limit is not None and self._state.progress.epoch + ahead >= limit
