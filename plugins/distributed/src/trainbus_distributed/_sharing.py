"""Choosing how a rank gets its share of some data."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
from torch.utils.data import DataLoader, IterableDataset

import trainbus as tb
from trainbus.engine import length
from trainbus.loaders import following, stream_stages
from trainbus_distributed import _data_shards, _sameness
from trainbus_distributed._dealing import Begun, Dealt, DealtOnce
from trainbus_distributed._probe import Probe, mark_of


@attrs.define(eq=False)
class Share:
    """What a rank reads in place of `source`."""

    source: Any
    loader: Any
    in_turn: bool = True
    """Whether the ranks take turns at the batches."""
    follow: Callable[[], None] = lambda: None
    """It passes on what the script has changed in `source`."""
    stream: Any = None
    """If `source` is a DataLoader over a stream, this is it. Its batches count by their rows."""
    mark: int = 0
    """For a list that has changed since the ranks compared it, this is a digest of it."""


def share_of(trainer: tb.Trainer, source: Any, stage: str) -> Share | None:
    """Return this rank's share, or None if `source` is that already. All ranks must call it."""
    kind = _kind(source)
    if len(set(trainer.all_gather(kind))) > 1:
        return None
    if kind == "rows":
        return _of_rows(trainer, source, stage)
    if trainer.world_size == 1:
        return None
    if kind == "list":
        return (
            _of_list(trainer, source)
            if _sameness.has_same_batches(trainer, source, stage)
            else None
        )
    return _of_stream(trainer, source, stage)


def is_common(trainer: tb.Trainer, stage: str, source: Any) -> bool:
    """Return whether all ranks have this data, for a loader that shares out its parts itself."""
    if trainer.world_size == 1:
        return True
    if _kind(source) != "stream":
        return share_of(trainer, source, stage) is not None
    probe = Probe(trainer, source)
    # Comparing a stream that cannot start again would use batches up.
    return not all(trainer.all_gather(probe.restarts)) or probe.finds_same(common=True)


def check_marks(marks: Sequence[int | None]) -> None:
    if len(set(marks) - {None}) > 1:
        raise tb.ConfigurationError(
            "A list of batches was the same on all ranks, and was shared out, but the ranks have "
            "since changed it differently. Change it alike, as with a generator that all have "
            "seeded alike. If each rank has its own share, pass `shard=False`."
        )


def _kind(source: object) -> str:
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        return "rows"
    return "list" if type(source) in (list, tuple) else "stream"


def _of_rows(trainer: tb.Trainer, source: Any, stage: str) -> Share | None:
    same = trainer.world_size == 1 or _sameness.has_same_rows(trainer, source, stage)
    if any(trainer.all_gather(_data_shards.distributed_sampler(source) is not None)):
        return None
    if not same:
        trainer.notify(f"The ranks' {stage} data differ, so each keeps its own.")
        return None
    loader = _data_shards.sharded(trainer, source, training=stage == "train")
    return Share(source, loader, follow=following(source, loader))


def _of_list(trainer: tb.Trainer, source: Sequence[Any]) -> Share:
    own, seen = slice(trainer.rank, None, trainer.world_size), list(source)
    share = Share(source, seen[own])

    def follow() -> None:
        if len(seen) != len(source) or not all(map(operator.is_, seen, source)):
            seen[:], share.loader[:], share.mark = source, source[own], mark_of(source)

    share.follow = follow
    return share


def _of_stream(trainer: tb.Trainer, source: Any, stage: str) -> Share | None:
    probe = Probe(trainer, source)
    made = {id(trainer), *map(id, trainer.model.modules())}
    by_run = any(id(part) in made or vars(type(part)).get("live") is True for part in probe.parts)
    facts = trainer.all_gather((length(source), by_run, any(map(_knows_ranks, probe.parts))))
    sizes, by_runs, knowing = zip(*facts, strict=True)
    if len(set(sizes)) > 1 or any(knowing):
        return None
    if any(by_runs):
        trainer.notify(f"The {stage} data depends on the run, so each rank keeps its own.")
        return None
    same, data = probe.finds_same(), source
    if probe.begun is not None:
        data = probe.begun if isinstance(source, Iterator) else Begun(source, probe.begun)
    if not same:
        _check_seeds(trainer, probe.parts)
        return None if data is source else Share(source, data, in_turn=False)
    stream = source if isinstance(source, DataLoader) else None
    if stage != "predict" and data is source and _can_split(getattr(stream, "dataset", source)):
        return _split_by_datasets(trainer, source)
    kind = DealtOnce if isinstance(probe.begun, Iterator) and data is probe.begun else Dealt
    drop_last = stage == "train" and getattr(stream, "drop_last", False)
    loader = kind(data, trainer.rank, trainer.world_size, probe.streams.states(), drop_last)
    return Share(source, loader, stream=stream)


def _knows_ranks(part: object) -> bool:
    held = getattr(part, "__dict__", {})
    return isinstance(held.get("num_replicas"), int) or (
        bool(stream_stages(part)) and held.get("_distributed") is not None
    )


def _can_split(stream: Any) -> bool:
    """Streams that are interleaved would each end with their own shortest, and lose rows."""
    stages = stream_stages(stream)
    return bool(stages) and not any("Cycling" in type(stage).__name__ for stage in stages)


def _check_seeds(trainer: tb.Trainer, parts: Sequence[Any]) -> None:
    generators = (
        getattr(stage, "generator", None) for part in parts for stage in stream_stages(part)
    )
    states = [str(each.bit_generator.state) for each in generators if each is not None]
    if any(other != states for other in trainer.all_gather(states)):
        raise tb.ConfigurationError(
            "The ranks shuffle their `datasets` stream differently, so each would train on all of "
            "it. Give one seed, as in `shuffle(seed=0)`. If each rank has its own share, pass "
            "`shard=False`."
        )


def _split_by_datasets(trainer: tb.Trainer, source: Any) -> Share:
    """The library gives each rank its own files where it can, so that no rank reads them all."""
    from datasets.distributed import split_dataset_by_node  # noqa: PLC0415 (it is the user's)

    whole: Any = source.dataset if isinstance(source, DataLoader) else source
    loader = part = split_dataset_by_node(whole, trainer.rank, trainer.world_size)
    if whole is not source:
        loader = copy.copy(source)
        vars(loader).update(dataset=part, _iterator=None)  # DataLoader forbids `setattr` here.
    follow_loader, epochs = following(source, loader), [0]

    def follow() -> None:
        follow_loader()
        if whole.epoch != epochs[0]:  # The script calls `set_epoch` itself.
            epochs[0] = whole.epoch
            part.set_epoch(whole.epoch)

    follow()
    return Share(source, loader, False, follow, None if whole is source else source)
