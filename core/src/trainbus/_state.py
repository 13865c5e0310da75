"""A trainer's state as one mapping, and the checks that come before loading one."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import nn

from trainbus._errors import ConfigurationError
from trainbus._module import is_automatic, uncompiled
from trainbus._plugin import Plugin
from trainbus._progress import load_progress

if TYPE_CHECKING:
    from trainbus._trainer import Trainer

KEYS = (
    "model", "switches", "gradients", "optimizers", "schedulers", "progress", "plugins", "metrics",
    "random", "data",
)  # fmt: skip


def gather(trainer: "Trainer", model: nn.Module, plugins: Sequence[Plugin]) -> dict[str, Any]:
    """Return all but the random streams and the place in the data."""
    return {
        "model": uncompiled(model).state_dict(),
        "switches": dict(switches(model).items() - trainer._memory.switches.items()),
        "gradients": _pending_gradients(trainer, model),
        "optimizers": [_typed(o, trainer.hook.optimizer_state(o)) for o in trainer.optimizers],
        "schedulers": [_typed(s.scheduler, s.scheduler.state_dict()) for s in trainer.schedulers],
        "progress": attrs.asdict(trainer.progress),
        "plugins": {
            plugin.name: {
                "version": _version(plugin),
                "optional": getattr(plugin.target, "state_optional", False),
                "state": plugin.target.state_dict(),
            }
            for plugin in plugins
            if plugin.stateful
        },
    }


def switches(model: nn.Module) -> dict[str, bool]:
    """Return what is frozen and what is in eval mode. A state keeps those that training changed."""
    model = uncompiled(model)
    flags = {f"{name}.requires_grad": p.requires_grad for name, p in model.named_parameters()}
    return flags | {f"{name}.training": module.training for name, module in model.named_modules()}


def _pending_gradients(trainer: "Trainer", model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the gradients, if the user decides when to clear them: they may be half gathered."""
    providers = map(trainer.provider, ("optimizer_zero_grad", "optimizer_step"))
    if is_automatic(model) and all(p is not None and p.plugin == "core" for p in providers):
        return {}
    return {n: p.grad for n, p in uncompiled(model).named_parameters() if p.grad is not None}


def check_keys(state: object) -> None:
    if not isinstance(state, Mapping) or any(key not in state for key in KEYS):
        found = f"the keys {list(state)[:8]}" if isinstance(state, Mapping) else repr(type(state))
        raise ConfigurationError(
            f"This is not a trainer's state: it has {found}, not {list(KEYS)}. To load weights "
            "alone, call `model.load_state_dict`."
        )


def apply(
    trainer: "Trainer", model: nn.Module, plugins: Sequence[Plugin], state: Mapping[str, Any]
) -> None:
    """Undo `gather`. What does not fit is refused before anything changes."""
    schedulers = [schedule.scheduler for schedule in trainer.schedulers]
    _check_types("optimizers", trainer.optimizers, state)
    _check_types("schedulers", schedulers, state)
    for optimizer, saved in zip(trainer.optimizers, state["optimizers"], strict=True):
        _check_groups(optimizer, saved["state"])
    apply_weights(model, plugins, state)
    # These keep the tensors and lists they are given, and go on to change them.
    for optimizer, saved in zip(trainer.optimizers, state["optimizers"], strict=True):
        trainer.hook.load_optimizer_state(optimizer, copy.deepcopy(saved["state"]))
    for scheduler, saved in zip(schedulers, state["schedulers"], strict=True):
        scheduler.load_state_dict(copy.deepcopy(saved["state"]))
    load_progress(trainer.progress, state["progress"])
    original = uncompiled(model)
    for name, parameter in original.named_parameters():
        parameter.requires_grad_(
            state["switches"].get(f"{name}.requires_grad", parameter.requires_grad)
        )
        gradient = state["gradients"].get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
    for name, module in original.named_modules():
        module.training = state["switches"].get(f"{name}.training", module.training)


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
            if not getattr(plugin.target, "state_optional", False):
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
