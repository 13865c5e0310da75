"""Stepping the schedulers that came with the optimizers."""

import inspect
import warnings
from typing import Any

import trainbus as tb
from trainbus import options
from trainbus.inspection import trains_by_steps
from trainbus_optim._groups import follow


class Stepper:
    """Steps each scheduler when it is due, going by the trainer's own counters."""

    def __init__(self, since: int | None = None) -> None:
        self._since = since  # The schedulers were put in at this step of a running fit.
        self.waiting: list[tb.Schedule] = []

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
                _step(trainer, schedule)
            else:
                with warnings.catch_warnings():
                    if trainer.progress.step:  # torch cannot know of the steps before a resume.
                        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step")
                    _step(trainer, schedule)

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
    """Warn of a schedule that was left at a default interval or mode which does not suit it."""
    for schedule in trainer.schedulers:
        mode, kind = getattr(schedule.scheduler, "mode", None), type(schedule.scheduler).__name__
        options.warn_if_backwards(schedule.monitor, mode, of=kind)
        if schedule.interval == "epoch" and (steps := _length_in_steps(trainer, schedule)):
            warnings.warn(
                f"{kind} is laid out for {steps} steps, but steps only once an epoch. Add "
                '"interval": "step" beside "lr_scheduler".',
                stacklevel=2,
            )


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
    lengths = [v for k, v in numbers.items() if "last_epoch" not in k and "_step_count" not in k]
    parts = [v for k, v in numbers.items() if k.endswith(("T_max", "total_iters"))]
    runs = {total, batches and batches * epochs}
    matching = [n for n in (*lengths, sum(parts)) if n in runs and n > epochs]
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
        raise tb.ConfigurationError(
            f"{type(schedule.scheduler).__name__} monitors {schedule.monitor!r}, which has not "
            f"been logged. The metrics are: {sorted(metrics) or 'none'}. Log it, or monitor one "
            "of those."
        )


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
