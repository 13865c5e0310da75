"""A trainer's state as one mapping, and the checks that come before loading one."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

import trainbus as tb
from trainbus import weights
from trainbus.engine import OptimizerProgress, StepTracker, Tracker
from trainbus.inspection import uncompiled, user_controls_gradients
from trainbus_resume import _optimizer_state, _setup_record
from trainbus_resume._place import loader_state, place_of

Plugins = Mapping[str, Any]


@attrs.define(eq=False)
class Baseline:
    """How one model's training began. A state holds what has changed since."""

    switches: dict[str, bool] = attrs.Factory(dict)
    """What was frozen, or in eval mode."""
    shapes: dict[str, Any] = attrs.Factory(dict)
    """The buffers' shapes."""
    setup: Mapping[str, Any] = attrs.Factory(dict)
    """The rates, schedules and window sizes as they were configured."""

    @staticmethod
    def of(model: nn.Module) -> "Baseline":
        return Baseline(switches(model), buffer_shapes(model))

    def note_setup(self, trainer: tb.Trainer) -> None:
        self.setup = _setup_record.record_setup(trainer)


@attrs.frozen
class Loading:
    """A state, and the options of `load_state_dict`."""

    state: Mapping[str, Any]
    replay_workers: bool = True
    new_schedule: bool = False


def cursor_of(trainer: tb.Trainer) -> Any:
    return trainer.run_state.training.cursor


def take(trainer: tb.Trainer, baseline: Baseline) -> dict[str, Any]:
    """Return what `trainer.state_dict` does."""
    run, cursor = trainer.run_state, cursor_of(trainer)
    if run.training.model is None or run.window is not None or not run.optimizers:
        raise tb.ConfigurationError(
            "A trainer has a state between windows, once `fit` has begun. Take it in "
            "`save_point`, or after `fit`."
        )
    saved = {"metrics": dict(trainer.metrics)} | gather(trainer, baseline)
    saved["setup"] = baseline.setup and {**baseline.setup, "total_steps": trainer.total_steps}
    if cursor.loaded is not None:
        return saved | dict(cursor.loaded)
    streams = run.streams()
    return saved | {
        "random": streams.capture(),
        "data": place_of(run, cursor) | loader_state(run, cursor, streams),
    }


def load(
    trainer: tb.Trainer, baseline: Baseline, loading: Loading, plugins: Plugins | None = None
) -> None:
    """Make the fit carry on from a state, for all plugins or for the given ones."""
    saved, asked, training = loading.state, loading.new_schedule, trainer.run_state.training
    _check_active(trainer, saved["plugins"])  # A missing engine explains other misfits.
    check(trainer, baseline, saved, schedulers=not asked)
    renew = _setup_record.compare_setup(trainer, baseline.setup, saved, renew=asked)
    apply(trainer, saved, plugins=plugins, schedulers=not renew)
    if renew:
        _setup_record.renew_schedules(trainer, baseline.setup, saved)
    elif saved["setup"] and baseline.setup:  # The saved rates are the ones in use.
        baseline.setup = {**saved["setup"], "windows": baseline.setup["windows"]}
    cursor = cursor_of(trainer)
    cursor.release()
    cursor.loaded = {"random": saved["random"], "data": saved["data"]}
    cursor.replay_workers = loading.replay_workers
    training.metrics, training.ended_at = dict(saved["metrics"]), None
    training.batches_done = trainer.progress.batches.completed


def stateful(trainer: tb.Trainer) -> dict[str, Any]:
    return {name: p for name, p in trainer.plugins.items() if hasattr(p, "state_dict")}


def gather(trainer: tb.Trainer, baseline: Baseline) -> dict[str, Any]:
    """Return all but the metrics, the random streams and the place in the data."""
    state, shapes = trainer.run_state, baseline.shapes
    model = uncompiled(state.training.model)
    # Where the user decides when gradients are cleared, they may be half accumulated.
    pending = model.named_parameters() if user_controls_gradients(trainer, model) else ()
    return {
        "model": weights.state_of(model),
        "resized": [k for k, v in buffer_shapes(model).items() if v != shapes.get(k)],
        "switches": dict(switches(model).items() - baseline.switches.items()),
        "gradients": {
            weights.plain_name(name): p.grad for name, p in pending if p.grad is not None
        },
        "optimizers": [_optimizer_state.describe(o, model, trainer) for o in state.optimizers],
        "schedulers": [_typed(s.scheduler, s.scheduler.state_dict()) for s in state.schedulers],
        "progress": attrs.asdict(state.progress),
        "call_counts": dict(state.call_counts),
        "plugins": {
            name: {
                "version": _version(plugin),
                "optional": tb.Traits.of(plugin).state_optional,
                "state": plugin.state_dict(),
            }
            for name, plugin in stateful(trainer).items()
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


def apply(
    trainer: tb.Trainer,
    saved: Mapping[str, Any],
    *,
    plugins: Plugins | None = None,
    schedulers: bool = True,
) -> None:
    """Undo `gather`, for all plugins or for the given ones."""
    state = trainer.run_state
    model = uncompiled(state.training.model)
    _apply_weights(model, stateful(trainer) if plugins is None else plugins, saved)
    for optimizer, entry in zip(state.optimizers, saved["optimizers"], strict=True):
        _optimizer_state.load(optimizer, model, trainer, entry)
    for schedule, entry in zip(state.schedulers, saved["schedulers"], strict=False):
        if schedulers:  # A scheduler keeps the lists that it is given, and goes on to change them.
            schedule.scheduler.load_state_dict(copy.deepcopy(entry["state"]))
    _load_progress(state.progress, saved["progress"])
    state.call_counts = dict(saved["call_counts"])
    modes, gradients = _plainly_named(saved["switches"]), _plainly_named(saved["gradients"])
    for name, parameter in _plainly_named(dict(model.named_parameters())).items():
        parameter.requires_grad_(modes.get(f"{name}.requires_grad", parameter.requires_grad))
        gradient = gradients.get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
    for name, module in model.named_modules():
        module.training = modes.get(weights.plain_name(f"{name}.training"), module.training)


def _load_progress(progress: Any, saved: Mapping[str, Any]) -> None:
    for name in ("epoch", "batch_idx", "step", "validated", "unfinished"):
        setattr(progress, name, saved[name])
    progress.batches = Tracker(**saved["batches"])
    progress.optimizers = [
        OptimizerProgress(Tracker(**counters["zero_grad"]), StepTracker(**counters["step"]))
        for counters in saved["optimizers"]
    ]


def load_for_evaluation(trainer: tb.Trainer, saved: Mapping[str, Any]) -> None:
    """Load what evaluation depends on: the model and the plugins."""
    _check_active(trainer, saved["plugins"])
    _apply_weights(trainer.model, stateful(trainer), saved)


def _apply_weights(model: nn.Module, plugins: Plugins, saved: Mapping[str, Any]) -> None:
    states = _plugin_states(plugins, saved["plugins"])
    weights.load(uncompiled(model), saved["model"], saved["resized"])
    for plugin, state in states:
        plugin.load_state_dict(state)


def check(
    trainer: tb.Trainer, baseline: Baseline, saved: Mapping[str, Any], *, schedulers: bool
) -> None:
    """Refuse a state that does not fit, before anything changes."""
    state = trainer.run_state
    model = uncompiled(state.training.model)
    _check_types("optimizers", state.optimizers, saved)
    if schedulers:
        _check_types("schedulers", [schedule.scheduler for schedule in state.schedulers], saved)
    weights.check_fit(model, saved["model"], saved["resized"])
    configured = [map(len, (s or {}).get("options", ())) for s in (saved["setup"], baseline.setup)]
    # If the script builds the groups that the saved one did, the others were added in training.
    regroup = bool(saved["setup"]) and list(configured[0]) == list(configured[1])
    for optimizer, entry in zip(state.optimizers, saved["optimizers"], strict=True):
        groups = _optimizer_state.saved_groups(optimizer, model, entry) if regroup else None
        _optimizer_state.matched(optimizer, model, entry, groups)


def _plainly_named(values: Mapping[str, Any]) -> dict[str, Any]:
    return {weights.plain_name(name): value for name, value in values.items()}


def _typed(target: object, state: object) -> dict[str, Any]:
    return {"type": type(target).__name__, "state": state}


def _version(plugin: object) -> int:
    return getattr(plugin, "state_version", 1)


def _check_types(key: str, live: Sequence[object], state: Mapping[str, Any]) -> None:
    have, saved = [type(item).__name__ for item in live], [item["type"] for item in state[key]]
    if have != saved:
        raise tb.ConfigurationError(
            f"The state holds the {key} {saved}, but this run has {have}. Configure the same "
            "ones, or load the weights alone into the model."
        )


def _check_active(trainer: tb.Trainer, saved: Mapping[str, Any]) -> None:
    active = stateful(trainer)
    if missing := [name for name in saved if name not in active and not saved[name]["optional"]]:
        raise tb.ConfigurationError(
            f"The state holds that of the plugin {missing[0]!r}, which is not active. Add it to "
            "the plugin list, or load the weights alone."
        )


def _plugin_states(plugins: Plugins, saved: Mapping[str, Any]) -> list[tuple[Any, object]]:
    states = []
    for name, plugin in plugins.items():
        if name not in saved:
            if not tb.Traits.of(plugin).state_optional:
                warnings.warn(
                    f"The state holds nothing for the plugin {name!r}, which starts afresh.",
                    stacklevel=2,
                )
            continue
        version, state = saved[name]["version"], saved[name]["state"]
        if version < _version(plugin) and hasattr(plugin, "migrate_state"):
            state = plugin.migrate_state(state, version)
        elif version != _version(plugin):
            raise tb.ConfigurationError(
                f"The state of the plugin {name!r} has version {version}, but the plugin "
                f"reads version {_version(plugin)}. Install the release that wrote it."
            )
        states.append((plugin, state))
    return states
