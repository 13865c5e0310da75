"""What a run was set up with, and how it ended, as plain data with no credential in it."""

import argparse
import dataclasses
import datetime
import enum
import inspect
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import torch

import trainbus as tb
from trainbus import settings
from trainbus.inspection import is_at_limit
from trainbus.storage import URL
from trainbus_report import hookspecs

_LIMITS = ("max_epochs", "max_steps", "validate_every", "limit_train_batches", "limit_val_batches")
_SHOWN_AS_TEXT = (os.PathLike, URL, torch.dtype, torch.device, datetime.timedelta, datetime.date)
_MOST_ITEMS, _MOST_DEPTH = 200, 8
_ABSENT = object()


def settings_of(trainer: tb.Trainer) -> dict[str, Any]:
    return dict(settings.without_credentials(raw_settings(trainer)))


def raw_settings(trainer: tb.Trainer) -> dict[str, Any]:
    """Return the settings with their credentials, so that copies of those can be recognized."""
    given = settings.hyperparameters_of(trainer.model)
    for extra in hookspecs.of(trainer).extra_hyperparameters():
        given |= extra
    return {
        "hyperparameters": {
            str(name): plain(value) for name, value in given.items() if str(name)[:1] != "_"
        },
        "limits": {name: plain(getattr(trainer, name)) for name in _LIMITS},
        "plugins": {
            name: _options_of(plugin)
            for name, plugin in trainer.plugins.items()
            if not tb.Traits.of(plugin).essential
        },
        "seed": torch.initial_seed(),
    }


def flat_settings(described: Mapping[str, Any]) -> dict[str, Any]:
    """Return each setting under one dotted name. An active plugin's own name has True."""
    own = {f"trainer.{name}": value for name, value in described["limits"].items()}
    for name, options in described["plugins"].items():
        own |= {f"plugins.{name}": True} | _dotted(options, f"plugins.{name}.")
    hyperparameters = _dotted(described["hyperparameters"], "")
    seed = "trainer.seed" if "seed" in hyperparameters else "seed"
    return hyperparameters | {seed: described["seed"]} | own


def status_of(trainer: tb.Trainer, stage: str, error: BaseException | None) -> str:
    if type(error).__name__ == "TrialPruned":
        return "pruned"
    if isinstance(error, Exception):
        return "failed"
    if error is None and (
        stage != "fit" or (is_at_limit(trainer) and not trainer.progress.unfinished)
    ):
        return "finished"
    return "interrupted" if error is not None or trainer.interrupted else "stopped"


def plain(value: Any, depth: int = 0) -> Any:
    """Return `value` as JSON can hold it. Any other object gives only the name of its class.

    A `repr` is never used, since it may show a password, or an address that differs in each run.
    """
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, (str, *_SHOWN_AS_TEXT)):
        return str(value)
    if inspect.isclass(value) or inspect.isroutine(value):
        return _name_of(value)
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        small = math.prod(value.shape) <= _MOST_ITEMS and not getattr(value, "is_meta", False)
        return plain(value.tolist()) if small else f"{_name_of(type(value))}{list(value.shape)}"
    parts = _parts_of(value)
    if parts is None or len(parts) > _MOST_ITEMS or depth > _MOST_DEPTH:
        return _name_of(type(value))
    if isinstance(parts, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in parts.items()}
    return [plain(item, depth + 1) for item in parts]


def _parts_of(value: Any) -> Any:
    if isinstance(value, (argparse.Namespace, SimpleNamespace)):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    if isinstance(value, (bytes, bytearray)) or value is os.environ:
        return None
    return value if isinstance(value, (Mapping, Sequence)) else None


def _name_of(named: Any) -> str:
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"


def _options_of(plugin: object) -> dict[str, Any]:
    """Return those of the constructor's arguments that the plugin keeps under their names.

    A plugin may add to them, or replace some, with a dict `recorded_options`.
    """
    if inspect.ismodule(plugin):
        return {}
    found: dict[str, Any] = {}
    for name, parameter in list(inspect.signature(type(plugin).__init__).parameters.items())[1:]:
        private = getattr(plugin, f"_{name}", None)
        value = getattr(plugin, name, private if isinstance(private, (str, Real)) else _ABSENT)
        if parameter.kind is parameter.VAR_KEYWORD and isinstance(value, Mapping):
            found |= plain(value)
        elif value is not _ABSENT and name not in ("name", "hyperparameters"):
            found[name] = plain(value)
    found.update(plain(getattr(plugin, "recorded_options", {})))
    return found


def _dotted(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= _dotted(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
