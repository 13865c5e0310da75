"""Building passes from the rows of batches."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainbus.shortcuts import host_copy, note_host_copies
from trainbus_batching._fields import Path, count_rows, fields_of, is_constant, rebuilt

Numbers = NDArray[np.int64]


@attrs.frozen(eq=False)
class Rows:
    """A batch that is taken apart. An axis is a padded dimension; an encoder-decoder has two."""

    batch: Any
    fields: Mapping[Path, Any]
    lengths: Numbers
    """For each row and axis, where the padding begins."""
    widths: tuple[int, ...] = ()
    """The padded size of each axis."""
    axes: Mapping[Path, int] = attrs.Factory(dict)
    """For each padded field, the axis that is its second dimension."""

    @staticmethod
    def of(batch: Any) -> "Rows":
        """Return the batch's rows, with no axis to trim."""
        count = count_rows(batch)
        return Rows(batch, fields_of(batch, count), np.zeros((count, 0), np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    def padded_axes(self) -> set[int]:
        return set(np.flatnonzero((self.lengths < self.widths).any(0)).tolist())

    def subset(self, rows: Sequence[int]) -> "Rows":
        """Return some of the rows as a batch of their own, with all of their padding."""
        (batch,) = cut([self], [Piece(rows, self.widths)])
        lengths = self.lengths[list(rows)]
        return Rows(batch, fields_of(batch, len(rows)), lengths, self.widths, self.axes)


@attrs.frozen
class Piece:
    """The plan of one pass. `rows` counts through all the batches that are cut together."""

    rows: Sequence[int]
    widths: tuple[int, ...] = ()


def even_pieces(count: int, most: int | None, widths: tuple[int, ...] = ()) -> list[Piece]:
    """Return the fewest runs of at most `most` rows, as equal as they can be."""
    number = max(1, -(-count // most)) if most else 1
    bounds = [-(-count * at // number) for at in range(number + 1)]
    return [Piece(range(*pair), widths) for pair in itertools.pairwise(bounds)]


def cut(group: Sequence[Rows], pieces: Sequence[Piece]) -> list[Any]:
    """Return a batch for each piece. The batches of `group` must have the same fields."""
    made = _fields_of_pieces(group, pieces)
    moved = [
        k for k, field in group[0].fields.items() if isinstance(field, Tensor) and not field.is_cpu
    ]
    copies = [{path: host_copy(rows.fields[path]) for path in moved} for rows in group]
    if known := [path for path in moved if all(each[path] is not None for each in copies)]:
        # Whoever plans a pass by its integers then finds them on the host too.
        pairs = zip(group, copies, strict=True)
        hosts = [attrs.evolve(rows, fields={k: own[k] for k in known}) for rows, own in pairs]
        for fields, own in zip(made, _fields_of_pieces(hosts, pieces), strict=True):
            note_host_copies([fields[path] for path in known], list(own.values()))
    return [rebuilt(group[0].batch, fields) for fields in made]


def _fields_of_pieces(group: Sequence[Rows], pieces: Sequence[Piece]) -> list[dict[Path, Any]]:
    first = group[0]
    made: list[dict[Path, Any]] = [{} for _ in pieces]
    indices: dict[torch.device, Sequence[Tensor]] = {}
    for path in first.fields:
        field, axis = _joined(group, path), first.axes.get(path)
        for at, (fields, piece) in enumerate(zip(made, pieces, strict=True)):
            rows, part = piece.rows, field if axis is None else field[:, : piece.widths[axis]]
            if is_constant(field):
                fields[path] = field
            elif isinstance(rows, range):
                part = part[rows.start : rows.stop]
                fields[path] = part.contiguous() if axis is not None else part
            elif isinstance(field, Tensor):
                if field.device not in indices:
                    indices[field.device] = _indices(pieces, field.device)
                fields[path] = part.index_select(0, indices[field.device][at])
            elif isinstance(field, np.ndarray):
                fields[path] = field[list(rows)]
            else:
                fields[path] = type(field)(field[row] for row in rows)
    return made


def _indices(pieces: Sequence[Piece], device: torch.device) -> Sequence[Tensor]:
    """Send all the pieces' rows to the device in one copy, which does not wait for it."""
    rows = torch.tensor([row for piece in pieces for row in piece.rows], device="cpu")
    on_device = rows.to(device, non_blocking=device.type != "mps")
    return on_device.split_with_sizes([len(piece.rows) for piece in pieces])


def _joined(group: Sequence[Rows], path: Path) -> Any:
    """Return one field of all the batches, each padded to the widest."""
    parts = [rows.fields[path] for rows in group]
    if len(parts) == 1 or is_constant(parts[0]):
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if not isinstance(parts[0], Tensor):
        return type(parts[0])(itertools.chain(*parts))
    axis = group[0].axes.get(path)
    if axis is None or len({part.shape[1] for part in parts}) == 1:
        return torch.cat(parts)
    # Models may look for the padding's value, so it is copied from a row that has some.
    donor = max(group, key=lambda rows: rows.widths[axis] - rows.lengths[:, axis].min())
    filler = donor.fields[path][int(donor.lengths[:, axis].argmin()), -1]
    width = max(part.shape[1] for part in parts)
    fillers = [filler.expand(len(part), width - part.shape[1], *filler.shape) for part in parts]
    return torch.cat([torch.cat(pair, 1) for pair in zip(parts, fillers, strict=True)])
