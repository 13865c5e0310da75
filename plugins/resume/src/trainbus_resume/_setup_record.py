"""What the script configured, and how that differs from what a saved run's script did."""

import inspect
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import attrs
import torch

import trainbus as tb
from trainbus import nested
from trainbus.inspection import uncompiled
from trainbus.settings import hyperparameters_of, without_credentials

_RECORDED_WINDOWS, _MOST_ITEMS = 32, 1000
RATES = frozenset({"lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"})
"""A scheduler works out its course from these options of a parameter group."""
_DERIVED = ("_last_lr", "base_lrs", "last_epoch", "_step_count")
# The options of a plugin that implements one of these hooks have a bearing on the weights.
_SHAPING = ("transform_batch", "loss_terms", "transform_gradients")

Setup = Mapping[str, Any]


@attrs.define(eq=False)
class Changes:
    """How a script differs from the saved one."""

    optimizers: list[str] = attrs.Factory(list)
    settings: list[str] = attrs.Factory(list)
    window: str | None = None
    options: dict[tuple[int, int], dict[str, Any]] = attrs.Factory(dict)
    """The changed options with their new values, by optimizer and group."""
    schedules: set[int] = attrs.Factory(set)
    """The places of the changed schedulers."""

    def listed(self) -> str:
        found = [*self.optimizers, *self.settings, *filter(None, [self.window])]
        return "; ".join(found if len(found) < 6 else [*found[:4], f"{len(found) - 4} more"])


def record_setup(trainer: tb.Trainer) -> dict[str, Any]:
    """Describe the optimizers and schedulers as they were built, before anything changes them."""
    progress = trainer.progress
    return {
        "options": [[options_of(group) for group in o.param_groups] for o in trainer.optimizers],
        "schedules": [_described(schedule) for schedule in trainer.schedulers],
        "start": {"epoch": progress.epoch, "steps": [c.step.applied for c in progress.optimizers]},
        "replaced": None,
        **record_settings(trainer),
    }


def record_settings(trainer: tb.Trainer) -> dict[str, Any]:
    """Describe what else the script has set, that has a bearing on the weights."""
    epochs = range(int(min(trainer.max_epochs or 1, _RECORDED_WINDOWS)))
    found = model_settings(trainer.model)
    if hasattr(trainer.hook, "extra_hyperparameters") and trainer.rank == 0:
        for extra in trainer.hook.extra_hyperparameters():
            found |= _plain(extra)
    hooks = (hook for hook in _SHAPING if hasattr(trainer.hook, hook))
    for name in {each.plugin for hook in hooks for each in trainer.listeners(hook)}:
        if (plugin := trainer.plugins.get(name)) is not None and not inspect.ismodule(plugin):
            given = inspect.signature(type(plugin).__init__).parameters
            found |= _plain({f"{name}'s {key}": getattr(plugin, key, ...) for key in given})
    size = getattr(trainer.run_state.training.cursor.source, "batch_size", None)
    found |= {"the batch size": size * trainer.world_size} if type(size) is int else {}
    return {"windows": [_window_size(trainer, epoch) for epoch in epochs], "settings": found}


def model_settings(model: object) -> dict[str, Any]:
    own = vars(uncompiled(model))
    rates = {name: own[name] for name in ("lr", "learning_rate") if name in own}
    return _plain(rates | hyperparameters_of(model))


def planned(trainer: tb.Trainer) -> dict[str, Any]:
    epochs = trainer.max_epochs
    return {"total_steps": trainer.total_steps, "max_epochs": epochs and float(epochs)}


def compare(new: Setup, saved: Mapping[str, Any]) -> Changes:
    changes, old = Changes(), saved["setup"]
    if not old or not new:  # A state of the first release has no record.
        return changes
    epoch = min(saved["progress"]["epoch"], len(old["windows"]) - 1, len(new["windows"]) - 1)
    if old["windows"][epoch] != new["windows"][epoch]:
        changes.window = (
            f"the window size, which is the batches of one update, changed from "
            f"{old['windows'][epoch]} to {new['windows'][epoch]}"
        )
    changes.settings = _differences("", old["settings"], new["settings"])
    _compare_options(changes, old, new, saved)
    # A model's `lr` and its optimizer's are one change.
    changes.settings = [s for s in changes.settings if not any(s in o for o in changes.optimizers)]
    _compare_schedules(changes, old, new)
    return changes


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in group.items():
        if type(value) is tuple and all(isinstance(item, (int, float)) for item in value):
            found[key] = tuple(map(float, value))
        elif value is None or type(value) in (bool, int, str):
            found[key] = value
        elif isinstance(value, float) or (key in RATES and isinstance(value, torch.Tensor)):
            found[key] = float(value)
    return found


def _plain(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Keep the numbers, and the texts but for paths, with any credential taken out."""
    return _flat(without_credentials(_short(dict(values), depth=4))) if values else {}


def _short(value: Any, *, depth: int) -> Any:
    if depth and isinstance(value, Mapping) and len(value) <= _MOST_ITEMS:
        return {str(key): _short(part, depth=depth - 1) for key, part in value.items()}
    if depth and isinstance(value, (list, tuple)) and len(value) <= _MOST_ITEMS:
        return [_short(part, depth=depth - 1) for part in value]
    if value is None or isinstance(value, bool) or (type(value) is str and len(value) < 200):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return ...


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    if (parts := nested.parts(value)) is not None:
        inner = (_flat(part, f"{path}.{key}") for key, part in parts.items())
        return {name: leaf for found in inner for name, leaf in found.items()}
    # The same files may lie elsewhere on another machine.
    return {} if value is ... or (type(value) is str and "/" in value) else {path[1:]: value}


def _window_size(trainer: tb.Trainer, epoch: int) -> int | None:
    """Ask the provider alone. To the hook's listeners, nothing has happened."""
    provider = trainer.provider("window_size")
    assert provider is not None
    if set(provider.arguments) - {"epoch"} and not provider.traits.window_by_epoch:
        return None
    arguments = {"epoch": epoch, "trainer": trainer, "model": trainer.model}
    size = provider.function(*(arguments[wanted] for wanted in provider.arguments))
    return int(size) if isinstance(size, Integral) else None  # The loop refuses any other value.


def _described(schedule: tb.Schedule) -> dict[str, Any]:
    numbers = schedule.numbers()
    started = numbers.get("last_epoch", 0) > 0
    shaping = {k: v for k, v in numbers.items() if not any(word in k for word in _DERIVED)}
    texts = {k: v for k, v in vars(schedule.scheduler).items() if type(v) is str}
    return {
        "type": type(schedule.scheduler).__name__,
        "timing": {"interval": schedule.interval, "frequency": schedule.frequency},
        "numbers": {} if started else shaping | texts,
        "optimizer": schedule.optimizer_idx,
        "monitor": schedule.monitor,
    }


def _differences(owner: str, was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{owner}{key} changed from {was[key]!r} to {now[key]!r}"
        for key in now
        if key in was and repr(was[key]) != repr(now[key]) and was[key] != now[key]
    ]


def _compare_options(changes: Changes, old: Setup, new: Setup, saved: Mapping[str, Any]) -> None:
    entries = zip(saved["optimizers"], old["options"], new["options"], strict=False)
    for at, (entry, before, after) in enumerate(entries):
        latest = entry["state"].get("param_groups") or before
        for number, (was, now, last) in enumerate(zip(before, after, latest, strict=False)):
            scheduled = "initial_lr" in was and "initial_lr" in now
            # An optimizer that has trained already is rightly where the saved one was.
            found = {
                key: value
                for key, value in now.items()
                if key in was and not (scheduled and key == "lr") and value != was[key]
                if value != options_of(last).get(key, ...)
            }
            if found:
                changes.options[at, number] = found
            for text in _differences(f"{entry['type']}'s ", was, found):
                if (text := text.replace("initial_lr", "lr")) not in changes.optimizers:
                    changes.optimizers.append(text)


def _compare_schedules(changes: Changes, old: Setup, new: Setup) -> None:
    kinds = [[schedule["type"] for schedule in setup["schedules"]] for setup in (old, new)]
    if kinds[0] != kinds[1]:
        changes.optimizers.append(f"the schedulers changed from {kinds[0]} to {kinds[1]}")
        changes.schedules = set(range(max(map(len, kinds))))
        return
    for at, (before, after) in enumerate(zip(old["schedules"], new["schedules"], strict=True)):
        was, now = before["timing"] | before["numbers"], after["timing"] | after["numbers"]
        if found := _differences(f"{after['type']}'s ", was, now):
            changes.optimizers += found
            changes.schedules.add(at)
