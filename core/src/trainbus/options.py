"""Checks for a plugin's options, which raise a `ConfigurationError` that says what to give.

Each function returns a `Rule`. A rule is an attrs validator, and can also check a value directly::

    every: int = attrs.field(default=10, validator=options.count(least=1))
    options.flag().check(shard, "shard", of="DDP")

With `optional=True` a rule also accepts None.
"""

import math
import os
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypeVar

import attrs

from trainbus._errors import ConfigurationError

__all__ = ["Rule", "choice", "count", "flag", "number", "path", "text"]

T = TypeVar("T")


@attrs.frozen
class Rule:
    """Accepts the values for which `accepts` is true. `wanted` completes the sentence "Give"."""

    accepts: Callable[[Any], object]
    wanted: str
    optional: bool = False

    def check(self, value: T, name: str, *, of: str | None = None) -> T:
        """Return `value` if it is accepted. `of` names the class or function that got it."""
        if (value is None and self.optional) or self.accepts(value):
            return value
        given = f"{name}={value!r}" if of is None else f"{of}({name}={value!r})"
        or_none = ", or None" if self.optional else ""
        raise ConfigurationError(f"{given} is not allowed. Give {self.wanted}{or_none}.")

    def __call__(self, owner: object, field: "attrs.Attribute[Any]", value: object) -> None:
        self.check(value, field.name, of=type(owner).__name__)


def count(*, least: int = 0, optional: bool = False) -> Rule:
    """Accept a whole number that is `least` or more."""
    return Rule(
        lambda value: _is_number(value) and isinstance(value, Integral) and int(value) >= least,
        f"a whole number, {least} or more",
        optional,
    )


def number(
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    optional: bool = False,
) -> Rule:
    """Accept a number within the bounds that are given. NaN is never accepted."""

    def accepts(value: Any) -> bool:
        return (
            _is_number(value)
            and (least is None or value >= least)
            and (above is None or value > above)
            and (below is None or value < below)
        )

    bounds = {f"of {least} or more": least, f"above {above}": above, f"below {below}": below}
    words = " and ".join(phrase for phrase, bound in bounds.items() if bound is not None)
    return Rule(accepts, f"a number {words}".strip(), optional)


def flag() -> Rule:
    """Accept True or False, also as 1, 0, None or a numpy value, but no text such as "false"."""
    return Rule(lambda v: getattr(v, "ndim", 0) == 0 and v in (True, False, None), "True or False")


def choice(*choices: object) -> Rule:
    """Accept one of `choices`."""
    return Rule(lambda v: getattr(v, "ndim", 0) == 0 and v in choices, f"one of {choices}")


def text(*, optional: bool = False) -> Rule:
    """Accept a string that is not empty, such as a metric's name."""
    return Rule(lambda value: isinstance(value, str) and value, "a name as a string", optional)


def path(*, optional: bool = False, urls: bool = False) -> Rule:
    """Accept a path as a string or a `Path`. A URL is refused, except with `urls=True`."""
    if urls:
        return Rule(lambda v: isinstance(v, (str, os.PathLike)), "a path or a URL", optional)
    return Rule(
        lambda value: isinstance(value, (str, os.PathLike)) and "://" not in str(value),
        "a path on a mounted disk",
        optional,
    )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
