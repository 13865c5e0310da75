"""Finding out whether the ranks hold the same data, or each a share of its own."""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

import trainbus as tb
from trainbus import nested
from trainbus.engine import length
from trainbus.loaders import columns, digest, excerpt
from trainbus_distributed._probe import Probe, mark_of
from trainbus_distributed._random_streams import global_states, set_global_states

_SAMPLED_ROWS, _MOST_BATCHES, _MOST_PICKS = 512, 20_000, 200_000
_FEWEST_ROWS = 8  # Fewer may be alike by chance.
_SAME, _OWN = "same", "own"
_OVERLAP = "some of the same rows, but not the same in the same order"
_UNCLEAR = "data that differ, and may or may not be the same rows"


def has_same_rows(trainer: tb.Trainer, loader: Any, stage: str) -> bool:
    """Compare a map-style loader by what its dataset holds, and by what its sampler picks."""
    dataset, picked = loader.dataset, _picked(trainer, loader)
    found = [c for c in columns(loader) if c.numbers is not None and c.path != "data.sampler"]
    tables: dict[int, list[Tensor]] = {}  # The parts of a concatenation have their own lengths.
    for column in found:
        picks = picked is not None and column.rows > picked.max()
        rows = column.numbers[picked] if picks else column.numbers
        tables.setdefault(len(rows), []).append(rows)
    if picked is not None:
        tables.setdefault(len(picked), []).append(picked[:, None].double())
    alike = _compare(trainer, [torch.cat(table, 1) for table in tables.values()], stage)
    if not (alike and len(set(trainer.all_gather(length(dataset)))) == 1):
        return False
    # The dataset's code may give other rows than its attributes show, as by the rank.
    loaded = zip(*trainer.all_gather(_loaded_rows(trainer, dataset)), strict=False)
    return not any(None not in marks and len(set(marks)) > 1 for marks in loaded)


def _picked(trainer: tb.Trainer, loader: Any) -> Tensor | None:
    """Return the indices that the sampler gives, unless it is one of torch's that draws on all."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampler = sampler.sampler if type(sampler) is BatchSampler else sampler
    probe = Probe(trainer, sampler)
    if type(sampler) is SubsetRandomSampler:
        items = list(sampler.indices)
    elif type(sampler).__module__.startswith("torch.") or not probe.restarts:
        return None
    else:
        with probe.leaving_no_trace(common=True):
            items = list(
                itertools.islice(
                    nested.leaves([*itertools.islice(sampler, _MOST_PICKS)]), _MOST_PICKS
                )
            )
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Its keys may be anything.
        return torch.tensor([operator.index(item) for item in items]) if items else None
    return None


def _loaded_rows(trainer: tb.Trainer, dataset: Any) -> list[int | None]:
    """Return digests of a few rows. A row that is random, or fails to load, tells nothing."""
    probe, base, size = Probe(trainer, dataset), dataset, length(dataset) or 0
    while type(base) is Subset:
        base = base.dataset
    if type(base) in (TensorDataset, Tensor, list, tuple, range) or not size:
        return []
    marks: list[int | None] = []
    with probe.leaving_no_trace(common=True):
        states = global_states()
        for index in sorted({0, size // 2, size - 1}):
            tries = set()
            with contextlib.suppress(Exception):  # Training will come to that row's error.
                for _ in range(2):
                    set_global_states(states)
                    tries.add(digest(excerpt(dataset[index])))
            marks.append(tries.pop() if len(tries) == 1 else None)
    return marks


def has_same_batches(trainer: tb.Trainer, batches: Sequence[Any], stage: str) -> bool:
    if len(set(trainer.all_gather(mark_of(batches)))) == 1:
        return True
    digests = [digest(excerpt(batch)) for batch in batches[:_MOST_BATCHES]]
    _compare(trainer, [torch.tensor(digests, dtype=torch.float64)[:, None]], stage, exact=True)
    return False


def _compare(
    trainer: tb.Trainer, tables: Sequence[Tensor], stage: str, *, exact: bool = False
) -> bool:
    """Return whether all ranks have rank 0's rows. Refuse rows that are neither that nor others."""
    first = trainer.broadcast(None if trainer.rank else list(map(_sampled, tables)))
    own = {
        _verdict(table, *theirs, exact=exact) for table, theirs in zip(tables, first, strict=False)
    }
    for rank, verdicts in enumerate(ranks := trainer.all_gather(own)):
        if faults := verdicts - {_SAME, _OWN}:
            raise tb.ConfigurationError(
                f"For {stage!r}, rank 0 and rank {rank} have {max(faults)}. So rows would be "
                "trained on twice, or both trained and validated on. If the script splits or "
                "shuffles at random, first set one seed on all ranks, with "
                "`trainbus.seed_everything`. If each rank has its own share, pass `shard=False`."
            )
    return not any(_OWN in verdicts for verdicts in ranks)


def _sampled(table: Tensor) -> tuple[int, Tensor, float]:
    """Return the number of rows, some rows, and the share of the rows that have a twin."""
    counts = _keys(table).unique(return_counts=True)[1]
    twins = 1 - int((counts == 1).sum()) / max(1, len(table))
    return len(table), table[:: len(table) // _SAMPLED_ROWS | 1].clone(), twins


def _verdict(table: Tensor, size: int, sample: Tensor, twins: float, *, exact: bool) -> str:
    """Compare this rank's rows with rank 0's sample."""
    if table.shape[1:] != sample.shape[1:] or not (size and len(table)):
        return _SAME if len(table) == size == 0 else _OWN
    mine = table[:size][:: size // _SAMPLED_ROWS | 1]
    theirs = sample[: len(mine)]
    # Ranks may round differently as they prepare their data. Indices and digests are whole.
    slack = (theirs != theirs.round()) * (theirs.abs() + theirs.abs().mean(0)) * 1e-5
    matching = ((mine - theirs).abs() <= slack).all(0)
    if matching.all():
        return _SAME if len(table) == size else _OWN
    if size < _FEWEST_ROWS:
        return _OWN
    # A row has a twin on another rank by chance about as often as it has one on its own.
    if torch.isin(_keys(sample), _keys(table)).double().mean() > twins + 0.1:
        return _OVERLAP
    # A column of values names the same rows. One of indices may count within each rank's own.
    values = (column for column in theirs.T[matching] if (column != column.round()).any())
    named = any(len(column.unique()) > 0.9 * len(column) for column in values)
    return _UNCLEAR if len(table) == size and not exact and (twins > 0.8 or named) else _OWN


def _keys(table: Tensor) -> Tensor:
    keys = torch.zeros(len(table), dtype=torch.int64)
    for column in table.T:
        keys = keys * 1_000_003 + column.contiguous().view(torch.int64) % (2**61 - 1)
    return keys
