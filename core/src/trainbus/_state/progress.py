"""The counters of a trainer."""

from collections.abc import Iterable
from typing import TypeVar

import attrs


@attrs.define
class Tracker:
    """Work that was announced (`ready`), begun (`started`) and finished (`completed`)."""

    ready: int = 0
    started: int = 0
    completed: int = 0


@attrs.define
class StepTracker(Tracker):
    """Attempted updates. Each completed one was either applied or skipped."""

    applied: int = 0
    skipped: int = 0

    def complete(self, applied: bool) -> None:
        self.completed += 1
        self.ready = self.started = self.completed
        self.applied += bool(applied)
        self.skipped += not applied


@attrs.define
class OptimizerProgress:
    """One optimizer's counters."""

    zero_grad: Tracker = attrs.Factory(Tracker)
    step: StepTracker = attrs.Factory(StepTracker)


T = TypeVar("T", bound=Tracker)


@attrs.define
class Progress:
    """Where training stands.

    `epoch` and `batch_idx` index the running batch, or between windows the next one. `step`
    counts the windows in which an update was applied. `validated` tells whether validation has
    run since the last window. `unfinished` names what a fit was cut short in, and the next one
    does again: "epoch_start", "validation", or the validation after an "update" or a "skip".
    """

    epoch: int = 0
    batch_idx: int = 0
    step: int = 0
    eval_batch_idx: int = attrs.field(default=0, eq=False)
    validated: bool = attrs.field(default=False, eq=False)
    batches: Tracker = attrs.Factory(Tracker)
    optimizers: list[OptimizerProgress] = attrs.Factory(list)
    unfinished: str | None = attrs.field(default=None, eq=False, kw_only=True)

    @property
    def zero_grad(self) -> Tracker:
        """The `zero_grad` calls of all optimizers together."""
        return _total(Tracker, (counters.zero_grad for counters in self.optimizers))

    @property
    def optimizer_step(self) -> StepTracker:
        """The updates of all optimizers together."""
        return _total(StepTracker, (counters.step for counters in self.optimizers))


def forget_unfinished(progress: Progress, batches_done: int) -> None:
    """Drop the work that an exception cut short, before the next fit does it again."""
    progress.batches.completed = batches_done
    trackers = [t for counters in progress.optimizers for t in (counters.zero_grad, counters.step)]
    for tracker in (progress.batches, *trackers):
        tracker.ready = tracker.started = tracker.completed


def _total(kind: type[T], trackers: Iterable[T]) -> T:
    return kind(*map(sum, zip(*map(attrs.astuple, trackers), strict=True)))
