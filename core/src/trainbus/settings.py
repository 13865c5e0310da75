"""A model's hyperparameters, and keeping credentials out of what is written about a run."""

import argparse
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from trainbus._api.hyperparameters import arguments_of, remember_arguments
from trainbus.inspection import uncompiled
from trainbus_helpers.credentials import is_credential, without_credentials

__all__ = [
    "arguments_of", "hyperparameters_of", "is_credential", "remember_arguments",
    "without_credentials",
]  # fmt: skip


def hyperparameters_of(model: object) -> dict[str, Any]:
    """Return the constructor's arguments, and over them the model's `hparams` as they are now."""
    own = getattr(uncompiled(model), "hparams", None)
    if isinstance(own, (argparse.Namespace, SimpleNamespace)):
        own = vars(own)
    return {**(arguments_of(model) or {}), **(own if isinstance(own, Mapping) else {})}
