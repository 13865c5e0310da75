"""Plain data, which a YAML file can hold, and whether two values are the same."""

import contextlib
import datetime
import enum
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainbus_config._hints import is_record
from trainbus_config._scalars import Bracketed, Unquoted
from trainbus_config._signatures import EMPTY, imported, path_of, signature_of, without_imports


class NoPlainFormError(Exception):
    """The value is an object that no config can spell."""


def plain(value: Any) -> Any:
    """Return the data that stands for a Python value in a config."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Bracketed) and value.items is not None:
        return plain(value.items)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, (os.PathLike, datetime.date, datetime.timedelta, torch.dtype)):
        return str(value)
    own_class: Any = type(value)
    if is_record(own_class):
        names = signature_of(own_class).parameters
        return {name: plain(getattr(value, name, EMPTY)) for name in names}
    if isinstance(value, Mapping) and not any(isinstance(key, tuple) for key in value):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, set, frozenset)):
        items = list(map(plain, value))
        return items if isinstance(value, (list, tuple)) else sorted(items, key=repr)
    if value is None:
        return None
    if value is EMPTY or (path := path_of(value)) is None:
        raise NoPlainFormError
    return path


def as_typed(data: Any) -> Any:
    """Return plain data as reading it from a file would."""
    if isinstance(data, dict):
        return {
            as_typed(k) if k is not None else Unquoted("null"): as_typed(v) for k, v in data.items()
        }
    if isinstance(data, list):
        return list(map(as_typed, data))
    if isinstance(data, float) and not math.isfinite(data):
        return Unquoted(str(data).replace("inf", ".inf").replace("nan", ".nan"))
    return data if isinstance(data, str | None) else Unquoted(data)


def same(one: Any, other: Any) -> bool:
    """Return whether two values are equal in type and content. A tuple counts as a list."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(map(same, one, other))
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, torch.Tensor):
        return torch.equal(one.cpu(), other.cpu())
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, str) and one != other:
        with contextlib.suppress(ImportError), without_imports():  # A class has several names.
            return callable(found := imported(one)) and found is imported(other)
    return bool(one == other) or (isinstance(one, float) and math.isnan(one) and math.isnan(other))
