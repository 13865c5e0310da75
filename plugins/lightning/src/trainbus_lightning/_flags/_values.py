"""The checks of the trainer's flags."""

import datetime
import functools
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from trainbus import options
from trainbus_lightning._errors import as_refusals, refusal, unsupported
from trainbus_lightning._library import find_library

Constructor = TypeVar("Constructor", bound=Callable[..., None])

_DURATION = re.compile(r"(\d+):(\d+):(\d+):(\d+)")


def with_environment(constructor: Constructor) -> Constructor:
    """Let a variable such as PL_TRAINER_MAX_EPOCHS stand in for a flag that is left out."""

    @functools.wraps(constructor)
    def construct(self: Any, *arguments: Any, **flags: Any) -> None:
        read = find_library().get("utilities.argparse._parse_env_variables")
        with as_refusals():
            constructor(self, *arguments, **vars(read(type(self))) | flags)

    return cast("Constructor", construct)


def refuse_others(flags: Mapping[str, Any], model_registry: str | None) -> None:
    for name in flags:
        raise unsupported(
            f"The flag `{name}`", "Lightning 2 has none of that name either.", TypeError
        )
    if model_registry:
        raise unsupported(
            f"model_registry={model_registry!r}", "Upload the checkpoint from a callback."
        )


def check_barebones(**flags: Any) -> None:
    for name, value in flags.items():
        if value:
            raise refusal(
                f"barebones=True turns off all that costs time, but {name}={value!r:.80} is given "
                "too. Remove one."
            )


def count(name: str, value: Any, least: int, default: int | None = None) -> Any:
    """Return a whole number, or `default` for None. As in Lightning, `1e4` is a whole number."""
    if value is None:
        return default
    if isinstance(value, Real) and not isinstance(value, Integral) and not value % 1:
        value = int(float(value))
    return int(options.count(least=least).check(value, name))


def count_or_fraction(name: str, value: Any) -> int | float:
    """Return a number of batches as an int, or a fraction of them as a float."""
    if value is None:
        return 1.0
    if isinstance(value, Real) and not isinstance(value, Integral) and 0 <= float(value) <= 1:
        return float(value)
    if isinstance(value, Real) and float(value) >= 0 and not value % 1:
        return int(float(value))
    raise refusal(
        f"{name}={value!r} is not allowed. Give a number of batches, or a fraction from 0.0 to 1.0."
    )


def validation_interval(
    interval: Any, every_n_epoch: int | None
) -> int | float | datetime.timedelta:
    if interval is not None and not isinstance(interval, Real):
        return _duration(interval)
    if every_n_epoch is None and isinstance(interval, float):
        raise refusal(
            f"val_check_interval={interval} is a fraction of an epoch, but with "
            "check_val_every_n_epoch=None it counts batches across epochs. Give a whole number."
        )
    checked = count_or_fraction("val_check_interval", interval)
    return count("val_check_interval", checked, 1) if isinstance(checked, int) else checked


def _duration(given: Any) -> datetime.timedelta:
    if isinstance(given, datetime.timedelta):
        return given
    parts = given
    if isinstance(given, str) and (match := _DURATION.fullmatch(given.strip())):
        parts = dict(
            zip(("days", "hours", "minutes", "seconds"), map(int, match.groups()), strict=True)
        )
    try:
        return datetime.timedelta(**parts)
    except TypeError:
        raise refusal(
            f"val_check_interval={given!r} is not allowed. Give a number of batches, a fraction, "
            'or a time: "DD:HH:MM:SS", a timedelta, or a dict of its arguments.'
        ) from None


def check_clipping(value: Any, algorithm: Any) -> None:
    if not (value is None or isinstance(value, Real)):
        raise refusal(f"gradient_clip_val={value!r} is no number. Give one.", TypeError)
    amount = int(value) if isinstance(value, bool) else value  # Lightning takes False for 0.
    options.number(least=0, optional=True).check(amount, "gradient_clip_val")
    name = algorithm.lower() if isinstance(algorithm, str) else algorithm
    options.choice("norm", "value", None).check(name, "gradient_clip_algorithm")
