"""Telling whether training data holds the rows that a saved run's did, without loading any.

A summary describes what a dataset holds for each row, such as a split's indices, a tensor or a list
of files. It does not depend on the rows' order, on rounding, or on what loading a row would draw.
"""

from collections.abc import Collection, Mapping
from typing import Any

from trainbus.loaders import columns

Summary = Mapping[str, Mapping[str, Any]]
"""By path: how many "rows" there are, and for a column the "sums" and their "slack"."""


def summary(source: object) -> Summary:
    found: dict[str, dict[str, Any]] = {}
    for path, rows, values, are_indices in columns(source):
        found[path] = {"rows": rows}
        if values is not None:
            # Other indices may well have the same sum.
            numbers = values.square() % 65521 * values % 65519 if are_indices else values
            # Another machine rounds otherwise. Other rows move a sum by about `spread`.
            spread = numbers.std(0, correction=0) * len(numbers) ** 0.5
            slack = (0.02 * spread + 1e-6 * numbers.abs().sum(0)) * (not are_indices)
            found[path] |= {"sums": numbers.sum(0).tolist(), "slack": slack.tolist()}
    return found


def without(described: Summary, names: Collection[str]) -> Summary:
    """Leave out what is under attributes of these names, since training has written to them."""
    return {path: part for path, part in described.items() if not {*path.split(".")} & {*names}}


def difference(saved: Summary, now: Summary) -> str | None:
    """Name the first part that both describe, and that differs."""
    for path in (path for path in saved if path in now):
        old, new = saved[path], now[path]
        if old["rows"] != new["rows"]:
            return f"`{path}` had {old['rows']} rows, and now has {new['rows']}"
        sums = zip(old.get("sums", ()), new.get("sums", ()), old.get("slack", ()), strict=False)
        if any(abs(before - after) > slack for before, after, slack in sums):
            return f"`{path}` holds other values"
    return None
