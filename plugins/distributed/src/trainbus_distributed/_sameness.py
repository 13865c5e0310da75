"""Finding out whether the ranks hold the same data, or each a share of its own."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

import trainbus as tb
from trainbus import nested
from trainbus.engine import RankFailure, kept
from trainbus.loaders import columns, digest, excerpt
from trainbus_distributed._random_streams import CommonStreams, global_states

_SAMPLED_ROWS, _SAMPLED_BATCHES, _MOST_BATCHES, _PROBED_BATCHES = 512, 64, 20_000, 4
_FEWEST_ROWS = 8  # Fewer may be alike by chance.
_SAME, _OWN = "same", "own"
_OVERLAP = "some of the same rows, but not the same in the same order"
_UNCLEAR = "data that differ, and may or may not be the same rows"


def has_same_rows(trainer: tb.Trainer, loader: Any, stage: str) -> bool:
    """Compare what a map-style loader's dataset holds for each row. No row is loaded."""
    found = [column for column in columns(loader) if column.numbers is not None]
    chosen = next((c.numbers[:, 0].long() for c in found if c.path == "data.sampler"), None)
    tables: dict[int, list[Tensor]] = {}  # The parts of a concatenation have their own lengths.
    for column in found:
        picks = chosen is not None and column.rows > chosen.max() and column.path != "data.sampler"
        rows = column.numbers[chosen] if picks else column.numbers
        tables.setdefault(len(rows), []).append(rows)
    size = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    alike = _compare(trainer, [torch.cat(table, 1) for table in tables.values()], stage)
    return len(set(trainer.all_gather(size))) == 1 and alike


def has_same_batches(trainer: tb.Trainer, batches: Sequence[Any], stage: str) -> bool:
    if len(set(trainer.all_gather(mark_of(batches)))) == 1:
        return True
    digests = [digest(excerpt(batch)) for batch in batches[:_MOST_BATCHES]]
    _compare(trainer, [torch.tensor(digests, dtype=torch.float64)[:, None]], stage, exact=True)
    return False


def mark_of(batches: Sequence[Any]) -> int:
    sampled = batches[:: len(batches) // _SAMPLED_BATCHES | 1]
    return digest([len(batches), *(digest(excerpt(batch)) for batch in sampled)])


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
    named = any(len(column.unique()) > 0.9 * len(column) for column in theirs.T[matching])
    return _UNCLEAR if len(table) == size and not exact and (twins > 0.8 or named) else _OWN


def _keys(table: Tensor) -> Tensor:
    keys = torch.zeros(len(table), dtype=torch.int64)
    for column in table.T:
        keys = keys * 1_000_003 + column.contiguous().view(torch.int64) % (2**61 - 1)
    return keys


class Probe:
    """Reads the first batches of data that can be known in no other way, and compares them.

    All ranks read with rank 0's random streams, so a shuffle or an augmentation does not hide that
    the data is the same. Data that can start again is then put back as it was.
    """

    def __init__(self, trainer: tb.Trainer, source: Any) -> None:
        self._trainer, self._source = trainer, source
        self.parts = _parts(source)
        self.begun: Iterator[Any] | None = None
        """For data that cannot start again, these are all its batches, those that were read too."""
        self.streams = CommonStreams(trainer.broadcast(global_states()))
        """These are the streams with which to go on."""

    def finds_same(self) -> bool:
        trainer, source = self._trainer, self._source
        loaders = [part for part in self.parts if isinstance(part, DataLoader)]
        restarts = hasattr(source, "load_state_dict") or not any(map(_moves_on, self.parts))
        seeds = trainer.all_gather(torch.initial_seed())
        # Ranks that the script has seeded apart may get their shares by drawing them.
        seeded_apart = len(set(seeds)) == len(seeds) and max(seeds) < 2**32
        indexed = any(not isinstance(loader.dataset, IterableDataset) for loader in loaders)
        with contextlib.ExitStack() as stack:
            streams = self.streams
            if restarts:
                streams = CommonStreams(streams.states())
                stack.enter_context(trainer.remember(*filter(_can_put_back, self.parts)))
                for loader in loaders:  # Workers that stay would keep the seeds of this pass.
                    stack.callback(vars(loader).update, dict(vars(loader)))
                    vars(loader)["_iterator"] = None
                stack.enter_context(trainer.preserve_random(*loaders))
            if indexed or not seeded_apart:
                stack.enter_context(streams.as_global())
            same, rest = self._read()
        self.begun = None if restarts else rest
        return same

    def _read(self) -> tuple[bool, Iterator[Any]]:
        trainer, read, batches = self._trainer, [], None
        for _ in range(_PROBED_BATCHES):
            try:
                batches = iter(self._source) if batches is None else batches
                new = [kept(batch, self._source) for batch in itertools.islice(batches, 1)]
            except Exception as error:
                if not isinstance(error, RankFailure):
                    trainer.hook.rank_group().report_failure(error)
                raise
            read += new
            same = len(set(trainer.all_gather(mark_of(new)))) == 1
            if not (same and new):
                break
        assert batches is not None
        # `chain` would call `iter` again, which makes some iterators start over.
        return same, itertools.chain(read, map(next, itertools.repeat(batches)))


def _parts(source: object) -> list[Any]:
    """Return the objects that some data holds, or that the code of its `__iter__` names."""
    parts, level = {id(source): source}, [source]
    for _ in range(4):
        held = (part for owner in level for part in _held_by(owner))
        level = [parts.setdefault(id(part), part) for part in held if id(part) not in parts]
    return list(parts.values())


def _held_by(owner: Any) -> list[Any]:
    if isinstance(owner, (nn.Module, Tensor, tb.Trainer, type)) or inspect.ismodule(owner):
        return []
    if isinstance(owner, DataLoader):
        return [owner.dataset, owner.sampler, owner.batch_sampler]
    if isinstance(owner, (list, tuple, dict)):
        return list((nested.parts(owner) or {}).values()) if len(owner) <= 16 else []
    if inspect.isgenerator(owner):
        space = getattr(owner.gi_frame, "f_globals", {})
        named = (space[name] for name in owner.gi_code.co_names if name in space)
        return [*inspect.getgeneratorlocals(owner).values(), *named]
    if inspect.ismethod(owner):
        return [owner.__self__, owner.__func__]
    if inspect.isfunction(owner):
        if "-packages" in owner.__code__.co_filename:
            return []
        with contextlib.suppress(ValueError):  # A variable may have no value yet.
            outer = inspect.getclosurevars(owner)
            return [*outer.nonlocals.values(), *outer.globals.values()]
    return [*getattr(owner, "__dict__", {}).values(), getattr(type(owner), "__iter__", None)]


def _moves_on(part: object) -> bool:
    """Return whether reading uses something up that no undo reaches, as in a file or a queue."""
    return hasattr(part, "get_nowait") or (isinstance(part, Iterator) and not _is_in_python(part))


def _is_in_python(part: object) -> bool:
    code = getattr(getattr(type(part), "__next__", None), "__code__", None)
    return code is not None and "-packages" not in code.co_filename


def _can_put_back(part: object) -> bool:
    if inspect.isfunction(part):
        return "-packages" not in part.__code__.co_filename
    gives_rows = any(hasattr(type(part), name) for name in ("__iter__", "__getitem__"))
    closed = isinstance(part, (DataLoader, Tensor, nn.Module)) or not hasattr(part, "__dict__")
    return gives_rows and not closed and type(part).__module__.partition(".")[0] != "datasets"
