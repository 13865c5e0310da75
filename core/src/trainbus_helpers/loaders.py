"""Keeping a copy of a loader in step with it, and telling what a loader and its batches hold."""

import sys
from collections.abc import Callable, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from trainbus import nested


def following(original: object, clone: object) -> Callable[[], None]:
    """Return a function that gives `clone` the attributes that were since set on `original`."""
    seen = dict(getattr(original, "__dict__", {}))

    def follow() -> None:
        for name, value in getattr(original, "__dict__", {}).items():
            if not name.startswith("_") and seen.get(name, seen) is not value:
                seen[name] = vars(clone)[name] = value

    return follow


def stream_stages(stream: object) -> list[Any]:
    """Return the steps from which a stream of `datasets` is built. Any other object has none."""
    if not isinstance(stream, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        return []
    stages = [vars(stream).get("_ex_iterable")]
    for stage in stages:
        held = getattr(stage, "__dict__", {})
        stages += filter(None, (held.get("ex_iterable"), *held.get("ex_iterables", ())))
    return stages


def fullness(loader: object, batch: Any, batch_idx: int) -> float:
    """Return a batch's rows over a full one's. Only a loader that makes the batches tells that."""
    batches: Any = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if type(batches) is not BatchSampler or batches.drop_last:
        return 1.0
    assert isinstance(loader, DataLoader)
    if not isinstance(loader.dataset, IterableDataset) and isinstance(batches.sampler, Sized):
        left = len(batches.sampler) - batch_idx * batches.batch_size
        return left / batches.batch_size if 0 < left < batches.batch_size else 1.0
    while loader.collate_fn is default_collate and (parts := nested.parts(batch)):
        batch = next(iter(parts.values()))
    stacked = loader.collate_fn is default_collate and isinstance(batch, Tensor) and batch.ndim
    return min(1.0, len(batch) / batches.batch_size) if stacked else 1.0
