"""The checks that come before a run's first batch, so that a mistake costs no training time."""

import warnings
from typing import Any

from torch import nn

from trainbus._bus.bus import Bus
from trainbus._bus.signatures import Implementation
from trainbus._errors import ConfigurationError
from trainbus._state import loaders
from trainbus._state.limits import Limits
from trainbus._state.run_state import RunState
from trainbus._traits import Traits
from trainbus.inspection import is_automatic, uncompiled


def check_fit_arguments(limits: Limits, train: Any, val: loaders.Loaders) -> None:
    if limits.max_epochs is None and limits.max_steps is None and not limits.fast_dev_run:
        raise ConfigurationError("`fit` would never end. Give the trainer max_epochs or max_steps.")
    loaders.check_loader(train, "training")
    if limits.limit_val_batches != 0:
        loaders.check_separate(train, val)
        # If the training batches are loaders too, as in meta-learning, the list is meant.
        if loaders.is_list_of_loaders(val.get(None)) and not loaders.is_list_of_loaders(train):
            raise loaders.list_of_loaders("validation")
    if not val and limits.validate_every is not None:
        warnings.warn("validate_every is set, but `fit` got no validation data.", stacklevel=3)


def check_start(state: RunState, model: object, stage: str) -> None:
    if state.stage is not None:
        raise ConfigurationError(
            f"`{stage}` was called while this trainer is running. From inside a hook, use a "
            f"scratch trainer: `trainer.fork([]).{stage}(...)`."
        )
    if not isinstance(model, nn.Module):
        raise ConfigurationError(
            f"The model must be an instance of `torch.nn.Module`, but it is {model!r:.80}."
        )
    state.limits.check()


def check_unique(bus: Bus) -> None:
    plugins = {plugin.name: plugin.target for plugin in bus.plugins if plugin.kind == "plugin"}
    for plugin in plugins.values():
        if unique := Traits.of(plugin).unique:
            twins = [name for name, other in plugins.items() if isinstance(other, type(plugin))]
            if len(twins) > 1:
                raise ConfigurationError(
                    f"{type(plugin).__name__} is listed twice, as {twins[0]!r} and {twins[1]!r}. "
                    + (unique if isinstance(unique, str) else "List it once.")
                )


def check_training(state: RunState, bus: Bus, train: Any) -> None:
    step = require_provider(state, bus, "training_step")
    if not is_automatic(state.model):
        if "optimizer_idx" in step.arguments:
            raise ConfigurationError(
                "`training_step` asks for `optimizer_idx`, but under manual optimization it runs "
                "once a batch. Remove the argument and use `self.optimizers()`."
            )
    elif require_provider(state, bus, "train_batch").plugin == "core":
        raise ConfigurationError(
            "The model uses automatic optimization, but no active plugin provides it. Install and "
            "enable the `optim` plugin, or set `automatic_optimization = False` on the model."
        )
    check_not_empty(state, {None: train}, "training")


def check_not_empty(state: RunState, named: loaders.Loaders, what: str) -> None:
    for name, loader in named.items():
        # One rank's share may be empty. The loop finds out if all are.
        if state.world_size == 1 and loaders.length(loader) == 0:
            which = "data" if name is None else f"loader {name!r}"
            raise loaders.empty(loader, f"{what} {which}")


def require_provider(state: RunState, bus: Bus, hook: str) -> Implementation:
    if provider := bus.provider(hook):
        return provider
    model = uncompiled(state.model)
    name = type(model).__name__
    advice = f"Define it on a `trainbus.Module`, or use `@trainer.provide({hook!r})`."
    if hasattr(model, hook) and all(plugin.kind != "model" for plugin in bus.plugins):
        advice = f"{name} has that method, but only a subclass of `trainbus.Module` has hooks."
    elif listeners := bus.listeners(hook):
        advice = f"{listeners[0].plugin!r} only listens to it: mark that `@trainbus.provides`."
    raise ConfigurationError(f"Nothing provides `{hook}` for {name}. {advice}")
