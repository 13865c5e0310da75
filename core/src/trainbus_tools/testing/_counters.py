"""The counter invariants, which hold whatever a plugin does to the training itself."""

import collections
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainbus._api.trainer import Trainer

__tracebackhide__ = True  # pytest shows the author the message, and not our source

Reading = tuple[bool, int, dict[str, tuple[int, int, int]]]
"""Whether it is between windows, the step, and each tracker's ready, started and completed."""

_READ_ONLY = "`trainer.progress` is the core's to write: only read it."


def read_counters(trainer: Trainer) -> Reading:
    progress = trainer.progress
    trackers = {"batches": progress.batches}
    for index, counters in enumerate(progress.optimizers):
        trackers[f"optimizers[{index}].zero_grad"] = counters.zero_grad
        trackers[f"optimizers[{index}].step"] = counters.step
    stages = {name: (one.ready, one.started, one.completed) for name, one in trackers.items()}
    return trainer.window is None, progress.step, stages


def check_readings(readings: Sequence[Reading]) -> None:
    """The stages are ordered, never go back, and are equal between windows."""
    for between, _, trackers in readings:
        for name, (ready, started, completed) in trackers.items():
            if not ready >= started >= completed or (between and ready != completed):
                raise AssertionError(
                    f"`progress.{name}` has {ready=}, {started=} and {completed=}. No stage may "
                    f"pass the one before, and between windows they are equal. {_READ_ONLY}"
                )
    for (_, step, old), (_, next_step, new) in itertools.pairwise(readings):
        if next_step < step:
            raise AssertionError(f"`progress.step` fell from {step} to {next_step}. {_READ_ONLY}")
        for name in old.keys() & new.keys():
            if any(after < before for before, after in zip(old[name], new[name], strict=True)):
                raise AssertionError(
                    f"`progress.{name}` fell from {old[name]} to {new[name]}. {_READ_ONLY}"
                )


class Auditor:
    """A plugin that counts what happens in a fit, and holds the trainer's counters to that."""

    name = "check_plugin"

    def __init__(self) -> None:
        self.began = False
        self._readings: list[Reading] = []
        self._seen: collections.Counter[object] = collections.Counter()
        self._weights: list[Tensor] = []

    def fork(self) -> None:
        """Stay out of scratch runs."""

    def epoch_start(self, trainer: Trainer) -> None:
        self._readings = [*self._readings[-1:], read_counters(trainer)]
        check_readings(self._readings)

    after_backward = evaluation_end = epoch_end = fit_end = epoch_start

    def batch_start(self, trainer: Trainer) -> None:
        self.began = True
        self._seen["batch_start"] += 1
        self.epoch_start(trainer)

    def batch_end(self, trainer: Trainer) -> None:
        self._seen["batch_end"] += 1
        self.epoch_start(trainer)

    def before_zero_grad(self, optimizer_idx: int) -> None:
        self._seen["zeroings", optimizer_idx] += 1

    def sync_gradients(self, model: nn.Module) -> None:
        self._weights = [parameter.detach().clone() for parameter in model.parameters()]

    def after_optimizer_step(self, model: nn.Module, optimizer_idx: int, applied: bool) -> None:
        self._seen["applied", optimizer_idx] += applied
        before, self._weights = self._weights, []
        if not applied and not all(map(torch.equal, before, model.parameters())):
            raise AssertionError(
                "The weights changed in an update that counts as skipped. Check `applied` before "
                "changing them. A provider of `optimizer_step` that changes them without calling "
                "`optimizer.step` must return True."
            )

    def window_end(self, applied: bool) -> None:
        self._seen["windows"] += 1
        self._seen["steps"] += applied

    def after_rewind(self, trainer: Trainer) -> None:
        """Count on from the counters that the fit has gone back to."""
        progress, seen = trainer.progress, self._seen
        self._readings = []
        seen["batch_start"] = seen["batch_end"] = progress.batches.completed
        seen["steps"] = progress.step
        for index, counters in enumerate(progress.optimizers):
            seen["windows"] = counters.step.completed
            seen["applied", index] = counters.step.applied
            seen["zeroings", index] = counters.zero_grad.completed

    def save_point(self, trainer: Trainer) -> None:
        self.epoch_start(trainer)
        progress, seen = trainer.progress, self._seen
        for hook in ("batch_start", "batch_end"):
            if seen[hook] != progress.batches.completed:
                raise AssertionError(
                    f"`{hook}` was emitted {seen[hook]} times, but `progress.batches.completed` is "
                    f"{progress.batches.completed}. Only the loop may emit it, and {_READ_ONLY}"
                )
        if progress.step != seen["steps"]:
            raise AssertionError(
                f"`progress.step` is {progress.step} after {seen['steps']} windows with an update. "
                + _READ_ONLY
            )
        for index in range(len(trainer.optimizers)):
            self._check_optimizer(trainer, index)

    def _check_optimizer(self, trainer: Trainer, index: int) -> None:
        counters, seen = trainer.progress.optimizers[index], self._seen
        steps, applied = counters.step, seen["applied", index]
        if steps.completed != seen["windows"]:
            raise AssertionError(
                f"Optimizer {index} attempted {steps.completed} updates in {seen['windows']} "
                "windows, where each has one. Do not call `optimizer.step` from a listener. A "
                "provider of `optimizer_step` must run the closure, and one of `train_batch` must "
                "call `trainer.updates.step`. To drop an update, raise `SkipUpdate`."
            )
        if (steps.applied, steps.skipped) != (applied, steps.completed - applied):
            raise AssertionError(
                f"Optimizer {index} applied {applied} updates, but counts {steps}. {_READ_ONLY}"
            )
        if counters.zero_grad.completed > seen["zeroings", index]:
            raise AssertionError(
                f"The gradients of optimizer {index} were cleared {counters.zero_grad.completed} "
                f"times, and `before_zero_grad` announced {seen['zeroings', index]}. A direct "
                "`optimizer.zero_grad()` can lose a window's earlier batches. Remove it, or "
                "provide `optimizer_zero_grad`."
            )
        for schedule in trainer.schedulers:
            scheduler = schedule.scheduler
            each_step = schedule.interval == "step" and schedule.frequency == 1
            ours = each_step and schedule.optimizer_idx == index
            if ours and scheduler.last_epoch != applied:
                raise AssertionError(
                    f"The scheduler of optimizer {index} stepped {scheduler.last_epoch} times for "
                    f"{applied} applied updates. Leave that to the provider of `step_schedulers`."
                )
