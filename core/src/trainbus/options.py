"""Checks for a plugin's options, which raise a `ConfigurationError` that says what to give.

Each function returns a `Rule`. A rule is an attrs validator, and can also check a value directly::

    every: int = attrs.field(default=10, validator=options.count(least=1))
    options.flag().check(shard, "shard", of="DDP")

With `optional=True` a rule also accepts None.
"""

import math
import os
import re
import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypeVar

import attrs

from trainbus._errors import ConfigurationError

__all__ = [
    "Rule",
    "choice",
    "count",
    "flag",
    "number",
    "path",
    "text",
    "usual_mode",
    "warn_if_backwards",
]

T = TypeVar("T")

_MODES_BY_WORD = {
    "min": {"loss", "error", "perplexity", "ppl", "mse", "mae", "rmse", "nll", "wer", "cer"},
    "max": {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "iou", "dice", "bleu"},
}


@attrs.frozen
class Rule:
    """A check of one option. Use it as an attrs validator, or call `check`.

    Args:
        accepts: A function that returns whether a value is allowed.
        wanted: What is allowed, such as "a function of the batch". The error reads "Give" and then
            these words.
        optional: Whether None is accepted too.
    """

    accepts: Callable[[Any], object]
    wanted: str
    optional: bool = False

    def check(self, value: T, name: str, *, of: str | None = None) -> T:
        """Return `value` if it is accepted, and otherwise raise `ConfigurationError`.

        Args:
            value: What the user gave.
            name: The option's name, for the error message.
            of: The name of the class or function that has the option, for the error message.
        """
        if (value is None and self.optional) or self.accepts(value):
            return value
        given = f"{name}={value!r}" if of is None else f"{of}({name}={value!r})"
        or_none = ", or None" if self.optional else ""
        raise ConfigurationError(f"{given} is not allowed. Give {self.wanted}{or_none}.")

    def __call__(self, owner: object, field: "attrs.Attribute[Any]", value: object) -> None:
        self.check(value, field.name, of=type(owner).__name__)


def count(*, least: int = 0, optional: bool = False) -> Rule:
    """Accept a whole number.

    Args:
        least: The smallest number that is accepted.
        optional: Whether None is accepted too.
    """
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
    """Accept a number within the bounds that are given. NaN is never accepted.

    Args:
        least: The number must be this or more.
        above: The number must be more than this.
        below: The number must be less than this.
        optional: Whether None is accepted too.
    """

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
    """Accept a string that is not empty, such as a metric's name.

    Args:
        optional: Whether None is accepted too.
    """
    return Rule(lambda value: isinstance(value, str) and value, "a name as a string", optional)


def path(*, optional: bool = False, urls: bool = False) -> Rule:
    """Accept a path, as a string or a `Path`.

    Args:
        optional: Whether None is accepted too.
        urls: Whether a URL such as `s3://bucket/run` is accepted too.
    """
    if urls:
        return Rule(lambda v: isinstance(v, (str, os.PathLike)), "a path or a URL", optional)
    return Rule(
        lambda value: isinstance(value, (str, os.PathLike)) and "://" not in str(value),
        "a path on a mounted disk",
        optional,
    )


def usual_mode(metric: str) -> str | None:
    """Return "min" or "max" if the metric's name says which is better, as "val_loss" does."""
    words = set(re.findall("[a-z0-9]+", metric.lower()))
    return next((mode for mode, known in _MODES_BY_WORD.items() if words & known), None)


def warn_if_backwards(monitor: str | None, mode: str, *, of: str) -> None:
    """Warn if a metric such as an accuracy is minimized, since `mode="max"` is easily forgotten."""
    if monitor and mode == "min" and usual_mode(monitor) == "max":
        warnings.warn(
            f"{of} takes the lowest {monitor!r} for the best. If higher is better, give "
            'mode="max".',
            stacklevel=4,
        )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
