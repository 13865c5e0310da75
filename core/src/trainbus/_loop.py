"""The training loop."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs
from torch import Tensor

from trainbus import _state
from trainbus._data import empty
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._evaluation import evaluate
from trainbus._limits import check_count
from trainbus._resume import place_of, seek
from trainbus._transfer import move

if TYPE_CHECKING:
    from trainbus._trainer import Trainer

# With no `max_epochs`, this many windows in a row without an update mean that `max_steps` will
# never come: the first if they cover a whole epoch, else the second. Loss scaling may skip the
# first twenty or so, and a tiny dataset has one window an epoch.
_IDLE_OVER_EPOCH, _IDLE = 100, 2000


@attrs.define(eq=False)
class Window:
    """The batches of one update. Those up to `position`, the running one, are on the device."""

    batches: list[Any]
    first_batch_idx: int
    position: int = 0


class Loop:
    """One fit, from `fit_start` to `fit_end`."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._memory, self._live = trainer._memory, trainer._bus.live
        self._idle = 0

    def run(self) -> None:
        trainer, cursor, live = self._trainer, self._memory.cursor, self._live
        hook, progress = trainer.hook, trainer.progress
        epochs = progress.epoch + 1 if trainer.fast_dev_run else trainer.max_epochs
        first_step = progress.step
        hook.fit_start()
        trainer._bus.pass_over_idle()
        hook.step_done(False)
        stopping = self._stopping()
        while epochs is None or progress.epoch < epochs:
            # A stop that falls on an epoch's last window still lets the epoch end.
            if stopping and not all(trainer.all_gather(cursor.at_end(progress.batch_idx))):
                break
            if cursor.iterator is None:
                self._enter_epoch()
            batches = cursor.fetch(
                self._window_size() if live.window_size else 1, progress.batch_idx
            )
            epoch_done = not (
                live.should_run_window(batches) if live.should_run_window else batches
            )
            if epoch_done:
                self._end_epoch()
            elif stopping:
                break  # the loader is longer than its `len`
            else:
                self._run_window(batches)
            del batches
            if live.step_done:
                live.step_done(epoch_done)
            stopping = self._stopping()
            if stopping and not epoch_done and self._out_of_steps():
                self._validate_epoch()  # so that the metrics describe the final weights
            if live.save_point:
                live.save_point(epoch_done, stopping or progress.epoch == epochs)
        if self._idle and progress.step == first_step:
            warnings.warn(f"This fit applied no update. {_WHY_IDLE}", stacklevel=3)
        hook.fit_end()

    def _run_window(self, batches: list[Any]) -> None:
        trainer, live, memory = self._trainer, self._live, self._memory
        progress, updates = trainer.progress, trainer.updates
        step, first, before = progress.step, progress.batch_idx, progress.batches.completed
        trainer.window = window = Window(batches, first)
        progress.validated = finished = False
        try:
            for window.position in range(len(batches)):
                self._run_batch(window, step)
            if not batches:
                trainer.hook.train_empty_window()
            finished = True
        finally:
            # After an exception the window runs again, unless it changed the parameters.
            applied, updates._applied = updates._applied, False
            trainer.window = updates.skipping = updates._window_skip = None
            done = len(batches) if finished or applied else 0
            progress.step, progress.batch_idx = step + applied, first + done
            memory.batches_done = before + done
            del memory.cursor.pending[:done]
        if live.window_end:
            live.window_end(applied)
        if memory.val and trainer.hook.should_validate(applied, False):
            self._validate()
        if live.step_end:
            live.step_end(applied)
        self._idle = 0 if applied else self._count_idle()

    def _run_batch(self, window: Window, step: int) -> None:
        trainer, live, position = self._trainer, self._live, window.position
        progress, updates, batch = trainer.progress, trainer.updates, window.batches[position]
        progress.batch_idx = batch_idx = window.first_batch_idx + position
        tracker, transfer = progress.batches, live.transfer_batch
        tracker.ready += 1
        batch = transfer(batch, batch_idx) if transfer else move(batch, trainer.device)
        window.batches[position] = batch
        if live.batch_start:
            try:
                live.batch_start(batch, batch_idx)
            except SkipUpdate as request:
                updates.skipping = updates._window_skip = str(request)
        tracker.started += 1
        try:
            result = trainer.hook.train_batch(batch, batch_idx)
        except SkipUpdate:
            if updates._applied:
                raise
            result = None
        if updates._applied:
            progress.step = step + 1
        if live.batch_end or type(result) is not Tensor:
            result = _as_output(result)
            trainer.hook.batch_end(batch, batch_idx, result)
        tracker.completed += 1

    def _window_size(self) -> int:
        size: int = self._trainer.hook.window_size(self._trainer.progress.epoch)
        if type(size) is not int or size < 1:
            check_count("window_size", size, least=1)
        return size

    def _enter_epoch(self) -> None:
        trainer, memory, cursor = self._trainer, self._memory, self._memory.cursor
        streams = memory.streams(trainer.device, trainer.model)
        if memory.resume is not None:
            streams.restore(memory.resume["random"])
            seek(
                cursor,
                memory.resume["data"],
                trainer.world_size,
                trainer.progress,
                streams,
                self._restart_epoch,
            )
            memory.resume = None
        elif trainer.progress.batch_idx:
            trainer.notify(
                f"Carrying on in mid-epoch: the data's first {trainer.progress.batch_idx} batches "
                "count as done, and are skipped."
            )
            # What `epoch_start` did in this process still stands.
            place = place_of(cursor, trainer.world_size, with_loader=False)
            seek(
                cursor,
                place,
                trainer.world_size,
                trainer.progress,
                streams,
                lambda: streams.restore(place["opened"]),
            )
        if cursor.iterator is None:
            cursor.origin = streams.capture()
            trainer.hook.epoch_start()
            cursor.opened = streams.capture()
            cursor.iterator, cursor.used = iter(cursor.loader), True

    def _restart_epoch(self) -> None:
        """Emit `epoch_start` again for what it sets up. What it counts has been counted."""
        trainer = self._trainer
        plugins = trainer._bus.plugins
        kept = _state.gather(trainer, trainer.model, plugins)
        for key, value in kept["model"].items():
            if isinstance(value, Tensor):
                kept["model"][key] = value.to("cpu", copy=True)
        trainer.hook.epoch_start()
        _state.apply(trainer, trainer.model, plugins, kept)

    def _end_epoch(self) -> None:
        trainer, cursor = self._trainer, self._memory.cursor
        progress = trainer.progress
        if not (batches := max(trainer.all_gather(progress.batch_idx))):
            cursor.release()
            raise empty(cursor.loader, f"training data of epoch {progress.epoch}")
        if self._idle >= max(_IDLE_OVER_EPOCH, batches):
            self._refuse_idle()
        self._validate_epoch()
        trainer.hook.epoch_end()
        trainer.hook.step_schedulers("epoch", None)
        cursor.end_epoch(progress.batch_idx)
        progress.epoch, progress.batch_idx = progress.epoch + 1, 0

    def _validate_epoch(self) -> None:
        trainer = self._trainer
        due = self._memory.val and not trainer.progress.validated
        if due and trainer.hook.should_validate(False, True):
            self._validate()

    def _validate(self) -> None:
        evaluate(self._trainer, "validate", self._memory.val)
        self._trainer.progress.validated = True

    def _stopping(self) -> bool:
        trainer, ask = self._trainer, self._live.should_stop
        if ask(trainer._stop) if ask else trainer._stop:
            return True
        return trainer.max_steps is not None and trainer.progress.step >= trainer.max_steps

    def _out_of_steps(self) -> bool:
        limit = self._trainer.max_steps
        return limit is not None and self._trainer.progress.step >= limit

    def _count_idle(self) -> int:
        self._idle += 1
        if self._idle == _IDLE:
            self._refuse_idle()
            warnings.warn(f"The last {_IDLE} windows applied no update. {_WHY_IDLE}", stacklevel=4)
        return self._idle

    def _refuse_idle(self) -> None:
        trainer = self._trainer
        if trainer.max_epochs is None and not trainer.fast_dev_run:
            raise ConfigurationError(
                f"max_steps={trainer.max_steps} cannot be reached: the last {self._idle} windows "
                f"applied no update. {_WHY_IDLE} If this is meant, set `max_epochs` too."
            )


_WHY_IDLE = (
    "Check that `training_step` returns a loss (or, under manual optimization, steps an "
    "optimizer), and that not every update is skipped."
)


def _as_output(result: object) -> Mapping[str, Any]:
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
