"""Decorators that mark hook specifications and implementations."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, overload

import pluggy

from trainbus import options

PROJECT = "trainbus"
KIND = "trainbus_kind"
TIER = "trainbus_tier"
PROVIDES = "trainbus_provides"
ONLY_FOR = "trainbus_only_for"

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["event", "action", "chain"]
Tier = Literal["model", "everyday", "advanced", "engine"]
TIERS: dict[Tier, str] = {
    "model": "what a model defines",
    "everyday": "what most plugins need",
    "advanced": "for changing how a step, an evaluation or a resume works",
    "engine": "for distributed strategies, compilers and metric collectors. They are provisional",
}

hookimpl = pluggy.HookimplMarker(PROJECT)


@overload
def provides(function: F, /) -> F: ...
@overload
def provides(*, default: bool = False) -> Callable[[F], F]: ...
def provides(function: F | None = None, /, *, default: bool = False) -> F | Callable[[F], F]:
    """Mark a plugin's method as the one that does an action's work. Use it as a decorator.

    Args:
        function: The method, which is named after the action.
        default: Whether it yields to the model's method and to any other plugin's provider.
    """

    def mark(function: F) -> F:
        setattr(getattr(function, "__func__", function), PROVIDES, {"default": default})
        return function

    return mark if function is None else mark(function)


def only_for(*hooks: str) -> Callable[[F], F]:
    """Mark a plugin's method as needed only while someone implements one of `hooks`.

    At other times the trainer leaves it out, so that it costs nothing.
    """

    def mark(function: F) -> F:
        setattr(function, ONLY_FOR, frozenset(hooks))
        return function

    return mark


@overload
def hookspec(function: F, /) -> F: ...
@overload
def hookspec(*, kind: Kind = "event", tier: Tier = "advanced") -> Callable[[F], F]: ...
def hookspec(
    function: F | None = None, /, *, kind: Kind = "event", tier: Tier = "advanced"
) -> F | Callable[[F], F]:
    """Declare a hook. Use it as a decorator, with or without options.

    Args:
        function: A function whose name, arguments and docstring are those of the hook.
        kind: An "event" calls every listener and returns their results that are not None. An
            "action" returns what its one provider returns. A "chain" passes its first argument
            through each implementation in turn.
        tier: Who the hook is for: "model", "everyday", "advanced" or "engine". It only groups the
            hooks in `trainbus hooks`.
    """
    options.choice(*get_args(Kind)).check(kind, "kind")
    options.choice(*TIERS).check(tier, "tier")

    def mark(function: F) -> F:
        setattr(function, KIND, kind)
        setattr(function, TIER, tier)
        return pluggy.HookspecMarker(PROJECT)(function)

    return mark if function is None else mark(function)
