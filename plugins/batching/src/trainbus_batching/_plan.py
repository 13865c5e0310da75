"""Choosing the cheapest passes for rows of mixed length.

A pass costs its padded tokens plus a fixed number. Nothing is timed, so that the same window
always gets the same passes, as an exact resume needs.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus_batching._fields import is_array, is_constant
from trainbus_batching._rows import Numbers, Piece, Rows, even_pieces

_WORTH_CUTTING = 0.97  # The cost is an estimate, so a smaller gain than this may be none.
_SMALL_ROW = 256  # A field with more values a row, such as an image, makes rows cost memory.
# What a pass costs for each parameter and each module, in the arithmetic that takes as long.
_FIXED_ON_CPU = 200, 5e6
_FIXED_ON_ACCELERATOR = 600, 3e10


def estimate_pass_cost(model: nn.Module, device: torch.device) -> float:
    """Return how many tokens take as long as what every pass does: its calls and its gradients."""
    modules = list(model.modules())
    multiplied = sum(
        parameter.numel()
        for module in modules
        if not isinstance(module, nn.Embedding)
        for parameter in module.parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter)
    )
    if device.type == "cpu":  # There a pass adds only to the rows of an embedding that it uses.
        (per_parameter, per_module), written = _FIXED_ON_CPU, multiplied
    else:
        per_parameter, per_module = _FIXED_ON_ACCELERATOR
        written = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    return (per_parameter * written + per_module * len(modules)) / (6 * max(multiplied, 1))


def uneven_batch(trainer: tb.Trainer) -> int | None:
    """Return the place in the window of the batch whose rows the ranks may weigh differently."""
    if trainer.world_size == 1 or trainer.window is None:
        return None
    count = trainer.batches("train")
    return None if count is None else count - 1 - trainer.window.first_batch_idx


def mixable(window: Sequence[Rows], apart: int | None) -> list[list[int]]:
    """Return the positions of the batches whose rows may share a pass. `apart` stays alone."""
    alike: dict[Hashable, list[int]] = {}
    for position, rows in enumerate(window):
        alike.setdefault((_form(rows), position == apart), []).append(position)
    groups: dict[Hashable, list[int]] = {}
    for form, positions in alike.items():
        # A row can be widened only along an axis on which some row shows what padding is.
        padded = set[int]().union(*(window[at].padded_axes() for at in positions))
        for at in positions:
            fixed = tuple(w for axis, w in enumerate(window[at].widths) if axis not in padded)
            groups.setdefault((form, fixed), []).append(at)
    return list(groups.values())


def plan(
    group: Sequence[Rows], pass_cost: float, most: int | None, tokens: int | None = None
) -> list[Piece] | None:
    """Return the cheapest pieces of at most `most` rows and `tokens` tokens, or else None."""
    count = len(group[0])
    largest = min(count, most or count)
    if tokens is not None:
        largest = min(largest, max(1, tokens // max(group[0].widths)))
    fits = largest == count
    if not any(rows.padded_axes() for rows in group):
        pieces = [] if fits else even_pieces(count, largest, group[0].widths)
        starts = range(0, count * len(group), count or 1)
        return [
            Piece(range(start + piece.rows[0], start + piece.rows[-1] + 1), piece.widths)
            for start in starts
            for piece in pieces
        ] or None
    lengths = np.concatenate([rows.lengths for rows in group])
    order = np.argsort(lengths.sum(1), kind="stable")
    # Labels lie on the inputs' axis, and so are not counted twice.
    costly = np.isin(np.arange(lengths.shape[1]), list(group[0].axes.values()))
    limits = np.unique([rows.widths for rows in group], axis=0)
    most = most if _rows_are_small(group[0]) else largest
    cost, bounds = _cheapest(lengths[order], costly, pass_cost, limits, largest, most)
    before = sum(pass_cost + count * np.dot(rows.widths, costly) for rows in group)
    if fits and cost > _WORTH_CUTTING * before:
        return None
    return [trimmed(order[start:stop].tolist(), lengths) for start, stop in bounds]


def trimmed(rows: Sequence[int], lengths: Numbers) -> Piece:
    return Piece(rows, tuple(lengths[list(rows)].max(0).tolist()))


def _cheapest(
    lengths: Numbers,
    costly: np.ndarray,
    pass_cost: float,
    limits: Numbers,
    largest: int,
    most: int | None,
) -> tuple[float, list[tuple[int, int]]]:
    """Cut sorted rows into runs by dynamic programming. Return the cost, and the longest run first.

    A run must be no wider, and have no more tokens, than `largest` rows of one of the `limits`.
    """

    def capacity(widths: Numbers) -> Numbers:
        pairs = widths[:, None]
        rows = np.where(pairs <= limits, largest * limits // pairs, 0).min(2).max(1)
        allowed: Numbers = np.minimum(rows, most or len(lengths))
        return allowed

    alone = capacity(lengths).tolist()
    # Sorting by the sum may not sort each axis, and then a run can be wider than its last row.
    ascending = bool((np.diff(lengths, axis=0) >= 0).all())
    best, starts = np.zeros(len(lengths) + 1), [0] * (len(lengths) + 1)
    sizes, tokens = np.arange(1, len(lengths) + 1), (lengths @ costly).tolist()
    for last, reach in enumerate(alone):
        first = max(0, last + 1 - reach)
        size = sizes[: last + 1 - first]
        if ascending:
            costs = size * tokens[last]
        else:
            widths = np.maximum.accumulate(lengths[first : last + 1][::-1])
            costs = np.where(size <= capacity(widths), size * (widths @ costly), math.inf)
        totals = best[first : last + 1][::-1] + costs
        choice = int(totals.argmin())
        best[last + 1], starts[last + 1] = totals[choice] + pass_cost, last - choice
    bounds, stop = [], len(lengths)
    while stop:
        bounds.append((starts[stop], stop))
        stop = starts[stop]
    return float(best[-1]), bounds


def _form(rows: Rows) -> Hashable:
    """Return what two batches must share to be mixed.

    That includes the number of rows: without a "loss_weight", a small batch's rows weigh more.
    """
    fields: list[object] = []
    for path, field in rows.fields.items():
        if is_array(field):
            shape = tuple(field.shape[2 if path in rows.axes else 1 :])
            fields.append((path, field.dtype, getattr(field, "device", None), shape))
        elif isinstance(field, (Tensor, np.ndarray)):
            fields.append((path, id(field)))  # Comparing its value would wait for the device.
        else:
            fields.append((path, field if is_constant(field) else type(field)))
    kind: object = type(rows.batch)
    return kind, len(rows), tuple(fields)


def _rows_are_small(rows: Rows) -> bool:
    others = (field for path, field in rows.fields.items() if path not in rows.axes)
    return all(
        math.prod(field.shape[1:]) <= _SMALL_ROW if is_array(field) else _holds_no_array(field)
        for field in others
    )


def _holds_no_array(field: object) -> bool:
    return not isinstance(field, (list, tuple)) or all(map(is_constant, field))
