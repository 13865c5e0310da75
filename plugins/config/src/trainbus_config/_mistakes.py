"""Saying what is wrong with a key or a value."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import trainbus as tb
from trainbus.settings import without_credentials
from trainbus_config import _plain
from trainbus_config._scalars import Unquoted


class MismatchError(tb.ConfigurationError):
    """The value does not suit one type. It may suit another of a union."""


class WrongTypeError(MismatchError):
    """The value is not even of the right kind, so there is nothing more particular to say."""


def shown(given: Any, key: str) -> str:
    """Return a value for a message, short and without credentials."""
    hidden = without_credentials(_plain.plain(given), key)
    text = "null" if given is None else f"{hidden}" if isinstance(given, Unquoted) else repr(hidden)
    return text if len(text) <= 60 else f"{text:.57}..."


def refuse_unknown(given: Iterable[str], known: Collection[str], prefix: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name[:100], known, 1)
            advice = f"Did you mean {close[0]!r}?" if close else f"There are: {sorted(known)}."
            raise MismatchError(f"The key `{prefix}{name:.100}` is unknown. {advice}")


def section(config: Mapping[str, Any], key: str, prefix: str = "") -> dict[str, Any]:
    """Return the mapping under `key`, which may be missing."""
    found = config.get(key)
    if not isinstance(found, dict | None):
        raise MismatchError(
            f"`{prefix}{key}` is {shown(found, key)}. Give a mapping from names to values, as in "
            f"`{key}: {{name: ...}}`."
        )
    return found or {}
