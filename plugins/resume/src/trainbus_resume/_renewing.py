"""Loading saved optimizers and schedulers under a script that has changed them."""

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

import trainbus as tb
from trainbus.inspection import uncompiled
from trainbus_resume import _optimizer_state
from trainbus_resume._setup_record import RATES, Changes, Setup

State = Mapping[str, Any]

# torch makes these slots only in the first step, so an option that is turned on later lacks them.
_SLOTS = {
    "amsgrad": ("exp_avg_sq", "max_exp_avg_sq"),
    "centered": ("square_avg", "grad_avg"),
    "momentum": ("square_avg", "momentum_buffer"),
}
_PLATEAU_MEMORY = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch", "last_monitored")
_MOST_STEPS_AHEAD = 200_000


def load(
    trainer: tb.Trainer, setup: Setup, saved: State, changes: Changes, takes_shards: bool
) -> None:
    """Load the optimizers and schedulers, with the script's values wherever `changes` has one."""
    model = uncompiled(trainer.run_state.training.model)
    for at, optimizer in enumerate(trainer.optimizers):
        entry = _with_options(saved["optimizers"][at], at, changes)
        _optimizer_state.load(optimizer, model, trainer, entry, takes_shards)
    anew = _laid_out_anew(trainer, saved, changes)
    for at in anew:
        start_rates(trainer.optimizers[at], setup["options"][at])
    follow_groups(trainer)
    for at, schedule in enumerate(trainer.schedulers):
        scheduler, entry = schedule.scheduler, _entry_for(schedule, at, saved)
        # A scheduler keeps the lists that it is given, and goes on to change them.
        state = entry and copy.deepcopy(entry["state"])
        if state and at not in changes.schedules and schedule.optimizer_idx not in anew:
            scheduler.load_state_dict(state)
        elif not isinstance(scheduler, ReduceLROnPlateau):
            catch_up(trainer, schedule, saved["setup"], state and state.get("last_epoch"))
        elif state and state["mode"] == scheduler.mode:
            vars(scheduler).update({key: state[key] for key in _PLATEAU_MEMORY if key in state})
    follow_groups(trainer)


def follow_groups(trainer: tb.Trainer) -> None:
    if trainer.schedulers and hasattr(trainer.hook, "follow_groups"):
        trainer.hook.follow_groups()


def start_rates(optimizer: Any, built: list[dict[str, Any]]) -> None:
    """Put the rates back to where the script's schedulers begin, for those to catch up."""
    for group, options in zip(optimizer.param_groups, built, strict=False):
        for key in {"initial_lr", "max_lr", "min_lr"} - options.keys():
            group.pop(key, None)
        for key in (RATES | {"momentum", "betas"}) & options.keys():
            _set(group, key, options[key])
    factor = built[0].get("lr", 1) / (built[0].get("initial_lr", built[0].get("lr")) or 1)
    for group in optimizer.param_groups[len(built) :]:  # Training has added these.
        if "initial_lr" in group:
            _set(group, "lr", float(group["initial_lr"]) * factor)


def catch_up(trainer: tb.Trainer, schedule: tb.Schedule, old: Setup, steps: int | None) -> None:
    """Step a new scheduler as often as the saved one was stepped, or else would have been."""
    scheduler, progress, start = schedule.scheduler, trainer.progress, old["start"]
    if steps is None:
        now, first, at = progress.epoch, start["epoch"], schedule.optimizer_idx
        if schedule.interval == "step":
            now, first = progress.optimizers[at].step.applied, [*start["steps"][at:], 0][0]
        steps = now // schedule.frequency - first // schedule.frequency
    if isinstance(scheduler, OneCycleLR):
        steps = min(steps, scheduler.total_steps)
    with _stepping_alone():
        for _ in range(steps - max(0, getattr(scheduler, "last_epoch", 0))):
            scheduler.step()


def spent_schedule(trainer: tb.Trainer, old: Mapping[str, Any]) -> str | None:
    """Name a scheduler whose rates are 0 at the run's old end, if the run has been made longer."""
    progress = trainer.progress
    for schedule in trainer.schedulers:
        by_step = schedule.interval == "step"
        end, new, done = old["max_epochs"], trainer.max_epochs, progress.epoch
        if by_step:
            end, new, done = old["total_steps"], trainer.total_steps, progress.step
        if end is None or (new or math.inf) <= end or schedule.monitor:
            continue
        if not by_step and (trainer.total_steps or math.inf) <= (old["total_steps"] or 0):
            continue
        ahead = int(max(0, end - done)) // schedule.frequency
        if ahead <= _MOST_STEPS_AHEAD and _is_spent(schedule.scheduler, ahead):
            return type(schedule.scheduler).__name__
    return None


def cycle_runs_out(trainer: tb.Trainer, old: Setup | None) -> bool:
    """Return whether a saved `OneCycleLR` would raise an error before the script's one ends."""
    return any(
        isinstance(schedule.scheduler, OneCycleLR)
        and before["numbers"].get("total_steps", math.inf) < schedule.scheduler.total_steps
        for schedule, before in zip(
            trainer.schedulers, (old or {}).get("schedules", ()), strict=False
        )
    )


def _is_spent(scheduler: Any, ahead: int) -> bool:
    if isinstance(scheduler, OneCycleLR):
        return bool(scheduler.last_epoch + ahead >= scheduler.total_steps)
    groups = scheduler.optimizer.param_groups
    state = copy.deepcopy(scheduler.state_dict())
    kept = [{k: copy.copy(v) for k, v in group.items() if k != "params"} for group in groups]
    rates = [float(group.get("lr", 1)) for group in groups]
    try:
        with _stepping_alone():
            for _ in range(ahead):
                scheduler.step()
        peak = max(float(group.get("initial_lr", 0)) for group in groups)
        return peak > 0 and all(float(group["lr"]) <= 1e-9 * peak for group in groups)
    finally:
        scheduler.load_state_dict(state)
        for group, options, rate in zip(groups, kept, rates, strict=True):
            group.update({key: value for key, value in options.items() if key != "lr"})
            _set(group, "lr", rate)


@contextlib.contextmanager
def _stepping_alone() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step|Seems like `o")
        yield


def _entry_for(schedule: tb.Schedule, at: int, saved: State) -> Any:
    """Return the saved scheduler at this one's place, if it has its kind and its timing."""
    if at >= len(saved["schedulers"]):
        return None
    entry, timing = saved["schedulers"][at], (schedule.interval, schedule.frequency)
    described = saved["setup"]["schedules"][at : at + 1] if saved["setup"] else []
    alike = all(tuple(each["timing"].values()) == timing for each in described)
    return entry if alike and entry["type"] == type(schedule.scheduler).__name__ else None


def _laid_out_anew(trainer: tb.Trainer, saved: State, changes: Changes) -> set[int]:
    """Return the optimizers whose rates must be worked out again from their schedules' start."""
    if changes.schedules and len(saved["schedulers"]) > len(trainer.schedulers):
        return set(range(len(trainer.optimizers)))
    rates = {at for (at, _), options in changes.options.items() if RATES & options.keys()}
    return {
        schedule.optimizer_idx
        for at, schedule in enumerate(trainer.schedulers)
        if at in changes.schedules or schedule.optimizer_idx in rates
        if not (
            isinstance(schedule.scheduler, ReduceLROnPlateau) and _entry_for(schedule, at, saved)
        )
    }


def _with_options(entry: State, at: int, changes: Changes) -> State:
    state = entry["state"]
    own = {number: found for (index, number), found in changes.options.items() if index == at}
    if not own:
        return entry
    if "param_groups" not in state:
        raise tb.ConfigurationError(
            f"{changes.optimizers[0]}, but a plugin keeps that optimizer's state, and cannot "
            "change it. Give the saved value, or pass `new_schedule=False`."
        )
    groups, slots = [dict(group) for group in state["param_groups"]], dict(state.get("state", {}))
    for number, found in own.items():
        group = groups[number]
        rate = {"lr": found["initial_lr"]} if "initial_lr" in found else {}
        for key, value in (found | rate).items():
            old = group.get(key)
            group[key] = torch.full_like(old, value) if isinstance(old, torch.Tensor) else value
        for like, name in (_SLOTS[key] for key, value in found.items() if value and key in _SLOTS):
            for index in (i for i in group["params"] if like in slots.get(i, ())):
                slots[index] = {name: torch.zeros_like(slots[index][like]), **slots[index]}
    return {**entry, "state": {**state, "param_groups": groups, "state": slots}}


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(value)
    else:
        group[key] = value
