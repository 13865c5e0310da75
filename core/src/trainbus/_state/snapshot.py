"""A trainer's state as one mapping, and the checks that come before loading one."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from trainbus import weights
from trainbus._bus.bus import Bus
from trainbus._bus.plugin import Plugin
from trainbus._errors import ConfigurationError
from trainbus._state import optimizer_state, setup_record
from trainbus._state.data_place import loader_state, place_of
from trainbus._state.progress import load_progress
from trainbus._state.run_state import RunState
from trainbus._state.total_steps import total_steps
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
    saved["setup"] = training.setup and {**training.setup, "total_steps": total_steps(state, bus)}
    if training.resume is not None:
        return saved | dict(training.resume)
    streams = training.streams(state.device, training.model)
    return saved | {
        "random": streams.capture(),
        "data": place_of(state) | loader_state(state, streams),
    }


def load(
    state: RunState, bus: Bus, saved: Mapping[str, Any], plugins: Sequence[Plugin] | None = None
) -> None:
    """Make the fit carry on from `saved`, or keep it until there is a model to load it into."""
    training = state.training
    if training.model is None or not state.optimizers:
        training.waiting = saved
        return
    _check_active(bus.plugins, saved["plugins"])  # A missing engine explains other misfits.
    asked = saved.get("new_schedule", False)
    check(state, saved, schedulers=not asked)
    renew = setup_record.compare_setup(state, bus, saved, renew=asked)
    apply(state, bus, saved, plugins=plugins, schedulers=not renew)
    if renew:
        setup_record.renew_schedules(state, saved)
    elif saved.get("setup") and training.setup:  # The saved rates are the ones in use.
        training.setup = {**saved["setup"], "windows": training.setup["windows"]}
    training.cursor.release()
    training.resume = {"random": saved["random"], "data": saved["data"]}
    training.waiting = None
    training.metrics = dict(saved["metrics"])
    training.offered = saved if state.stage is None else None
    training.batches_done = state.progress.batches.completed


def gather(state: RunState, bus: Bus) -> dict[str, Any]:
    """Return all but the metrics, the random streams and the place in the data."""
    model = uncompiled(state.training.model)
    shapes = state.training.initial_shapes
    # Where the user decides when gradients are cleared, they may be half accumulated.
    pending = model.named_parameters() if user_controls_gradients(bus, model) else ()
    return {
        "model": weights.state_of(model),
        "resized": [k for k, v in buffer_shapes(model).items() if v != shapes.get(k)],
        "switches": dict(switches(model).items() - state.training.initial_modes.items()),
        "gradients": {
            weights.plain_name(name): p.grad for name, p in pending if p.grad is not None
        },
        "optimizers": [optimizer_state.describe(o, model, bus) for o in state.optimizers],
        "schedulers": [_typed(s.scheduler, s.scheduler.state_dict()) for s in state.schedulers],
        "progress": attrs.asdict(state.progress),
        "call_counts": dict(state.call_counts),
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
    flags |= {f"{name}.training": module.training for name, module in model.named_modules()}
    return _plainly_named(flags)


def buffer_shapes(model: nn.Module) -> dict[str, Any]:
    buffers = uncompiled(model).named_buffers(remove_duplicate=False)
    return _plainly_named({k: v.shape for k, v in buffers if not nn.parameter.is_lazy(v)})


def check_keys(state: object) -> None:
    if not isinstance(state, Mapping) or any(key not in state for key in KEYS):
        found = f"the keys {list(state)[:8]}" if isinstance(state, Mapping) else repr(type(state))
        raise ConfigurationError(
            f"This is not a trainer's state: it has {found}, not {list(KEYS)}. To load weights "
            "alone, call `model.load_state_dict`."
        )


def apply(
    state: RunState,
    bus: Bus,
    saved: Mapping[str, Any],
    *,
    plugins: Sequence[Plugin] | None = None,
    schedulers: bool = True,
) -> None:
    """Undo `gather`, for all plugins or for the given ones."""
    model = uncompiled(state.training.model)
    _apply_weights(model, bus.plugins if plugins is None else plugins, saved)
    for optimizer, entry in zip(state.optimizers, saved["optimizers"], strict=True):
        optimizer_state.load(optimizer, model, bus, entry)
    for schedule, entry in zip(state.schedulers, saved["schedulers"], strict=False):
        if schedulers:  # A scheduler keeps the lists that it is given, and goes on to change them.
            schedule.scheduler.load_state_dict(copy.deepcopy(entry["state"]))
    load_progress(state.progress, saved["progress"])
    state.call_counts = dict(saved.get("call_counts", {}))
    modes, gradients = _plainly_named(saved["switches"]), _plainly_named(saved["gradients"])
    for name, parameter in _plainly_named(dict(model.named_parameters())).items():
        parameter.requires_grad_(modes.get(f"{name}.requires_grad", parameter.requires_grad))
        gradient = gradients.get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
    for name, module in model.named_modules():
        module.training = modes.get(weights.plain_name(f"{name}.training"), module.training)


def load_for_evaluation(model: nn.Module, bus: Bus, saved: Mapping[str, Any]) -> None:
    """Load what evaluation depends on: the model and the plugins."""
    _check_active(bus.plugins, saved["plugins"])
    _apply_weights(model, bus.plugins, saved)


def _apply_weights(model: nn.Module, plugins: Sequence[Plugin], saved: Mapping[str, Any]) -> None:
    states = _plugin_states([plugin for plugin in plugins if plugin.stateful], saved["plugins"])
    weights.load(uncompiled(model), saved["model"], saved.get("resized", ()))
    for plugin, state in states:
        plugin.target.load_state_dict(state)


def check(state: RunState, saved: Mapping[str, Any], *, schedulers: bool) -> None:
    """Refuse a state that does not fit, before anything changes."""
    model = uncompiled(state.training.model)
    _check_types("optimizers", state.optimizers, saved)
    if schedulers:
        _check_types("schedulers", [schedule.scheduler for schedule in state.schedulers], saved)
    weights.check_fit(model, saved["model"], saved.get("resized", ()))
    configured = [
        map(len, (s or {}).get("options", ())) for s in (saved.get("setup"), state.training.setup)
    ]
    # If the script builds the groups that the saved one did, the others were added in training.
    regroup = bool(saved.get("setup")) and list(configured[0]) == list(configured[1])
    for optimizer, entry in zip(state.optimizers, saved["optimizers"], strict=True):
        groups = optimizer_state.saved_groups(optimizer, model, entry) if regroup else None
        optimizer_state.matched(optimizer, model, entry, groups)


def _plainly_named(values: Mapping[str, Any]) -> dict[str, Any]:
    return {weights.plain_name(name): value for name, value in values.items()}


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


def _check_active(plugins: Sequence[Plugin], saved: Mapping[str, Any]) -> None:
    active = {plugin.name for plugin in plugins if plugin.stateful}
    if missing := [name for name in saved if name not in active and not saved[name]["optional"]]:
        raise ConfigurationError(
            f"The state holds that of the plugin {missing[0]!r}, which is not active. Add it to "
            "the plugin list, or load the weights alone."
        )


def _plugin_states(
    plugins: Sequence[Plugin], saved: Mapping[str, Any]
) -> list[tuple[Plugin, object]]:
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
