"""A trainer's state as one mapping, and the checks that come before loading one."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn

from trainbus._bus.bus import Bus
from trainbus._bus.plugin import Plugin
from trainbus._errors import ConfigurationError
from trainbus._state.data_resume import place_of
from trainbus._state.progress import load_progress
from trainbus._state.run_state import RunState
from trainbus._traits import Traits
from trainbus.inspection import uncompiled, user_controls_gradients

KEYS = (
    "model", "switches", "gradients", "optimizers", "schedulers", "progress", "plugins", "metrics",
    "random", "data",
)  # fmt: skip


def take(state: RunState, bus: Bus) -> dict[str, Any]:
    """Return what `trainer.state_dict` does."""
    training = state.training
    if training.waiting is not None:
        return dict(training.waiting)
    if training.model is None or state.window is not None:
        raise ConfigurationError(
            "A trainer has a state between windows, once `fit` has begun. Take it in "
            "`save_point`, or after `fit`."
        )
    bus.hook.flush_metrics(training.metrics)
    saved = {"metrics": dict(training.metrics)} | gather(state, bus)
    if training.resume is not None:
        return saved | dict(training.resume)
    random = training.streams(state.device, training.model).capture()
    return saved | {"random": random, "data": place_of(training.cursor, state.world_size)}


def load(state: RunState, bus: Bus, saved: Mapping[str, Any]) -> None:
    """Make the fit carry on from `saved`, or keep it until there is a model to load it into."""
    training = state.training
    if state.window is not None:
        raise ConfigurationError("A state cannot be loaded inside a window. Use `restore`.")
    if training.model is None or not state.optimizers:
        training.waiting = saved
        return
    apply(state, bus, saved)
    training.cursor.release()
    training.resume = {"random": saved["random"], "data": saved["data"]}
    training.waiting = None
    training.metrics = dict(saved["metrics"])
    training.offered = saved if state.stage is None else None
    training.batches_done = state.progress.batches.completed


def gather(state: RunState, bus: Bus) -> dict[str, Any]:
    """Return all but the metrics, the random streams and the place in the data."""
    model = uncompiled(state.training.model)
    # Where the user decides when gradients are cleared, they may be half accumulated.
    pending = model.named_parameters() if user_controls_gradients(bus, model) else ()
    return {
        "model": model.state_dict(),
        "switches": dict(switches(model).items() - state.training.initial_modes.items()),
        "gradients": {name: p.grad for name, p in pending if p.grad is not None},
        "optimizers": [_typed(o, bus.hook.optimizer_state(o)) for o in state.optimizers],
        "schedulers": [_typed(s.scheduler, s.scheduler.state_dict()) for s in state.schedulers],
        "progress": attrs.asdict(state.progress),
        "plugins": {
            plugin.name: {
                "version": _version(plugin),
                "optional": Traits.of(plugin.target).state_optional,
                "state": plugin.target.state_dict(),
            }
            for plugin in bus.plugins
            if plugin.stateful
        },
    }


def switches(model: nn.Module) -> dict[str, bool]:
    """Return what is frozen and what is in eval mode. A state keeps those that training changed."""
    model = uncompiled(model)
    flags = {f"{name}.requires_grad": p.requires_grad for name, p in model.named_parameters()}
    return flags | {f"{name}.training": module.training for name, module in model.named_modules()}


def check_keys(state: object) -> None:
    if not isinstance(state, Mapping) or any(key not in state for key in KEYS):
        found = f"the keys {list(state)[:8]}" if isinstance(state, Mapping) else repr(type(state))
        raise ConfigurationError(
            f"This is not a trainer's state: it has {found}, not {list(KEYS)}. To load weights "
            "alone, call `model.load_state_dict`."
        )


def apply(state: RunState, bus: Bus, saved: Mapping[str, Any]) -> None:
    """Undo `gather`. What does not fit is refused before anything changes."""
    model = uncompiled(state.training.model)
    schedulers = [schedule.scheduler for schedule in state.schedulers]
    _check_types("optimizers", state.optimizers, saved)
    _check_types("schedulers", schedulers, saved)
    for optimizer, entry in zip(state.optimizers, saved["optimizers"], strict=True):
        _check_groups(optimizer, entry["state"])
    apply_weights(model, bus.plugins, saved)
    # Optimizers and schedulers keep the tensors and lists that they are given, and change them.
    for optimizer, entry in zip(state.optimizers, saved["optimizers"], strict=True):
        bus.hook.load_optimizer_state(optimizer, copy.deepcopy(entry["state"]))
    for scheduler, entry in zip(schedulers, saved["schedulers"], strict=True):
        scheduler.load_state_dict(copy.deepcopy(entry["state"]))
    load_progress(state.progress, saved["progress"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(
            saved["switches"].get(f"{name}.requires_grad", parameter.requires_grad)
        )
        gradient = saved["gradients"].get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
    for name, module in model.named_modules():
        module.training = saved["switches"].get(f"{name}.training", module.training)


def apply_weights(model: nn.Module, plugins: Sequence[Plugin], state: Mapping[str, Any]) -> None:
    """Load what evaluation depends on: the model and the plugins."""
    model = uncompiled(model)
    _check_model(model.state_dict(), state["model"])
    states = _plugin_states([plugin for plugin in plugins if plugin.stateful], state["plugins"])
    model.load_state_dict(state["model"])
    for plugin, saved in states:
        plugin.target.load_state_dict(saved)


def _typed(target: object, state: object) -> dict[str, Any]:
    return {"type": type(target).__name__, "state": state}


def _version(plugin: Plugin) -> int:
    return getattr(plugin.target, "state_version", 1)


def _check_types(key: str, live: Sequence[object], state: Mapping[str, Any]) -> None:
    have, saved = [type(item).__name__ for item in live], [item["type"] for item in state[key]]
    if have != saved:
        raise ConfigurationError(
            f"The state holds the {key} {saved}, but this run has {have}. Configure the same "
            "ones, or load the weights alone into the model."
        )


def _check_groups(optimizer: Any, saved: Mapping[str, Any]) -> None:
    have = [len(group["params"]) for group in optimizer.param_groups]
    sizes = [len(group["params"]) for group in saved.get("param_groups", optimizer.param_groups)]
    if have != sizes:
        raise ConfigurationError(
            f"The saved {type(optimizer).__name__} has parameter groups of the sizes {sizes}, but "
            f"this run's has {have}. Build the same groups, or load the weights alone."
        )


def _check_model(live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    faults = [f"{key} is not in the state" for key in live if key not in saved]
    for key, value in saved.items():
        if key not in live:
            faults.append(f"{key} is not in the model")
        elif not key.endswith("_extra_state"):
            shapes = _shape(value), _shape(live[key])
            if None not in shapes and shapes[0] != shapes[1]:
                faults.append(f"{key} has the shape {shapes[0]}, but {shapes[1]} in the model")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ConfigurationError(
            f"The saved state does not fit this model: {'; '.join(faults[:3])}{more}. Build the "
            "model as it was when the state was saved."
        )


def _shape(value: object) -> tuple[int, ...] | None:
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        return tuple(value.shape)
    return None


def _plugin_states(
    plugins: Sequence[Plugin], saved: Mapping[str, Any]
) -> list[tuple[Plugin, object]]:
    active = {plugin.name for plugin in plugins}
    if missing := [name for name in saved if name not in active and not saved[name]["optional"]]:
        raise ConfigurationError(
            f"The state holds that of the plugin {missing[0]!r}, which is not active. Add it to "
            "the plugin list, or load the weights alone."
        )
    states = []
    for plugin in plugins:
        if plugin.name not in saved:
            if not Traits.of(plugin.target).state_optional:
                warnings.warn(
                    f"The state holds nothing for the plugin {plugin.name!r}, which starts afresh.",
                    stacklevel=2,
                )
            continue
        version, state = saved[plugin.name]["version"], saved[plugin.name]["state"]
        if version < _version(plugin) and hasattr(plugin.target, "migrate_state"):
            state = plugin.target.migrate_state(state, version)
        elif version != _version(plugin):
            raise ConfigurationError(
                f"The state of the plugin {plugin.name!r} has version {version}, but the plugin "
                f"reads version {_version(plugin)}. Install the release that wrote it."
            )
        states.append((plugin, state))
    return states
