"""Taking a nested batch apart into its fields, and building another of the same form."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainbus import nested

Path = tuple[Any, ...]
"""The keys that lead to a field."""


class CutError(Exception):
    """A batch or an output cannot be cut. The message is the reason, with the fix."""


class UndecidedError(CutError):
    """A check cannot tell whether a cut is exact."""


class LoggedValueError(CutError):
    """A cut would leave the update as it is, but change a value that is logged for the epoch."""


def count_rows(batch: Any) -> int:
    """Return the first dimension of the first array, or else the length of the first list."""
    found = list(_candidates(batch, top=True))
    if not found:
        raise CutError(
            f"the batch, a {type(batch).__name__}, holds no tensor or list whose rows could be "
            "cut. Return tensors from the collate function, in a dict, a tuple or a dataclass"
        )
    return len(next(filter(is_array, found), found[0]))


def fields_of(batch: Any, rows: int) -> dict[Path, Any]:
    """Return each field by its path. A field has one item for each row, or is a constant."""
    fields: dict[Path, Any] = {}
    for path, field in _walk(batch, rows, ()):
        if not (is_constant(field) or (_can_be_indexed(field) and len(field) == rows)):
            shape = f" of shape {tuple(field.shape)}" if is_array(field) else ""
            raise CutError(
                f"{name_of(path)} is a {type(field).__name__}{shape}, which cannot be cut into "
                f"the batch's {rows} rows. Give it the rows as its first dimension, or compute "
                "it in the step"
            )
        fields[path] = field
    return fields


def rebuilt(template: Any, fields: Mapping[Path, Any], path: Path = ()) -> Any:
    """Return new containers like those of `template`, which hold `fields`."""
    if path in fields:
        return fields[path]
    items = {
        key: rebuilt(part, fields, (*path, key))
        for key, part in (nested.parts(template) or {}).items()
    }
    if isinstance(template, Mapping) and not isinstance(template, dict):
        kind: Any = type(template)
        return kind(items)  # A copy of a BatchEncoding would keep the encodings of other rows.
    return nested.rebuilt(template, items)


def with_tensors(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return the batch in new containers, with each of its tensors changed."""
    fields = fields_of(batch, count_rows(batch))
    return rebuilt(batch, {p: change(f) if isinstance(f, Tensor) else f for p, f in fields.items()})


def name_of(path: Path) -> str:
    return f"the field {''.join(f'[{key!r}]' for key in path)}" if path else "the value"


def is_array(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0


def is_constant(value: object) -> bool:
    """Return whether `value` belongs to the whole batch, so that each pass gets it as it is."""
    if isinstance(value, (Tensor, np.ndarray)):
        return value.ndim == 0
    return value is None or isinstance(value, (Number, str, bytes, np.generic))


def _can_be_indexed(field: object) -> bool:
    if isinstance(field, Tensor):
        return field.layout is torch.strided and not field.is_nested
    return isinstance(field, (list, tuple, np.ndarray))


def _is_plain_list(value: object) -> bool:
    return isinstance(value, (list, tuple)) and not hasattr(value, "_fields")


def _candidates(value: Any, *, top: bool) -> Iterator[Any]:
    if is_array(value) or (_is_plain_list(value) and (not top or all(map(is_constant, value)))):
        yield value
    else:
        for part in (nested.parts(value) or {}).values():
            yield from _candidates(part, top=False)


def _walk(value: Any, rows: int, path: Path) -> Iterator[tuple[Path, Any]]:
    parts = nested.parts(value)
    if parts is None or (_is_plain_list(value) and _lists_rows(value, rows, top=not path)):
        yield path, value
    else:
        for key, part in parts.items():
            yield from _walk(part, rows, (*path, key))


def _lists_rows(items: Any, rows: int, *, top: bool) -> bool:
    """Tell a list with one item for each row from a list of fields, such as `[x, y]`."""
    if len(items) != rows:
        return False
    if top:
        return not any(map(_has_rows, items, [rows] * rows))
    return not all(is_array(item) and len(item) == rows for item in items)


def _has_rows(value: Any, rows: int) -> bool:
    return any(len(found) == rows for found in _candidates(value, top=False))
