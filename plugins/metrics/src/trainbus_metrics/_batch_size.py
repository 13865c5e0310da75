"""How many samples a batch holds."""

import dataclasses
import math
from collections.abc import Mapping
from numbers import Number
from typing import Any

from trainbus_metrics._series import metric_error


def sizes_in(batch: Any) -> set[int]:
    """Return the candidates: the arrays' first dimensions, and the lengths of plain lists."""
    arrays: set[int] = set()
    lists: set[int] = set()
    _collect(batch, arrays, lists)
    return arrays | (lists - {1}) or lists


def _collect(part: Any, arrays: set[int], lists: set[int]) -> None:
    shape = getattr(part, "shape", None)
    if isinstance(shape, tuple):
        (arrays if shape else lists).add(shape[0] if shape else 1)
    elif isinstance(part, (str, Number)):
        lists.add(1)
    elif hasattr(part, "batch_sizes"):  # A PackedSequence's tensors run over time steps.
        arrays.add(int(part.batch_sizes[0]))
    elif isinstance(part, (list, tuple, Mapping)):
        items = part.values() if isinstance(part, Mapping) else part
        if items is part and part and all(isinstance(item, (str, Number)) for item in part):
            lists.add(len(part))
        else:
            for item in items:
                _collect(item, arrays, lists)
    elif dataclasses.is_dataclass(part):
        for field in dataclasses.fields(part):
            _collect(getattr(part, field.name, None), arrays, lists)


def unknown_size(name: str, sizes: set[int]) -> Exception:
    found = f"its parts have the lengths {sorted(sizes)}" if sizes else "it holds no tensor"
    return metric_error(
        name,
        f"is a mean over samples, but the batch's size is unclear: {found}. Pass `batch_size=` "
        "to `log`.",
    )


def checked_size(name: str, given: Any) -> float:
    try:
        size = math.nan if isinstance(given, str) else float(given)
    except (TypeError, ValueError, RuntimeError):
        size = math.nan
    if not 0 <= size < math.inf:
        raise metric_error(name, f"has batch_size={given!r}. Give one number, 0 or more.")
    return size
