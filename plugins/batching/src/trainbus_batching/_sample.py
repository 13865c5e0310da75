"""A few rows of a window, as they came and as they might be cut, for comparing the two."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from trainbus_batching._fields import with_tensors
from trainbus_batching._plan import mixable, trimmed
from trainbus_batching._rows import Numbers, Piece, Rows, cut

MOST_ROWS = 8


@attrs.frozen
class Sample:
    """Three ways to run the same rows."""

    originals: list[Any]
    passes: list[Any]
    untrimmed: list[Any]
    """The rows of `passes` with their padding, which tells a fault of trimming from others."""
    axes: frozenset[int]
    """The axes on which `passes` has lost padding."""

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Sample":
        originals, passes, untrimmed = (
            [with_tensors(batch, move) for batch in batches]
            for batches in (self.originals, self.passes, self.untrimmed)
        )
        return Sample(originals, passes, untrimmed, self.axes)

    def shrunk(self, most: float) -> "Sample":
        """Shrink each value by a share of its own. Whole numbers may be labels, and stay."""

        def shrink(field: Tensor) -> Tensor:
            if not field.is_floating_point() or field.layout is not torch.strided:
                return field
            share = most * (10 * field.abs().log()).sin().square()
            return field.where(field == field.round(), field * (1 - share))

        return self.moved(shrink)


def sample_size(rows: int, most: int | None) -> int:
    """Return how many rows to take from a batch. Half leaves room to run without autocast."""
    room = min(rows, most or rows)
    return min(rows, MOST_ROWS, max(room // 2, min(room, 3), 2))


def _order(lengths: Numbers, axis: int | None) -> Numbers:
    """Sort rows by their length on one axis, or on all."""
    return np.argsort(lengths.sum(1) if axis is None else lengths[:, axis], kind="stable")


def spread(rows: Rows, size: int, axis: int | None = None) -> Rows:
    """Return `size` of the rows, among them the shortest and the longest."""
    order = _order(rows.lengths, axis)
    return rows.subset(order[np.linspace(0, len(rows) - 1, size).round().astype(int)].tolist())


def uneven_pieces(group: Sequence[Rows], axis: int | None = None) -> list[Piece]:
    """Return unequal passes, in which a wrong weight shows. The shortest row is alone."""
    lengths = np.concatenate([rows.lengths for rows in group])
    order, size = _order(lengths, axis).tolist(), len(group[0])
    bounds = [0, *(range(1, len(order), size) if size > 1 else ()), len(order)]
    return [trimmed(order[start:stop], lengths) for start, stop in itertools.pairwise(bounds)]


def sample_of(group: Sequence[Rows], size: int, axis: int | None = None) -> Sample:
    """Take `size` rows from each of the two batches of `group` that have the most padding.

    With `axis`, the rows are chosen so that this axis is trimmed.
    """
    axes = slice(None) if axis is None else axis
    by_padding = sorted(group, key=lambda r: -(r.widths - r.lengths)[:, axes].max(initial=0))
    small = [spread(rows, size, axis) for rows in by_padding[:2]]
    small = [small[at] for at in mixable(small, None)[0]]
    pieces = uneven_pieces(small, axis)
    untrimmed = [
        batch
        for rows in small
        for batch in cut([rows], [Piece(p.rows, rows.widths) for p in uneven_pieces([rows])])
    ]
    originals = [rows.batch for rows in small]
    return Sample(originals, cut(small, pieces), untrimmed, trimmed_axes(small, pieces))


def further_samples(group: Sequence[Rows], size: int) -> Iterator[Sample]:
    """Yield more samples if one has only two or three rows, which may hide their coupling."""
    if size < min(4, len(group[0])):
        rows = spread(group[0], min(MOST_ROWS, len(group[0])))
        for start in range(0, len(rows) - 1, size - 1):  # They overlap, to link all the rows.
            yield sample_of([rows.subset(list(range(len(rows)))[start : start + size])], size)


def trimmed_axes(group: Sequence[Rows], pieces: Sequence[Piece]) -> frozenset[int]:
    widest = np.max([rows.widths for rows in group], axis=0)
    narrowest = np.min([piece.widths for piece in pieces], axis=0)
    return frozenset(np.flatnonzero(narrowest < widest).tolist())
