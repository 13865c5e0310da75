"""Keeping credentials out of a saved config, and asking for them when it runs again."""

from typing import Any

import trainbus as tb
from trainbus.settings import without_credentials

REMOVED = "*** removed"


def is_removed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(REMOVED)


def marked(data: Any) -> Any:
    """Return `data` without its credentials, and with each changed value marked as unfit to run."""
    return _marked(data, without_credentials(data))


def _marked(value: Any, cleaned: Any) -> Any:
    if type(value) is type(cleaned):
        if isinstance(value, dict) and list(value) == list(cleaned):
            return dict(zip(value, map(_marked, value.values(), cleaned.values()), strict=True))
        if isinstance(value, list) and len(value) == len(cleaned):
            return list(map(_marked, value, cleaned))
        if repr(value) == repr(cleaned):  # Unlike `==`, this holds for NaN.
            return value
    return f"{REMOVED}: {cleaned}".removesuffix(": ***") if isinstance(cleaned, str) else REMOVED


def refuse_removed(value: Any, key: str = "") -> None:
    """Refuse a config that has lost a credential, and name the option that gives it again."""
    if isinstance(value, dict) and not any("." in name or "=" in name for name in value):
        for name, item in value.items():
            refuse_removed(item, f"{key}.{name}" if key else name)
    elif _has_removed(value):
        raise tb.ConfigurationError(
            f"`{key}` may have held a credential, so it was not saved. Give it again, as "
            f"--{key}=VALUE."
        )


def _has_removed(value: Any) -> bool:
    if isinstance(value, (dict, list)):
        return any(map(_has_removed, value.values() if isinstance(value, dict) else value))
    return is_removed(value)


def filled_in(saved: Any, given: Any) -> Any:
    """Return `saved`, with what `given` has in the place of each removed value."""
    if isinstance(saved, dict) and isinstance(given, dict):
        return {key: filled_in(item, given.get(key)) for key, item in saved.items()}
    if isinstance(saved, list) and isinstance(given, list) and len(saved) == len(given):
        return list(map(filled_in, saved, given))
    return given if is_removed(saved) else saved
