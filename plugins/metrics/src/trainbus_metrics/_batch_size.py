"""How many samples a batch holds."""

import math
from numbers import Number
from typing import Any

from torch import Tensor

from trainbus import nested
from trainbus_metrics._series import metric_error

_LISTS = (list, tuple)


def sizes_in(batch: Any) -> set[int]:
    """Return the candidates: the arrays' first dimensions, and the lengths of plain lists."""
    parts = batch.values() if type(batch) is dict else batch if type(batch) in _LISTS else [batch]
    if all(type(part) is Tensor and part.ndim for part in parts):  # The walk is slow.
        return {part.shape[0] for part in parts}
    arrays: set[int] = set()
    lists: set[int] = set()
    for part in nested.leaves(batch, _has_a_size):
        if isinstance(shape := getattr(part, "shape", None), tuple):
            (arrays if shape else lists).add(shape[0] if shape else 1)
        elif hasattr(part, "batch_sizes"):  # A PackedSequence's tensors run over time steps.
            arrays.add(int(part.batch_sizes[0]))
        elif isinstance(part, (str, Number, list, tuple)):
            lists.add(len(part) if isinstance(part, (list, tuple)) else 1)
    return arrays | (lists - {1}) or lists


def _has_a_size(part: Any) -> bool:
    if isinstance(getattr(part, "shape", None), tuple) or hasattr(part, "batch_sizes"):
        return True
    listed = isinstance(part, (list, tuple)) and len(part) > 0
    return listed and all(isinstance(item, (str, Number)) for item in part)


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
