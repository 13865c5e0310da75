"""Checks for a plugin's options, which raise a `ConfigurationError` that says what to give.

Each function returns a `Rule`. A rule is an attrs validator, and can also check a value directly::

    every: int = attrs.field(default=10, validator=options.count(least=1))
    options.flag().check(shard, "shard", of="DDP")

With `optional=True` a rule also accepts None.
"""

import difflib
import math
import os
import re
import warnings
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, TypeVar

import attrs

from trainbus._errors import ConfigurationError

__all__ = [
    "Rule", "choice", "count", "flag", "not_logged", "number", "path", "required_mode", "text",
    "usual_mode", "warn_if_backwards",
]  # fmt: skip

T = TypeVar("T")

_MODES_BY_WORD = {
    word: mode
    for mode, words in {
        "min": "bce bpb bpc cer err error fid loss lpips mae mape mse nll perplexity ppl rmse wer",
        "max": "acc accuracy auc auprc auroc bleu dice f1 iou map mcc miou mrr ndcg precision psnr "
        "r2 recall reward rouge rouge1 rouge2 rougel ssim",
    }.items()
    for word in words.split()
}
# Any other word after "loss" or "accuracy" may turn it round, as in "accuracy_drop".
_NEUTRAL = re.compile(
    r"(top|k|at)?\d*|val|valid|validation|dev|eval|test|train|epoch|step|mean|avg|total|ema|score|"
    r"rate|macro|micro|weighted|dataloader|idx"
)
_NEGATED = re.compile(r"(?<![a-z])(neg(at\w+)?|minus|inv(erse|erted)?)(?![a-z])|(^|\b1 ?)-")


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


def usual_mode(metric: str, higher_is_better: bool | None = None) -> str | None:
    """Return "min" or "max" for the better direction of a metric, or None if that is in doubt.

    Args:
        metric: The metric's name. It decides if it ends in a known word, as "val_loss" does.
        higher_is_better: What the metric's torchmetrics object says. That comes before the name.
    """
    if higher_is_better is not None:
        return "max" if higher_is_better else "min"
    name = re.sub(r"((?<=[a-z]{2})|(?<=\d))(?=[A-Z][a-z\d])", "_", metric).lower()
    words = [word for word in re.findall(r"[^\W_]+", name) if not _NEUTRAL.fullmatch(word)]
    return _MODES_BY_WORD.get(words[-1]) if words and not _NEGATED.search(name) else None


def required_mode(metric: str, higher_is_better: bool | None = None, *, of: str) -> str:
    """Return `usual_mode`'s answer, or raise a `ConfigurationError` that asks `of` for `mode`."""
    if (mode := usual_mode(metric, higher_is_better)) is None:
        raise ConfigurationError(
            f"{of} cannot tell whether a higher or a lower {metric!r} is better. Give it "
            'mode="max" or mode="min".'
        )
    return mode


def not_logged(monitor: str | None, metrics: Collection[str], *, of: str) -> ConfigurationError:
    """Return the error for a metric that `of` monitors, and that is not among `metrics`."""
    close = difflib.get_close_matches(monitor or "", metrics, 1)
    listed = f"{sorted(metrics)[:30] or 'none'}" + " and more" * (len(metrics) > 30)
    return ConfigurationError(
        f"{of} monitors {monitor!r}, which has not been logged. "
        + "".join(f"Did you mean {name!r}? " for name in close)
        + f"The metrics are: {listed}. Log it, or monitor one of those."
    )


def warn_if_backwards(monitor: str | None, mode: str | None, *, of: str) -> None:
    """Warn if a metric such as an accuracy is minimized, which is seldom meant."""
    if monitor and mode == "min" and usual_mode(monitor) == "max":
        warnings.warn(
            f"{of} takes the lowest {monitor!r} for the best. If higher is better, give "
            'mode="max".',
            stacklevel=4,
        )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
