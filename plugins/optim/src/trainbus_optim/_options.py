"""Validators for plugin options."""

import math
from numbers import Integral, Real
from typing import Any

import trainbus as tb


def positive(owner: object, field: Any, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= math.inf:
        raise tb.ConfigurationError(
            f"{type(owner).__name__}({field.name}={value!r}) is not allowed. Give a number above 0."
        )


def whole(owner: object, field: Any, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise tb.ConfigurationError(
            f"{type(owner).__name__}({field.name}={value!r}) is not allowed. Give a whole number, "
            "0 or more."
        )
