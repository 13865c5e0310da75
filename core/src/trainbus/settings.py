"""A model's hyperparameters, and keeping credentials out of what is written about a run."""

import argparse
import os
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from trainbus.inspection import uncompiled

__all__ = [
    "arguments_of", "hyperparameters_of", "is_credential", "remember_arguments",
    "without_credentials",
]  # fmt: skip

_ARGUMENTS = "_constructor_arguments"
_HIDDEN = "***"
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credentials?|(^|[^a-z])auth(orization)?)($|[^a-z])"
    r"|(api|access|private|secret|account)[_-]?key"
    r"|(?<!(pad|eos|bos|unk|sep|cls|ask|end|art|top)[_-])token$"  # A tokenizer's are no secret.
)
# In Azure's URLs, such as abfss://container@account, the name before the "@" is part of the place.
_NOT_AZURE = "".join(f"(?<!{scheme}://)" for scheme in ("abfs", "abfss", "az", "wasb", "wasbs"))
_URL = re.compile(
    rf"(?<=://)(?:[^/:\s]*:(?!\d+(?:/|\s|$))\S*@|{_NOT_AZURE}[^/\s]*@)?([^?\s]*)(?:\?\S*)?"
)
_NO_SECRET = re.compile(r"|<.*>|\[[A-Z]+\]")  # That is how a tokenizer's special tokens look.
_LEAST_SECRET_LENGTH = 8  # A shorter value of a variable, such as "1", would match ordinary text.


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


def is_credential(name: str) -> bool:
    """Return whether an option of this name, such as `api_key` or `hf_token`, holds a secret."""
    return _SECRET_NAME.search(name.lower()) is not None


def without_credentials(value: Any, name: str = "") -> Any:
    """Return `value` with the secrets taken out of its strings, also inside lists and dicts.

    A string under a name that `is_credential` becomes "***", and so does any copy of such an
    environment variable's value. A URL loses its user name, its password and its query.
    """
    secrets = [
        text
        for variable, text in os.environ.items()
        if len(text) >= _LEAST_SECRET_LENGTH and is_credential(variable) and text[0] != "/"
    ]

    def cleaned(item: Any, secret: bool) -> Any:
        if type(item) is str:
            for text in secrets:
                item = item.replace(text, _HIDDEN)
            return _HIDDEN if secret and not _NO_SECRET.fullmatch(item) else _URL.sub(r"\1", item)
        if type(item) in (list, tuple):
            return type(item)(cleaned(part, secret) for part in item)
        if type(item) is dict:
            return {k: cleaned(v, secret or is_credential(str(k))) for k, v in item.items()}
        return item

    return cleaned(value, is_credential(name))
