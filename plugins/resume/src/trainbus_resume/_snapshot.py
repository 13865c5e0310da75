"""A trainer's state as one mapping, and the checks that come before loading one."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

import trainbus as tb
from trainbus import options, weights
from trainbus.engine import OptimizerProgress, StepTracker, Tracker
from trainbus.inspection import is_at_limit, is_sharded, uncompiled, user_controls_gradients
from trainbus_resume import _holders, _optimizer_state, _renewing, _replaced, _setup_record
from trainbus_resume._attributes import Attributes
from trainbus_resume._place import loader_state, place_of
from trainbus_resume._setup_record import Changes

Plugins = Mapping[str, Any]

_SAVED_USED = "The saved rates and schedules are used, except inside a schedule's function"


@attrs.define(eq=False)
class Baseline:
    """How one model's training began. A state holds what has changed since."""

    switches: dict[str, bool] = attrs.Factory(dict)
    """What was frozen, or in eval mode."""
    shapes: dict[str, Any] = attrs.Factory(dict)
    """The buffers' shapes."""
    setup: Mapping[str, Any] = attrs.Factory(dict)
    """The rates, schedules, window sizes and hyperparameters as they were configured."""
    asked: bool = False
    """Whether the optimizers are from the hook `configure_optimizers`."""
    attributes: Attributes = attrs.Factory(lambda: Attributes(most_bytes=2**28))
    flipped: set[str] = attrs.Factory(set)
    """The switches that have ever been seen to differ from `switches`."""
    news: str = ""
    """How the script differs from that of the state that was last loaded."""
    news_of_training: str = ""
    """The same without the hyperparameters, among which there may be a job's name."""

    @staticmethod
    def of(model: nn.Module) -> "Baseline":
        return Baseline(switches(model), buffer_shapes(model))

    def note_setup(self, trainer: tb.Trainer, *, asked: bool) -> None:
        self.setup, self.asked = _setup_record.record_setup(trainer), asked

    def changed_switches(self, model: nn.Module) -> dict[str, bool]:
        now = switches(model)
        self.flipped.update(name for name, _ in now.items() - self.switches.items())
        return {name: value for name, value in now.items() if name in self.flipped}


@attrs.frozen
class Loading:
    """A state, and the options of `load_state_dict`."""

    state: Mapping[str, Any]
    replay_workers: bool = attrs.field(default=True, validator=options.flag())
    new_schedule: bool = attrs.field(default=True, validator=options.flag())
    new_data: bool = attrs.field(default=False, validator=options.flag())
    takes_shards: bool = False
    """Whether the caller has no more use for the state's sharded tensors, which need no copy."""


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
    saved["setup"] = baseline.setup and {**baseline.setup, **_setup_record.planned(trainer)}
    if cursor.loaded is not None:
        random = cursor.loaded["random"] or run.streams().capture()
        return saved | {"random": random, "data": cursor.loaded["data"]}
    streams = run.streams()
    place = place_of(trainer, cursor)
    return saved | {"random": streams.capture(), "data": loader_state(run, cursor, streams, place)}


def load(
    trainer: tb.Trainer, baseline: Baseline, loading: Loading, plugins: Plugins | None = None
) -> None:
    """Make the fit carry on from a state, for all plugins or for the given ones."""
    saved = loading.state
    _check_active(trainer, saved["plugins"])  # A missing engine explains other misfits.
    weights.check_fit(
        uncompiled(trainer.run_state.training.model), saved["model"], saved["resized"]
    )
    place, other_data = cursor_of(trainer).checked(saved["data"], new_data=loading.new_data)
    check(trainer, baseline, saved, schedulers=not (loading.new_schedule and saved["setup"]))
    changes = _setup_record.compare(baseline.setup, saved)
    renews = loading.new_schedule or _renewing.cycle_runs_out(trainer, saved["setup"])
    renewed = changes if renews else Changes()
    apply(trainer, baseline, saved, plugins, renewed, takes_shards=loading.takes_shards)
    baseline.news = "; ".join(filter(None, (changes.listed(), other_data)))
    baseline.news_of_training = "; ".join(filter(None, (*changes.optimizers, other_data)))
    for lost in (text for text in (saved["attributes"] or {}).values() if isinstance(text, str)):
        if lost and not is_at_limit(trainer):
            warnings.warn(
                f"The resumed run may differ from an uninterrupted one: {lost}. Unless they are a "
                "cache, save them with torch's `get_extra_state` and `set_extra_state`.",
                stacklevel=2,
            )
    if saved["setup"] and baseline.setup:
        if not is_at_limit(trainer):
            _announce(trainer, changes, saved["setup"], asked=loading.new_schedule, renews=renews)
        used = baseline.setup if renews else {**baseline.setup, **_optimizers_setup(saved["setup"])}
        baseline.setup = {**used, "start": saved["setup"]["start"]}
    leave_with_cursor(trainer, loading, place)


def load_next_stage(trainer: tb.Trainer, baseline: Baseline, loading: Loading) -> None:
    """Carry on from the end of this model's last fit, which was another trainer's.

    The model, the random streams and the data are the script's. So are optimizers of other kinds.
    """
    model = uncompiled(trainer.model)
    saved: dict[str, Any] = dict(loading.state)
    saved.update(switches={}, attributes=None, gradients={}, random=None)
    fits = optimizers_fit(trainer, baseline, saved)
    # Optimizers that the script has built otherwise, and passed, are meant to start afresh.
    fits = fits and (baseline.asked or not _setup_record.compare(baseline.setup, saved).optimizers)
    # An optimizer with modes has left the model with other weights than those that it trains.
    if not (fits and any(hasattr(optimizer, "train") for optimizer in trainer.optimizers)):
        saved |= {"model": weights.state_of(model), "resized": []}
    if not fits:
        counters = [*saved["progress"]["optimizers"], *attrs.asdict(trainer.progress)["optimizers"]]
        progress = {**saved["progress"], "optimizers": counters[: len(trainer.optimizers)]}
        start = {"epoch": progress["epoch"], "steps": [c["step"]["applied"] for c in counters]}
        setup = {**baseline.setup, **_setup_record.planned(trainer), "start": start}
        saved |= optimizers_part(trainer) | {"progress": progress, "setup": setup}
    saved["setup"] = saved["setup"] and {**saved["setup"], "replaced": None}
    load(trainer, baseline, attrs.evolve(loading, state=saved, new_data=True))
    baseline.news = baseline.news or ("" if fits else "the optimizers are other ones")


def leave_with_cursor(trainer: tb.Trainer, loading: Loading, place: Mapping[str, Any]) -> None:
    cursor, training = cursor_of(trainer), trainer.run_state.training
    cursor.release()
    cursor.loaded = {"random": loading.state["random"], "data": place}
    cursor.replay_workers, cursor.new_data = loading.replay_workers, loading.new_data
    training.metrics, training.ended_at = dict(loading.state["metrics"]), None
    training.batches_done = trainer.progress.batches.completed


def spent_error(scheduler: str, other_way: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"The run has been made longer, but the schedule of {scheduler} is over at the old end, "
        "so training would stop there. Size the schedule by `trainer.total_steps` or "
        f"`trainer.max_epochs`, in `configure_optimizers`. {other_way}"
    )


def _optimizers_setup(setup: Mapping[str, Any]) -> dict[str, Any]:
    return {key: setup[key] for key in ("options", "schedules")}


def _announce(
    trainer: tb.Trainer, changes: Changes, old: Mapping[str, Any], *, asked: bool, renews: bool
) -> None:
    spent = _renewing.spent_schedule(trainer, old)
    if spent and asked:
        raise spent_error(spent, "If that is meant, pass `new_schedule=False`.")
    if changes.window:
        _warn(f"{changes.window}. The new size is used.")
    found = [*changes.optimizers, *changes.settings]
    if old["total_steps"] != trainer.total_steps:
        found.append(
            f"the planned steps changed from {old['total_steps']} to {trainer.total_steps}"
        )
    listed = "; ".join(found if len(found) < 6 else [*found[:4], found[-1]])
    if (changes.optimizers or spent) and not asked:
        used = "The saved cycle ends too soon, so the script's is used" if renews else _SAVED_USED
        _warn(f"{listed}. {used}. For the script's values, pass `new_schedule=True`.")
    elif found:
        trainer.notify(f"The run goes on with the script's values: {listed}.")


def _warn(message: str) -> None:
    warnings.warn(f"The run is resumed with another set-up: {message}", stacklevel=2)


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
        "switches": baseline.changed_switches(model),
        "attributes": baseline.attributes.take(_holders.of_model(trainer, model)),
        "gradients": {
            weights.plain_name(name): p.grad for name, p in pending if p.grad is not None
        },
        **optimizers_part(trainer),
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


def optimizers_part(trainer: tb.Trainer) -> dict[str, Any]:
    model = uncompiled(trainer.run_state.training.model)
    return {
        "optimizers": [_optimizer_state.describe(o, model, trainer) for o in trainer.optimizers],
        "schedulers": [_typed(s.scheduler, s.scheduler.state_dict()) for s in trainer.schedulers],
        "progress": attrs.asdict(trainer.progress),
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
    baseline: Baseline,
    saved: Mapping[str, Any],
    plugins: Plugins | None = None,
    changes: Changes | None = None,
    *,
    takes_shards: bool = False,
) -> None:
    """Undo `gather`, for all plugins or for the given ones. `changes` keep the script's values."""
    state = trainer.run_state
    model = uncompiled(state.training.model)
    _apply_weights(model, stateful(trainer) if plugins is None else plugins, saved, takes_shards)
    _apply_modes(trainer, baseline, saved)
    _load_progress(state.progress, saved["progress"])
    _renewing.load(trainer, baseline.setup, saved, changes or Changes(), takes_shards)
    state.call_counts = dict(saved["call_counts"])
    gradients = _plainly_named(saved["gradients"])
    for name, parameter in _plainly_named(dict(model.named_parameters())).items():
        gradient = gradients.get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)


def _apply_modes(trainer: tb.Trainer, baseline: Baseline, saved: Mapping[str, Any]) -> None:
    """Set the switches and the attributes."""
    model, modes = uncompiled(trainer.run_state.training.model), _plainly_named(saved["switches"])
    baseline.flipped.update(modes)
    for name, parameter in _plainly_named(dict(model.named_parameters())).items():
        parameter.requires_grad_(modes.get(f"{name}.requires_grad", parameter.requires_grad))
    for name, module in model.named_modules():
        module.training = modes.get(weights.plain_name(f"{name}.training"), module.training)
    holders = _holders.of_model(trainer, model)
    baseline.attributes.apply(holders, saved["attributes"], trainer.device)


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
    holders = _holders.of_model(trainer, trainer.model)
    Attributes(0).apply(holders, saved["attributes"], trainer.device)


def _apply_weights(
    model: nn.Module, plugins: Plugins, saved: Mapping[str, Any], takes_shards: bool = False
) -> None:
    states = _plugin_states(plugins, saved["plugins"])
    weights.load(uncompiled(model), saved["model"], saved["resized"])
    for name in [k for k, v in saved["model"].items() if takes_shards and is_sharded(v)]:
        del saved["model"][name]  # This makes room on the device for the plugins' states.
    for plugin, state in states:
        plugin.load_state_dict(state)


def check(
    trainer: tb.Trainer, baseline: Baseline, saved: Mapping[str, Any], *, schedulers: bool
) -> None:
    """Refuse a state that does not fit. Nothing changes, but for optimizers that were replaced."""
    weights.check_fit(
        uncompiled(trainer.run_state.training.model), saved["model"], saved["resized"]
    )
    if (
        saved["setup"]
        and baseline.setup
        and saved["setup"]["replaced"] != baseline.setup["replaced"]
    ):
        _replace_optimizers(trainer, baseline, saved)
    if schedulers:
        _check_types("schedulers", [schedule.scheduler for schedule in trainer.schedulers], saved)
    _check_optimizers(trainer, baseline, saved)


def optimizers_fit(trainer: tb.Trainer, baseline: Baseline, saved: Mapping[str, Any]) -> bool:
    with contextlib.suppress(tb.ConfigurationError):
        _check_optimizers(trainer, baseline, saved)
        return True
    return False


def _replace_optimizers(trainer: tb.Trainer, baseline: Baseline, saved: Mapping[str, Any]) -> None:
    replaced = saved["setup"]["replaced"]
    if asked := bool(replaced and replaced["asked"]):
        _apply_modes(trainer, baseline, saved)  # The hook may go by what is frozen, or by a phase.
        _replaced.ask_again(trainer, replaced["place"])
        built = _setup_record.record_setup(trainer)
    else:
        trainer.configure_optimizers(_replaced.rebuilt(trainer, saved))
        built = saved["setup"]
    baseline.setup = {**baseline.setup, **_optimizers_setup(built), "replaced": replaced}
    baseline.asked = asked


def _check_optimizers(trainer: tb.Trainer, baseline: Baseline, saved: Mapping[str, Any]) -> None:
    state = trainer.run_state
    model = uncompiled(state.training.model)
    _check_types("optimizers", state.optimizers, saved)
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
