"""Decorators that mark hook specifications and implementations."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, overload

import pluggy

from trainbus._errors import ConfigurationError

PROJECT = "trainbus"
KIND = "trainbus_kind"
PROVIDES = "trainbus_provides"

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["event", "action", "chain"]

hookimpl = pluggy.HookimplMarker(PROJECT)


@overload
def provides(function: F, /) -> F: ...
@overload
def provides(*, default: bool = False) -> Callable[[F], F]: ...
def provides(function: F | None = None, /, *, default: bool = False) -> F | Callable[[F], F]:
    """Mark a plugin's method as the one that does an action's work.

    A `default` provider yields to the model's method and to any other plugin's provider.
    """

    def mark(function: F) -> F:
        setattr(getattr(function, "__func__", function), PROVIDES, {"default": default})
        return function

    return mark if function is None else mark(function)


@overload
def hookspec(function: F, /) -> F: ...
@overload
def hookspec(*, kind: Kind = "event") -> Callable[[F], F]: ...
def hookspec(function: F | None = None, /, *, kind: Kind = "event") -> F | Callable[[F], F]:
    """Declare a hook.

    An `event` calls every listener and returns their results that are not None. An `action`
    returns what its one provider returns. A `chain` passes its first argument through each
    implementation in turn.
    """
    if kind not in get_args(Kind):
        raise ConfigurationError(f"kind={kind!r} is unknown. Use one of {get_args(Kind)}.")

    def mark(function: F) -> F:
        setattr(function, KIND, kind)
        return pluggy.HookspecMarker(PROJECT)(function)

    return mark if function is None else mark(function)
