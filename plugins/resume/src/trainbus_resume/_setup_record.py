"""What the script configured, and what a resume does when that has changed since the save."""

import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

import trainbus as tb

_RECORDED_WINDOWS = 32
# Schedulers write these options of a parameter group.
_SCHEDULED = frozenset({
    "lr", "initial_lr", "max_lr", "min_lr", "momentum", "base_momentum", "max_momentum", "betas",
})  # fmt: skip
_DERIVED = ("_last_lr", "base_lrs", "last_epoch", "_step_count")

Setup = Mapping[str, Any]


def record_setup(trainer: tb.Trainer) -> dict[str, Any]:
    """Describe the optimizers and schedulers as they were built, before anything changes them."""
    epochs = range(int(min(trainer.max_epochs or 1, _RECORDED_WINDOWS)))
    return {
        "options": [[_numbers(group) for group in o.param_groups] for o in trainer.optimizers],
        "schedules": [_described(schedule) for schedule in trainer.schedulers],
        "windows": [_window_size(trainer, epoch) for epoch in epochs],
    }


def compare_setup(
    trainer: tb.Trainer, new: Setup, saved: Mapping[str, Any], *, renew: bool
) -> bool:
    """Say what has changed, and return whether to go on with the script's rates and schedules."""
    old = saved["setup"]
    if not old or not new:  # A state of the first release has no record.
        return renew
    epoch = min(saved["progress"]["epoch"], len(old["windows"]) - 1, len(new["windows"]) - 1)
    if old["windows"][epoch] != new["windows"][epoch]:
        _warn(
            f"the window size, which is the batches of one update, changed from "
            f"{old['windows'][epoch]} to {new['windows'][epoch]}. The new size is used."
        )
    changes = _changed_options(old, new, saved) + _changed_schedules(old, new)
    planned = old["total_steps"], trainer.total_steps
    if planned[0] != planned[1]:
        length = f"the planned steps changed from {planned[0]} to {planned[1]}"
        if changes:
            changes.append(length)
        else:
            trainer.notify(f"The run goes on with its new limits: {length}.")
    if not changes:
        return False
    listed = "; ".join(changes if len(changes) < 5 else [*changes[:3], changes[-1]])
    if renew:
        trainer.notify(f"The run goes on with the script's new rates and schedules: {listed}.")
    elif _runs_out(trainer, old):
        _warn(
            f"{listed}. The saved schedule ends too soon, so the script's is used from the saved "
            "step on. If that is meant, pass `new_schedule=True` to `Checkpoint`."
        )
        return True
    else:
        functions = any("lr_lambdas" in change for change in changes)
        _warn(
            f"{listed}. The saved rates and schedules are used"
            + (", except inside a schedule's function, which is the script's" if functions else "")
            + ". To go on with the script's rates and schedules, and keep the optimizer's "
            "moments, pass `new_schedule=True` to `Checkpoint`."
        )
    return renew


def renew_schedules(trainer: tb.Trainer, setup: Setup, saved: Mapping[str, Any]) -> None:
    """Put the script's options back into the loaded optimizers, and catch its schedulers up."""
    new = setup["options"]
    old = (saved["setup"] or {}).get("options")
    for at, optimizer in enumerate(trainer.optimizers):
        for number, (group, options) in enumerate(
            zip(optimizer.param_groups, new[at], strict=False)
        ):
            before = old[at][number] if old and number < len(old[at]) else options
            for key in {"initial_lr", "max_lr", "min_lr"} - options.keys():
                group.pop(key, None)
            # Other options may be the optimizer's own state, so only the changed ones are set.
            for key, value in options.items():
                if isinstance(group.get(key), torch.Tensor) and key in _SCHEDULED:
                    group[key].fill_(value)
                elif key in _SCHEDULED or before.get(key) != value:
                    group[key] = value
    for schedule in trainer.schedulers:
        scheduler, progress = schedule.scheduler, trainer.progress
        applied = progress.optimizers[schedule.optimizer_idx].step.applied
        steps = (applied if schedule.interval == "step" else progress.epoch) // schedule.frequency
        if isinstance(scheduler, OneCycleLR):
            steps = min(steps, scheduler.total_steps)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step|Seems like `o")
            for _ in range(0 if isinstance(scheduler, ReduceLROnPlateau) else steps):
                scheduler.step()


def _window_size(trainer: tb.Trainer, epoch: int) -> int | None:
    """Ask the provider alone. To the hook's listeners, nothing has happened."""
    provider = trainer.provider("window_size")
    assert provider is not None
    arguments = {"epoch": epoch, "trainer": trainer, "model": trainer.model}
    size = provider.function(*(arguments[wanted] for wanted in provider.arguments))
    return int(size) if isinstance(size, Integral) else None  # The loop refuses any other value.


def _numbers(group: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in group.items():
        if type(value) is tuple and all(isinstance(item, (int, float)) for item in value):
            found[key] = tuple(map(float, value))
        elif type(value) is int:
            found[key] = value
        elif isinstance(value, float) or (key in _SCHEDULED and isinstance(value, torch.Tensor)):
            found[key] = float(value)
    return found


def _described(schedule: Any) -> dict[str, Any]:
    numbers = schedule.numbers()
    started = numbers.get("last_epoch", 0) > 0
    shaping = {k: v for k, v in numbers.items() if not any(word in k for word in _DERIVED)}
    return {
        "type": type(schedule.scheduler).__name__,
        "timing": {"interval": schedule.interval, "frequency": schedule.frequency},
        "numbers": {} if started else shaping,
    }


def _changed_options(old: Setup, new: Setup, saved: Mapping[str, Any]) -> list[str]:
    changes = []
    for entry, before, after in zip(
        saved["optimizers"], old["options"], new["options"], strict=False
    ):
        latest = entry["state"].get("param_groups") or before
        for was, now, last in zip(before, after, latest, strict=False):
            scheduled = "initial_lr" in was and "initial_lr" in now
            for key in [key for key in now if key in was and not (scheduled and key == "lr")]:
                # An optimizer that has trained already is rightly where the saved one was.
                if now[key] not in (was[key], _numbers(last).get(key)):
                    name = "lr" if key == "initial_lr" else key
                    changes.append(
                        f"{entry['type']}'s {name} changed from {was[key]} to {now[key]}"
                    )
    return list(dict.fromkeys(changes))


def _changed_schedules(old: Setup, new: Setup) -> list[str]:
    kinds = [[schedule["type"] for schedule in setup["schedules"]] for setup in (old, new)]
    if kinds[0] != kinds[1]:
        return [f"the schedulers changed from {kinds[0]} to {kinds[1]}"]
    changes = []
    for before, after in zip(old["schedules"], new["schedules"], strict=True):
        was, now = before["timing"] | before["numbers"], after["timing"] | after["numbers"]
        changes += [
            f"{after['type']}'s {key} changed from {was[key]} to {now[key]}"
            for key in now
            if key in was and repr(was[key]) != repr(now[key]) and was[key] != now[key]
        ]
    return changes


def _runs_out(trainer: tb.Trainer, old: Setup) -> bool:
    """Return whether a saved `OneCycleLR` would raise an error before the script's one ends."""
    return any(
        isinstance(schedule.scheduler, OneCycleLR)
        and before["numbers"].get("total_steps", float("inf")) < schedule.scheduler.total_steps
        for schedule, before in zip(trainer.schedulers, old["schedules"], strict=False)
    )


def _warn(message: str) -> None:
    warnings.warn(f"The run is resumed with another set-up: {message}", stacklevel=2)
