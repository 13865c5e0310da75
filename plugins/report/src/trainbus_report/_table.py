"""Laying rows out in columns, for a terminal or a log."""

from collections.abc import Sequence
from typing import Any

from trainbus.inspection import printable


def table(rows: Sequence[Sequence[Any]]) -> list[str]:
    """Return one line for each row. A float gets five digits, and None a dash."""
    cells = [[_shown(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _shown(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.5g}"
    return "-" if cell is None else printable(cell)
