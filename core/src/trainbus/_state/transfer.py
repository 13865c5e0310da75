"""Moving a nested batch to a device."""

import copy
import functools
import inspect
import operator
from collections import UserDict
from collections.abc import Callable, Collection
from typing import Any

import torch

from trainbus import nested

# A copy to an accelerator is ordered with the work that follows it. But one to the host or to MPS
# can be read, or have its source freed, before it has arrived.
_BLOCKING = ("cpu", "mps")


def move(batch: Any, device: torch.device) -> Any:
    """Return `batch` on `device`, in containers of the same types. The original is unchanged."""
    kind = type(batch)
    if kind is tuple or kind is list:
        for item in batch:
            if type(item) is not torch.Tensor or item.device != device:
                return kind([move(item, device) for item in batch])
        return batch if kind is tuple else batch[:]
    if isinstance(batch, torch.Tensor):
        if batch.device == device:  # much cheaper than a `to` that has nothing to do
            return batch
        plain = type(batch) is torch.Tensor and batch.layout is torch.strided
        if device.type == "cuda" and batch.is_cpu and plain and not batch.requires_grad:
            return _beside_compute(batch, device)
        return batch.to(device, non_blocking=device.type not in _BLOCKING)
    if isinstance(batch, type):
        return batch
    if callable(getattr(kind, "to", None)):
        # The `to` of transformers' BatchEncoding works in place.
        batch = copy.copy(batch) if isinstance(batch, UserDict) else batch
        queued = device.type not in _BLOCKING and _takes_non_blocking(kind.to)
        moved = batch.to(device, non_blocking=True) if queued else batch.to(device)
        return batch if moved is None else moved
    if (items := nested.parts(batch)) is None:
        return batch
    moved = {key: move(item, device) for key, item in items.items()}
    if kind is dict:
        return moved
    unchanged = all(map(operator.is_, moved.values(), items.values()))
    return batch if unchanged and isinstance(batch, Collection) else nested.rebuilt(batch, moved)


@functools.cache
def _takes_non_blocking(method: Callable[..., Any]) -> bool:
    """transformers' `BatchFeature` takes it through `**kwargs`, and names it only in its code."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and "non_blocking" in code.co_varnames + code.co_cellvars


def _beside_compute(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy on a stream of its own. The host runs ahead, so the last step's kernels still run."""
    compute = torch.cuda.current_stream(device)
    copies = _copy_stream(compute.device)
    with torch.cuda.stream(copies):
        moved = tensor.to(compute.device, non_blocking=True)
    compute.wait_stream(copies)
    moved.record_stream(compute)
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
