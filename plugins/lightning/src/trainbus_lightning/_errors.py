"""Errors that code written for trainbus and code written for Lightning can both catch."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import trainbus as tb

_EXCEPTION_MODULES = (
    "lightning.fabric.utilities.exceptions",
    "lightning_fabric.utilities.exceptions",
)


def refusal(message: str, *also: type[Exception]) -> tb.ConfigurationError:
    """Return a ConfigurationError that is Lightning's MisconfigurationException too.

    Where Lightning raises one of Python's own exceptions, `also` names it.
    """
    kinds: tuple[type, ...] = also
    return _kind(kinds, _lightning_kinds())(message)


def unsupported(what: str, advice: str, *also: type[Exception]) -> tb.ConfigurationError:
    return refusal(f"{what} is not supported by trainbus_lightning. {advice}", *also)


@contextlib.contextmanager
def as_refusals() -> Iterator[None]:
    """Make the ConfigurationErrors of the core and of other plugins like those of `refusal`."""
    try:
        yield
    except tb.ConfigurationError as error:
        if type(error) is tb.ConfigurationError:
            error.__class__ = _kind((), _lightning_kinds())  # This keeps its traceback and notes.
        raise


def _lightning_kinds() -> tuple[type, ...]:
    modules = filter(None, map(sys.modules.get, _EXCEPTION_MODULES))
    return tuple(module.MisconfigurationException for module in modules)


@functools.cache
def _kind(also: tuple[type, ...], lightning: tuple[type, ...]) -> type[tb.ConfigurationError]:
    def reduce(error: Exception) -> tuple[Any, ...]:
        # A tuning library sends a trial's error to another process, which lacks this class.
        return refusal, (*error.args, *also), vars(error)

    members = {"__module__": "trainbus", "__reduce__": reduce}
    return type("ConfigurationError", (tb.ConfigurationError, *also, *lightning), members)
