"""Reading the start of some data on all ranks alike, and leaving it as it was."""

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
from trainbus.loaders import digest, excerpt
from trainbus_distributed._random_streams import CommonStreams, global_states

_SAMPLED_BATCHES, _PROBED_BATCHES = 64, 4


def mark_of(batches: Sequence[Any]) -> int:
    sampled = batches[:: len(batches) // _SAMPLED_BATCHES | 1]
    return digest([len(batches), *(digest(excerpt(batch)) for batch in sampled)])


class Probe:
    """All ranks read with rank 0's random streams, so no shuffle hides that data is the same."""

    def __init__(self, trainer: tb.Trainer, source: Any) -> None:
        self._trainer, self._source = trainer, source
        self.parts = _parts(source)
        self.restarts = hasattr(source, "load_state_dict") or not any(map(_moves_on, self.parts))
        self.begun: Iterator[Any] | None = None
        """For data that cannot start again, these are all its batches, those that were read too."""
        self.streams = CommonStreams(trainer.broadcast(global_states()))
        """These are the streams with which to go on."""
        self._loaders = [part for part in self.parts if isinstance(part, DataLoader)]

    def finds_same(self, *, common: bool = False) -> bool:
        """With `common`, the data never draws from a rank's own random streams."""
        seeds = self._trainer.all_gather(torch.initial_seed())
        # Ranks that the script has seeded apart may get their shares by drawing them.
        seeded_apart = len(set(seeds)) == len(seeds) and max(seeds) < 2**32
        indexed = any(not isinstance(each.dataset, IterableDataset) for each in self._loaders)
        common = common or indexed or not seeded_apart
        if self.restarts:
            with self.leaving_no_trace(common=common):
                return self._read()[0]
        with self.streams.as_global() if common else contextlib.nullcontext():
            same, self.begun = self._read()
        return same

    @contextlib.contextmanager
    def leaving_no_trace(self, *, common: bool) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(trainer.remember(*filter(_can_put_back, self.parts)))
            for loader in self._loaders:  # Workers that stay would keep the seeds of this pass.
                stack.callback(vars(loader).update, dict(vars(loader)))
                vars(loader)["_iterator"] = None
            stack.enter_context(trainer.preserve_random(*self._loaders))
            if common:
                stack.enter_context(CommonStreams(self.streams.states()).as_global())
            yield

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
