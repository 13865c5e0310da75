"""The training loop.

It is the plain loop, with the batches of one update fetched together as a window::

    until a limit is reached or a stop is asked for:
        fetch a window, or end the epoch if no batch is left
        for each batch: move it to the device, and emit `train_batch`
        validate if that is due, and offer to save
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainbus import options
from trainbus._bus.bus import Bus
from trainbus._bus.suggestions import warn_if_ignored
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._loops.idle_windows import IdleWindows
from trainbus._loops.open_epoch import open_epoch
from trainbus._loops.passes import Passes
from trainbus._loops.rescue import Rescue
from trainbus._loops.validation import Validation
from trainbus._state.loaders import empty
from trainbus._state.run_state import RunState
from trainbus._state.total_steps import check_planned_size
from trainbus._state.transfer import move
from trainbus._state.window import Window
from trainbus._update.updates import Updates


class FitLoop:
    """One fit, from `fit_start` to `fit_end`."""

    def __init__(self, state: RunState, bus: Bus, updates: Updates) -> None:
        self._state, self._bus, self._updates = state, bus, updates
        self._hook, self._active = bus.hook, bus.active
        self._first_epoch = state.progress.epoch
        self._idle = IdleWindows(state)
        self._rescue = Rescue(state, bus)
        self._validation = Validation(state, bus, self._rescue)
        self._passes = Passes(state, bus, updates)

    def run(self) -> None:
        state, hook = self._state, self._hook
        state.looping = True
        hook.fit_start()
        hook.idle_hooks()  # The answer is only a hint, and the loop has no use for it.
        hook.step_done(epoch_done=False)  # This closes what `fit_start` has logged.
        self._go_back()
        with self._rescue.standing_by():
            self._loop()
        self._idle.warn_if_nothing_was_applied()
        if (self._out_of_epochs() or self._out_of_steps()) and not state.progress.unfinished:
            self._validation.warn_if_unused()
        state.looping = False
        hook.fit_end()

    def _loop(self) -> None:
        state, active = self._state, self._active
        fetch = self._fetch_window
        if self._rescue.wanted:
            fetch = functools.partial(self._rescue.fetch, self._fetch_window)
        if state.progress.unfinished not in (None, "epoch_start"):
            self._finish_cut_step()
        stopping = self._stop_is_due()
        finished = self._out_of_epochs()
        while not finished:
            # A stop that falls on an epoch's last window still lets the epoch end.
            if stopping and not self._epoch_is_over():
                break
            batches = fetch()
            if state.going_back and self._go_back():  # `epoch_start` has asked for it.
                continue
            wanted = active.should_run_window(batches) if active.should_run_window else batches
            epoch_done = not wanted
            if epoch_done:
                self._end_epoch()
            elif stopping:
                break  # The loader is longer than its `len`.
            else:
                self._run_window(batches)
            del batches, wanted  # They must be freed before the next ones are fetched.
            if active.step_done:
                active.step_done(epoch_done)
            if state.going_back and self._go_back():
                epoch_done = False
            stopping = self._stop_is_due()
            finished = self._out_of_epochs()
            if not epoch_done and (finished or (stopping and self._out_of_steps())):
                self._validation.at_epoch_end()  # The metrics must describe the final weights.
            if active.save_point:
                finished = self._offer_to_save(epoch_done, stopping)
            while state.going_back and self._go_back():
                stopping, finished = self._stop_is_due(), self._out_of_epochs()
                if stopping or finished:  # The last save must come after the last rewind.
                    finished = self._offer_to_save(False, stopping)

    def _finish_cut_step(self) -> None:
        """Carry on from a validation that was cut short, to the save that would have followed."""
        if self._state.training.cursor.iterator is None:
            open_epoch(self._state, self._bus)  # This also restores the random streams.
        self._validation.run_unfinished()
        self._hook.step_done(epoch_done=False)
        self._go_back()
        stopping = self._stop_is_due()
        if self._out_of_steps() or self._out_of_epochs():
            self._validation.at_epoch_end()
        self._offer_to_save(False, stopping)
        self._go_back()
        self._hook.ranks_barrier()  # A request to stop reaches the other ranks with a message.

    def _fetch_window(self) -> list[Any]:
        state, size = self._state, 1
        if state.training.cursor.iterator is None:
            open_epoch(state, self._bus)
            if state.going_back:
                return []
        cursor, done = state.training.cursor, state.progress.batch_idx
        limit = state.limits.batches("train")
        if self._active.window_size:
            size = self._active.window_size(state.progress.epoch)
            if type(size) is not int or size < 1:
                options.count(least=1).check(size, "window_size")
            check_planned_size(state, size)
        batches = cursor.fetch(size if limit is None else max(0, min(size, limit - done)), done)
        while "window_full" in self._bus.provided and len(batches) == size and done + size != limit:
            if self._hook.window_full(batches):
                break
            size += 1
            batches = cursor.fetch(size, done)
        return batches

    def _run_window(self, batches: list[Any]) -> None:
        state, active = self._state, self._active
        progress, training = state.progress, state.training
        step, first, count = progress.step, progress.batch_idx, len(batches)
        batches_before = progress.batches.completed
        window = state.window = Window(batches, first, 0, range(first, first + count))
        progress.validated = False
        finished = False
        try:
            if not batches:
                self._hook.train_empty_window()
            elif "cut_window" in self._bus.provided or "retry_window" in self._bus.provided:
                self._run_in_passes(window, step)
            else:
                for position in range(count):
                    self._start_batch(window, position)
                    self._end_batch(window, step, self._train(window))
            finished = True
        finally:
            applied = self._updates.end_window()
            # After an exception the window runs again, unless it has changed the parameters.
            done = count if finished or applied else 0
            state.window = None
            progress.step = step + applied
            progress.batch_idx = first + done
            training.batches_done = batches_before + done
            del training.cursor.pending[:done]
        if active.window_end:
            active.window_end(applied)
        if training.val_sources:
            self._validation.run_if_due(applied, epoch_done=False)
        if active.step_end:
            active.step_end(applied)
        if applied:
            self._idle.in_a_row = 0
        else:
            self._idle.add_one()

    def _run_in_passes(self, window: Window, step: int) -> None:
        """Start every batch, train the window as a plugin has cut it, and end every batch."""
        window.fetched = window.batches[:]
        for position in range(len(window.batch_indices)):
            self._start_batch(window, position)
        for position, output in enumerate(self._passes.run(window, self._train)):
            window.position = window.evaluating = position
            self._state.progress.batch_idx = window.batch_indices[position]
            self._end_batch(window, step, output)

    def _start_batch(self, window: Window, position: int) -> None:
        state, active = self._state, self._active
        window.position = window.evaluating = position
        batch_idx = state.progress.batch_idx = window.first_batch_idx + position
        state.progress.batches.ready += 1
        batch = window.batches[position]
        if active.transfer_batch:
            batch = active.transfer_batch(batch, batch_idx)
        else:
            batch = move(batch, state.device)
        window.batches[position] = batch
        try:
            if active.transform_batch:
                batch = window.batches[position] = active.transform_batch(batch, batch_idx)
            if active.batch_start and (results := active.batch_start(batch, batch_idx)):
                warn_if_ignored("batch_start", results, batch)
        except SkipUpdate as request:
            self._updates.skip_window(request)
        state.progress.batches.started += 1

    def _train(self, window: Window) -> Mapping[str, Any]:
        """Emit `train_batch` for the running batch, and return the output if anyone uses it."""
        position = window.position
        try:
            result = self._hook.train_batch(
                window.batches[position], window.batch_indices[position]
            )
        except SkipUpdate:
            if self._updates.applied:
                raise
            result = None
        if len(window.batches) != len(window.batch_indices):
            raise ConfigurationError(
                "A hook has changed the length of `trainer.window.batches`. To decide how long a "
                "window is, provide `window_full`; to run it in other passes, `cut_window`."
            )
        unused = not self._active.batch_end and type(result) in (Tensor, dict)
        return {} if unused else _as_output(result)

    def _end_batch(self, window: Window, step: int, output: Mapping[str, Any]) -> None:
        progress, position = self._state.progress, window.position
        if self._updates.applied:
            progress.step = step + 1  # The listeners of `batch_end` see the update counted.
        if self._active.batch_end:
            self._active.batch_end(window.batches[position], window.batch_indices[position], output)
        progress.batches.completed += 1

    def _end_epoch(self) -> None:
        progress, cursor = self._state.progress, self._state.training.cursor
        batches = max(self._hook.ranks_all_gather(progress.batch_idx))
        if not batches:
            cursor.release()
            raise empty(cursor.loader, f"training data of epoch {progress.epoch}")
        self._idle.check_epoch(batches)
        self._validation.at_epoch_end()
        self._hook.epoch_end()
        self._hook.step_schedulers("epoch", None)
        cursor.end_epoch(progress.batch_idx)
        progress.epoch += 1
        progress.batch_idx = 0

    def _offer_to_save(self, epoch_done: bool, stopping: bool) -> bool:
        """Emit `save_point`, and return whether the fit has run out of epochs."""
        last = stopping or self._out_of_epochs()
        self._hook.save_point(epoch_done, last)
        if not last and self._out_of_epochs():  # A listener has just lowered `max_epochs`.
            self._hook.save_point(epoch_done, True)
        return self._out_of_epochs()

    def _go_back(self) -> bool:
        """Carry out a `rewind` that is waiting, and return whether there was one."""
        rewind, self._state.going_back = self._state.going_back, None
        if rewind is not None:
            rewind()
        return rewind is not None

    def _epoch_is_over(self) -> bool:
        state = self._state
        over = state.training.cursor.at_end(state.progress.batch_idx, state.limits.batches("train"))
        return all(self._hook.ranks_all_gather(over))

    def _stop_is_due(self) -> bool:
        requested = self._state.stop_requested
        if self._active.should_stop:
            requested = self._active.should_stop(requested)
        return bool(requested) or self._out_of_steps()

    def _out_of_steps(self) -> bool:
        limit = self._state.limits.max_steps
        return limit is not None and self._state.progress.step >= limit

    def _out_of_epochs(self) -> bool:
        limits = self._state.limits
        limit = self._first_epoch + 1 if limits.fast_dev_run else limits.max_epochs
        return limit is not None and self._state.progress.epoch >= limit


def _as_output(result: object) -> Mapping[str, Any]:
    """Return what `train_batch` gave as a mapping, with its tensors detached."""
    if isinstance(result, Tensor):
        return {"loss": result.detach()}
    if result is None:
        return {}
    if type(result) is dict or isinstance(result, Mapping):
        output = dict(result)
        for key, value in result.items():
            if isinstance(value, Tensor) and value.requires_grad:
                output[key] = value.detach()
        return output
    raise ConfigurationError(
        f"`training_step` returned a {type(result).__name__}. Return a tensor, a mapping or None."
    )
