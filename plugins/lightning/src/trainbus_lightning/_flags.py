"""The checks of the trainer's flags."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import trainbus as tb
from trainbus import options
from trainbus_lightning._library import unsupported

# Each flag has the value at which Lightning does nothing, and the advice for any other value.
_UNSUPPORTED: dict[str, tuple[object, str]] = {
    "overfit_batches": (0, "Use `limit_train_batches` on a loader that does not shuffle."),
    "profiler": (None, "Pass `trainbus_speed.Profile()` in `plugins=`."),
    "barebones": (False, "Pass logger=False, and switch off the `enable_*` flags."),
    "model_registry": (None, "Upload the checkpoint from a callback."),
}


def refuse_others(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        if name not in _UNSUPPORTED:
            raise unsupported(f"The flag `{name}`", "Lightning 2 has none of that name either.")
        idle, advice = _UNSUPPORTED[name]
        if value is not None and value != idle:
            raise unsupported(f"{name}={value!r}", advice)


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
    raise tb.ConfigurationError(
        f"{name}={value!r} is not allowed. Give a number of batches, or a fraction from 0.0 to 1.0."
    )


def validation_interval(interval: Any, every_n_epoch: int | None) -> int | float:
    if interval is not None and not isinstance(interval, Real):
        raise unsupported(
            f"val_check_interval={interval!r}", "Give a number of batches, or a fraction."
        )
    if every_n_epoch is None and isinstance(interval, float):
        raise tb.ConfigurationError(
            f"val_check_interval={interval} is a fraction of an epoch, but with "
            "check_val_every_n_epoch=None it counts batches across epochs. Give a whole number."
        )
    checked = count_or_fraction("val_check_interval", interval)
    return count("val_check_interval", checked, 1) if isinstance(checked, int) else checked


def check_clipping(value: Any, algorithm: Any) -> None:
    amount = int(value) if isinstance(value, bool) else value  # Lightning takes False for 0.
    options.number(least=0, optional=True).check(amount, "gradient_clip_val")
    name = algorithm.lower() if isinstance(algorithm, str) else algorithm
    options.choice("norm", "value", None).check(name, "gradient_clip_algorithm")
