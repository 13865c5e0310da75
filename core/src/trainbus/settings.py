"""A model's hyperparameters, and keeping credentials out of what is written about a run."""

import argparse
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from trainbus._credentials import is_credential, without_credentials
from trainbus.inspection import uncompiled

__all__ = [
    "arguments_of", "hyperparameters_of", "is_credential", "remember_arguments",
    "without_credentials",
]  # fmt: skip

_ARGUMENTS = "_constructor_arguments"


def remember_arguments(model: object, arguments: Mapping[str, Any]) -> None:
    """Note the keyword arguments that `model` was built with, for checkpoints and run records."""
    vars(uncompiled(model))[_ARGUMENTS] = dict(arguments)


def arguments_of(model: object) -> dict[str, Any] | None:
    """Return what `remember_arguments` or `save_hyperparameters` noted, or else None."""
    arguments: dict[str, Any] | None = vars(uncompiled(model)).get(_ARGUMENTS)
    return arguments


def hyperparameters_of(model: object) -> dict[str, Any]:
    """Return the constructor's arguments, and over them the model's `hparams` as they are now."""
    own = getattr(uncompiled(model), "hparams", None)
    if isinstance(own, (argparse.Namespace, SimpleNamespace)):
        own = vars(own)
    return {**(arguments_of(model) or {}), **(own if isinstance(own, Mapping) else {})}
