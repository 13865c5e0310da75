"""Moving a nested batch to a device."""

import copy
import functools
import operator
from collections import UserDict
from collections.abc import Collection
from typing import Any

import torch

from trainbus import nested

# A copy to an accelerator is ordered with the work that follows it. But one to the host or to MPS
# can be read, or have its source freed, before it has arrived.
_BLOCKING = ("cpu", "mps")
_copy_stream = functools.cache(torch.cuda.Stream)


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
    if callable(getattr(kind, "to", None)):
        # The `to` of transformers' BatchEncoding works in place.
        batch = copy.copy(batch) if isinstance(batch, UserDict) else batch
        with _Moving(device):
            moved = batch.to(device)
        return batch if moved is None else moved
    if (items := nested.parts(batch)) is None:
        return batch
    moved = {key: move(item, device) for key, item in items.items()}
    if kind is dict:
        return moved
    unchanged = all(map(operator.is_, moved.values(), items.values()))
    return batch if unchanged and isinstance(batch, Collection) else nested.rebuilt(batch, moved)


class _Moving(torch.overrides.TorchFunctionMode):
    """It has the tensors that a batch's own `to` method sends to a device moved without a wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = *args, *(kwargs or {}).values()
        if func is torch.Tensor.to and any(each is self.device for each in given):
            args = move(args[0], self.device), *args[1:]
        return func(*args, **kwargs or {})


def _beside_compute(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy on a stream of its own. The host runs ahead, so the last step's kernels still run."""
    compute = torch.cuda.current_stream(device)
    with torch.cuda.stream(copies := _copy_stream(compute.device)):
        moved = tensor.to(compute.device, non_blocking=True)
    copies.record_event().synchronize()  # The data may fill the same pinned buffer again.
    moved.record_stream(compute)
    return moved
