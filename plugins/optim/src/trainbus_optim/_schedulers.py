"""Stepping the schedulers that came with the optimizers."""

import inspect
import math
import warnings
from typing import Any

import trainbus as tb
from trainbus import options
from trainbus.inspection import trains_by_steps
from trainbus.options import not_logged
from trainbus_optim._groups import follow


class Stepper:
    """Steps each scheduler when it is due, going by the trainer's own counters."""

    def __init__(self, since: int | None = None) -> None:
        self._since = since  # The schedulers were put in at this step of a running fit.
        self.waiting: list[tb.Schedule] = []
        self._total: float | None = None
        self._warned = False

    def step(self, trainer: tb.Trainer, interval: str, optimizer_idx: int | None) -> None:
        for schedule in trainer.schedulers:
            if schedule.interval != interval or optimizer_idx not in (None, schedule.optimizer_idx):
                continue
            if interval == "epoch" and (
                trainer.progress.step == self._since or _follows_validation(trainer, schedule)
            ):
                continue
            count = trainer.progress.epoch + 1
            if interval == "step":
                count = trainer.progress.optimizers[schedule.optimizer_idx].step.applied
            if count % schedule.frequency:
                continue
            if interval == "step" and _watches(schedule):
                self.waiting.append(schedule)  # It waits for this step's validation.
            elif interval == "step":
                if not self._has_ended(trainer, schedule, count):
                    _step(trainer, schedule)
            else:
                with warnings.catch_warnings():
                    if trainer.progress.step:  # torch cannot know of the steps before a resume.
                        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step")
                    _step(trainer, schedule)

    def _has_ended(self, trainer: tb.Trainer, schedule: tb.Schedule, count: int) -> bool:
        """Return whether `total_steps` sized the schedule, and the data has outrun its `len`."""
        if self._total is None or count > self._total:
            self._total = trainer.total_steps or math.inf  # A hook may have raised a limit.
        if count <= self._total or self._total not in _lengths(schedule):
            return False
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The data gives more batches than its `len` says, so the run outlasts total_steps="
                f"{self._total}, and the schedule stays at its last rate. Set `max_steps`.",
                stacklevel=2,
            )
        return True

    def after_validation(self, trainer: tb.Trainer) -> None:
        """With no epoch's end in sight, a scheduler that watches a metric counts validations."""
        count = trainer.progress.step // (trainer.validate_every or 1)
        for schedule in trainer.schedulers:
            if _follows_validation(trainer, schedule) and not count % schedule.frequency:
                self.waiting.append(schedule)

    def step_waiting(self, trainer: tb.Trainer) -> None:
        while self.waiting:
            _step(trainer, self.waiting.pop(0))


def check_schedules(trainer: tb.Trainer) -> None:
    """Point out a schedule that was left at a default interval or mode which does not suit it."""
    for schedule in trainer.schedulers:
        mode, kind = getattr(schedule.scheduler, "mode", None), type(schedule.scheduler).__name__
        options.warn_if_backwards(schedule.monitor, mode, of=kind)
        by_epoch = schedule.interval == "epoch" and not _watches(schedule)
        if by_epoch and (steps := _length_in_steps(trainer, schedule)):
            found = f"{kind} is laid out for {steps} steps, but steps only once an epoch."
            if not schedule.stated:
                raise tb.ConfigurationError(
                    f'{found} Add "interval": "step" beside "lr_scheduler", or "interval": "epoch" '
                    "if that is meant."
                )
            warnings.warn(f'{found} Did you mean "interval": "step"?', stacklevel=2)


def _lengths(schedule: tb.Schedule) -> list[Any]:
    """Return the numbers that may be the schedule's length, among them the sum of its parts'."""
    numbers = {k: v for k, v in schedule.numbers().items() if type(v) is int}
    lengths = [v for k, v in numbers.items() if "last_epoch" not in k and "_step_count" not in k]
    return [*lengths, sum(v for k, v in numbers.items() if k.endswith(("T_max", "total_iters")))]


def _length_in_steps(trainer: tb.Trainer, schedule: tb.Schedule) -> int | None:
    """Return a length of the schedule that is a number of updates or batches, not of epochs."""
    total, batches = trainer.total_steps, trainer.batches("train")
    epochs = trainer.max_epochs
    if trainer.fast_dev_run or batches == 1:
        return None
    if epochs is None:  # With no size to go by, the fit may well be one pass over a stream.
        updates = batches and -(-batches // trainer.hook.window_size(0))
        epochs = -(-(total or 1) // updates) if updates else 1
    numbers = {k: v for k, v in schedule.numbers().items() if type(v) is int}
    # transformers' schedules and `OneCycleLR` say by a name that they count steps.
    named = [v for k, v in numbers.items() if k.endswith("_steps") and v > max(epochs, 2)]
    runs = {total, batches and batches * epochs}
    matching = [n for n in _lengths(schedule) if n in runs and n > epochs]
    return max([*matching, *named], default=None)


def _watches(schedule: tb.Schedule) -> bool:
    # torch's other schedulers would take the metric for an epoch number.
    if schedule.monitor is None:
        return False
    return next(iter(inspect.signature(schedule.scheduler.step).parameters), "epoch") != "epoch"


def _follows_validation(trainer: tb.Trainer, schedule: tb.Schedule) -> bool:
    if schedule.interval != "epoch" or not _watches(schedule):
        return False
    return bool(trainer.loaders.get("validate")) and trains_by_steps(trainer)


def _step(trainer: tb.Trainer, schedule: tb.Schedule) -> None:
    follow(schedule.scheduler)
    if not _watches(schedule):
        schedule.scheduler.step()
        return
    metrics = trainer.broadcast(trainer.metrics)  # Step values differ from rank to rank.
    if schedule.monitor in metrics:
        if _is_news(trainer, schedule.scheduler, metrics[schedule.monitor]):
            schedule.scheduler.step(metrics[schedule.monitor])
    elif not _validation_to_come(trainer):
        raise not_logged(schedule.monitor, metrics, of=type(schedule.scheduler).__name__)


def _is_news(trainer: tb.Trainer, scheduler: Any, value: float) -> bool:
    """Whether `value` is more than the last validation's, seen again. That is no plateau."""
    if not trainer.loaders.get("validate"):
        return True
    every, progress = trainer.validate_every, trainer.progress
    seen = [progress.step // every if every else progress.epoch + progress.validated, value]
    # Kept on the scheduler, so that it is saved and restored with it.
    before, scheduler.last_monitored = getattr(scheduler, "last_monitored", None), seen
    return seen != before


def _validation_to_come(trainer: tb.Trainer) -> bool:
    """Whether the first validation, which may log the metric, is still ahead."""
    if not trainer.loaders.get("validate") or trainer.progress.validated:
        return False
    if trainer.validate_every is None:
        return trainer.progress.epoch == 0
    return trainer.progress.step < trainer.validate_every
