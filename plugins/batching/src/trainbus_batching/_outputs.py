"""Joining the outputs of a batch's passes into the output of the batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from trainbus_batching._fields import CutError, Path, fields_of, is_constant, name_of, rebuilt
from trainbus_batching._rows import Piece
from trainbus_batching._trial import ZERO

_WEIGHT = ("loss_weight",)


@attrs.frozen
class Outputs:
    """The form of a step's output: for each field, the dimensions that follow a padded axis."""

    padded: Mapping[Path, Mapping[int, int]]

    @staticmethod
    def learn(
        whole: Any,
        widths: Sequence[int],
        outputs: Sequence[Any],
        pieces: Sequence[Piece],
        tolerance: float,
    ) -> "Outputs":
        """Return the form, or raise `CutError` unless the passes gave what the whole batch did."""
        expected = fields_of(whole, sum(len(piece.rows) for piece in pieces))
        parts = _fields(outputs, pieces, expected)
        form = Outputs(
            {
                path: _padded_dimensions(field, widths, [part[path] for part in parts], pieces)
                for path, field in expected.items()
            }
        )
        for path, field in expected.items():
            if is_constant(field):
                pairs = [(field, _joined_constant(path, parts, pieces))]
            else:
                pairs = [
                    (_taken(field, piece, form.padded[path]), part[path])
                    for part, piece in zip(parts, pieces, strict=True)
                ]
            if not all(_agree(*pair, tolerance) for pair in pairs):
                raise CutError(f"{name_of(path)} that it returns depends on the cut")
        return form

    def join(self, outputs: Sequence[Any], pieces: Sequence[Piece], widths: Sequence[int]) -> Any:
        """Return one output with the rows in their first order. Trimmed places hold 0."""
        parts = _fields(outputs, pieces, self.padded)
        places = np.argsort([row for piece in pieces for row in piece.rows])
        joined = {}
        for path, padded in self.padded.items():
            fields = [part[path] for part in parts]
            if is_constant(fields[0]):
                joined[path] = _joined_constant(path, parts, pieces)
            elif isinstance(fields[0], (list, tuple)):
                items = [item for field in fields for item in field]
                joined[path] = type(fields[0])(items[place] for place in places)
            else:
                joined[path] = _joined_array(path, fields, pieces, padded, widths)
        return rebuilt(outputs[0], joined)


def _fields(
    outputs: Sequence[Any], pieces: Sequence[Piece], like: Mapping[Path, object]
) -> list[dict[Path, Any]]:
    parts = [fields_of(out, len(piece.rows)) for out, piece in zip(outputs, pieces, strict=True)]
    if any(part.keys() != like.keys() for part in parts):
        raise CutError("what it returns has other fields in one pass than in another")
    return parts


def _padded_dimensions(
    whole: Any, widths: Sequence[int], fields: Sequence[Any], pieces: Sequence[Piece]
) -> dict[int, int]:
    found = {}
    for dim in range(1, getattr(whole, "ndim", 0)):
        sizes = [np.shape(field)[dim : dim + 1] for field in (whole, *fields)]
        for axis, width in enumerate(widths if len(set(sizes)) > 1 else ()):
            if sizes == [(width,), *((piece.widths[axis],) for piece in pieces)]:
                found[dim] = axis
    return found


def region(field: Any, piece: Piece, padded: Mapping[int, int]) -> tuple[slice, ...]:
    return tuple(
        slice(piece.widths[padded[dim]] if dim in padded else None) for dim in range(field.ndim)
    )


def _taken(field: Any, piece: Piece, padded: Mapping[int, int]) -> Any:
    if isinstance(field, (list, tuple)):
        return [field[row] for row in piece.rows]
    return field[region(field, piece, padded)][list(piece.rows)]


def _joined_array(
    path: Path,
    fields: Sequence[Any],
    pieces: Sequence[Piece],
    padded: Mapping[int, int],
    widths: Sequence[int],
) -> Any:
    first = fields[0]
    shape = [widths[padded[dim]] if dim in padded else n for dim, n in enumerate(first.shape)]
    shape[0] = sum(map(len, fields))
    is_tensor = isinstance(first, Tensor)
    if is_tensor and first.requires_grad:
        return _joined_in_graph(path, fields, pieces, padded, shape)
    whole = first.new_zeros(shape) if is_tensor else np.zeros(shape, np.result_type(*fields))
    for field, piece in zip(fields, pieces, strict=True):
        part, rows = whole[region(whole, piece, padded)], np.array(piece.rows)
        if part.shape[1:] != field.shape[1:]:
            raise CutError(f"{name_of(path)} that it returns has another shape in each pass")
        if isinstance(part, Tensor):
            index = torch.from_numpy(rows).to(part.device, non_blocking=not part.is_mps)
            part.index_copy_(0, index, field)
        else:
            part[rows] = field
    return whole


def _joined_in_graph(
    path: Path,
    fields: Sequence[Tensor],
    pieces: Sequence[Piece],
    padded: Mapping[int, int],
    shape: Sequence[int],
) -> Tensor:
    """Writes into one tensor would each copy its whole gradient in the backward pass."""
    widened = []
    for field in fields:
        dims = reversed(range(1, field.ndim))
        missing = [n for d in dims for n in (0, shape[d] - field.shape[d] if d in padded else 0)]
        widened.append(torch.nn.functional.pad(field, missing) if any(missing) else field)
        if list(widened[-1].shape[1:]) != list(shape[1:]):
            raise CutError(f"{name_of(path)} that it returns has another shape in each pass")
    places = torch.from_numpy(np.argsort([row for piece in pieces for row in piece.rows]))
    whole = torch.cat(widened)
    return whole.index_select(0, places.to(whole.device, non_blocking=not whole.is_mps))


def _joined_constant(
    path: Path, parts: Sequence[Mapping[Path, Any]], pieces: Sequence[Piece]
) -> Any:
    """Return the sum of the weights, the weighted mean of a float, and any other value as it is."""
    values = [part[path] for part in parts]
    if path == _WEIGHT:
        return sum(values)
    first = values[0]
    if not (isinstance(first, float) or (isinstance(first, Tensor) and first.is_floating_point())):
        return first
    weights = [
        part.get(_WEIGHT, len(piece.rows)) for part, piece in zip(parts, pieces, strict=True)
    ]
    total = sum(_weighted(value, weight) for value, weight in zip(values, weights, strict=True))
    return total / sum(weights) if isinstance(total, Tensor) or sum(weights) else first


def _weighted(value: Any, weight: Any) -> Any:
    """A mean over no tokens is NaN, and must not count."""
    if isinstance(weight, Tensor):
        return torch.where(weight != 0, value * weight, 0)
    return value * weight if weight else torch.zeros_like(value) if torch.is_tensor(value) else 0.0


def _agree(expected: Any, found: Any, tolerance: float) -> bool:
    if isinstance(expected, Mapping):
        alike = isinstance(found, Mapping) and found.keys() == expected.keys()
        return alike and all(_agree(expected[key], found[key], tolerance) for key in expected)
    if isinstance(expected, (list, tuple)):
        alike = isinstance(found, (list, tuple)) and len(found) == len(expected)
        return alike and all(_agree(*pair, tolerance) for pair in zip(expected, found, strict=True))
    if isinstance(expected, np.ndarray) and expected.dtype.kind != "f":
        return np.array_equal(expected, found)
    if not isinstance(expected, (Tensor, np.ndarray, float, np.floating)):
        return (expected == found) is True or (expected == found) is np.True_
    first, second = (torch.as_tensor(value).detach().cpu() for value in (expected, found))
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    if tolerance == math.inf:
        return True
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second.to(first), 0, tolerance * scale + ZERO, equal_nan=True)
