"""The trie of a batch's rows as one long row, and the cheapest way to cut one into passes."""

from collections.abc import Sequence

import attrs
import numpy as np

from trainbus_batching._rows import Numbers


def sorted_rows(rows: Sequence[Numbers]) -> tuple[list[int], Numbers]:
    """Return an order in which alike rows are neighbours, and what each shares with the last."""
    order = sorted(range(len(rows)), key=lambda at: rows[at].tobytes())
    shared = np.zeros(len(rows), np.int64)
    for at in range(1, len(rows)):
        last, row = rows[order[at - 1]], rows[order[at]]
        size = min(len(last), len(row))
        differing = np.flatnonzero(last[:size] != row[:size])
        shared[at] = differing[0] if len(differing) else size
    return order, shared


def rows_of(ids: Numbers, positions: Numbers, kept: np.ndarray) -> list[Numbers]:
    """Return each row without its padding. A token is shared only at the same position."""
    return [row[own] for row, own in zip(ids | positions << 32, kept, strict=True)]


@attrs.frozen(eq=False)
class Trie:
    """Depth first, each row adds the tokens that it does not share with the row before it."""

    nodes: Numbers
    """The long row, in the form of `rows_of`."""
    paths: list[Numbers]
    """For each of the batch's rows, where its tokens are in the long row."""
    branches: list[tuple[int, int]]
    """For each row that adds tokens, in the long row's order: its index, and how many it adds."""

    @staticmethod
    def of(rows: Sequence[Numbers]) -> "Trie":
        paths, parts, branches = list(rows), [], []
        path, size = np.zeros(0, np.int64), 0
        for at, shared in zip(*sorted_rows(rows), strict=True):
            parts.append(added := rows[at][shared:])
            path = paths[at] = np.concatenate([path[:shared], size + np.arange(len(added))])
            branches += [(at, len(added))] if len(added) else []
            size += len(added)
        return Trie(np.concatenate(parts), paths, branches)


@attrs.frozen
class Memory:
    """What a pass holds, in units of the activations that one token leaves in all layers."""

    gathered: float
    """Each row holds this for each token that it attends to, shared or not."""
    logits: float
    """A position's logits take this."""
    everywhere: bool
    """Whether the step makes logits for all positions, or only for labels, and in chunks."""


def cheapest_passes(
    rows: Sequence[Numbers],
    labels: Numbers,
    *,
    memory: Memory,
    positions: int,
    pass_cost: float,
    most: int,
) -> tuple[float, list[list[int]]]:
    """Cut the sorted rows into runs. Return their cost in tokens, and the runs.

    A run holds no more than a plain pass of `positions` does, unless it has one row. `labels`
    counts each row's labels.
    """
    order, shared = sorted_rows(rows)
    lengths = np.array([len(rows[at]) for at in order])
    added, attended, labelled = (
        np.concatenate([[0], np.cumsum(each)])
        for each in (lengths - shared, lengths, labels[order])
    )
    best, starts = np.zeros(len(rows) + 1), [0] * (len(rows) + 1)
    for stop in range(1, len(rows) + 1):
        first = np.arange(stop - 1, max(0, stop - most) - 1, -1)
        tokens = added[stop] - added[first] + shared[first]
        padded = (stop - first) * np.maximum.accumulate(lengths[first])
        logits = padded if memory.everywhere else labelled[stop] - labelled[first]
        held = (
            tokens + memory.gathered * (attended[stop] - attended[first]) + memory.logits * logits
        )
        # Checkpointing and frozen layers leave few activations, so logits cannot take their place.
        fits = (held <= positions * (1 + memory.logits)) & (logits <= positions)
        costs = np.where(fits | (first == stop - 1), best[first] + tokens, np.inf)
        choice = int(costs.argmin())
        best[stop], starts[stop] = costs[choice] + pass_cost, int(first[choice])
    runs, stop = [], len(rows)
    while stop:
        runs.append(order[starts[stop] : stop])
        stop = starts[stop]
    return float(best[-1]), runs
