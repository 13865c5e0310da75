"""Warnings for a plugin's declarations that are misspelt, and would be ignored."""

import difflib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from trainbus._bus.plugin import Plugin
from trainbus._traits import PLAIN, Traits


def _items(value: object) -> Iterable[object]:
    return value if isinstance(value, (list, tuple, set, frozenset)) else [value]


def _is_names(value: object) -> bool:
    return all(isinstance(item, str) for item in _items(value))


def _is_object(value: object) -> bool:
    return not (value is None or inspect.isroutine(value) or isinstance(value, (int, float)))


# An attribute is taken for a misspelt declaration only if its value would suit that declaration.
_DECLARATIONS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("before", "after", "requires"), _is_names),
    **dict.fromkeys(("hookspecs", "companions"), _is_object),
    **dict.fromkeys(("state_dict", "load_state_dict", "migrate_state", "fork"), callable),
    **dict.fromkeys(PLAIN, lambda value: value is True),
    "state_version": lambda value: type(value) is int,
    "traits": lambda value: isinstance(value, Traits),
}
_OTHER_NAMES = {
    "run_before": "before",
    "runs_before": "before",
    "run_after": "after",
    "runs_after": "after",
    "depends_on": "requires",
    "dependencies": "requires",
    "requirements": "requires",
}


def check_declarations(plugin: Plugin) -> None:
    """Warn of each attribute that looks like a declaration but has no effect."""
    target = plugin.target
    for name in dir(target):
        if name.startswith("_"):
            continue
        value = inspect.getattr_static(target, name, None)
        if inspect.ismemberdescriptor(value):  # This is a slot, and reading it runs no code.
            value = getattr(target, name, None)
        if advice := _advice(target, name, value):
            warnings.warn(f"`{name}` of the plugin {plugin.name!r} {advice}", stacklevel=4)


def _advice(target: object, name: str, value: object) -> str | None:
    if name in _DECLARATIONS:
        return None if isinstance(value, property) else _wrong_value(name, value)
    meant = "traits" if isinstance(value, Traits) else _meant(name)
    if meant is None or not _DECLARATIONS[meant](value) or _is_option(target, name):
        return None
    if hasattr(type(target), meant) or meant in getattr(target, "__dict__", ()):
        return None
    return f"is no declaration, and is ignored. Did you mean `{meant}`? If not, start it with `_`."


def _wrong_value(name: str, value: object) -> str | None:
    if name in ("before", "after", "requires") and any(map(inspect.isclass, _items(value))):
        return 'holds a class, which is ignored. Give the plugin\'s name, as in "optim".'
    if name == "companions" and inspect.isroutine(value):
        return "is a method, which is never called. Make it a list, or a property."
    if name == "traits" and isinstance(value, (dict, list, tuple, set)):
        known = attrs.fields_dict(Traits)
        if any(isinstance(item, str) and item in known for item in value):
            return "is no `trainbus.Traits`, and is ignored. Write `traits = trainbus.Traits(...)`."
    return None


@functools.lru_cache(maxsize=1024)
def _meant(name: str) -> str | None:
    close = difflib.get_close_matches(name.lower(), _DECLARATIONS, n=1, cutoff=0.82)
    return _OTHER_NAMES.get(name) or next(iter(close), None)


def _is_option(target: object, name: str) -> bool:
    """Return whether the plugin's constructor takes `name`, which makes it the plugin's own."""
    code = getattr(type(target).__init__, "__code__", None)
    return (
        code is not None and name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    )
