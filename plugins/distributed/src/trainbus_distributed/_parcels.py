"""A value in two parts: a small description for a message, and tensors that travel in bulk.

The tensors go through the device's own backend, so that the host does not wait for the device.
"""

import functools
import io
import math
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainbus.inspection import is_sharded
from trainbus_distributed._channel import Pickler

Slot = tuple[tuple[int, ...], torch.dtype, str, bool]
"""A tensor's shape, its type, its kind of device, and whether it carries a gradient."""
Slots = Sequence[Sequence[Slot]]
"""The slots of each rank."""

_ALIGNMENT = 16  # Bytes can be viewed as another type only at a multiple of its size.


def _tensor_number(_index: int) -> NoReturn:
    raise NotImplementedError("`unpack` puts the tensor in the place of this call.")


def pack(value: Any, *, parameters: bool) -> tuple[bytes, list[Tensor]]:
    """Take out the tensors that are on an accelerator or carry a gradient, and pickle the rest.

    Unless `parameters` is set, a parameter is pickled, so that a module arrives as a module.
    """
    tensors: list[Tensor] = []

    class Packer(Pickler):
        def reducer_override(self, obj: object) -> Any:
            if not (isinstance(obj, Tensor) and _goes_in_bulk(obj, parameters)):
                return super().reducer_override(obj)
            tensors.append(obj)
            return _tensor_number, (len(tensors) - 1,)

    Packer(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue(), tensors


def unpack(pickled: bytes, tensors: Sequence[Tensor]) -> Any:
    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return tensors.__getitem__ if found is _tensor_number else found

    return Unpacker(io.BytesIO(pickled)).load()


def _goes_in_bulk(tensor: Tensor, parameters: bool) -> bool:
    odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or is_sharded(tensor)
    if odd or tensor.layout is not torch.strided:
        return False
    if isinstance(tensor, nn.Parameter) and not parameters:
        return False
    return slot_of(tensor)[3] or (type(tensor) is Tensor and not tensor.is_cpu)


def slot_of(tensor: Tensor) -> Slot:
    carries = tensor.requires_grad and torch.is_grad_enabled()
    return tuple(tensor.shape), tensor.dtype, tensor.device.type, carries


@torch.no_grad()
def exchange(slots: Slots, own: Sequence[Tensor], gloo: Any) -> list[list[Tensor]]:
    """Return every rank's tensors. All ranks must call it, with the same `slots`."""
    if not any(slots):
        return [[] for _ in slots]
    device, group = _way(slots, gloo)
    sizes = [[_aligned(math.prod(slot[0]) * slot[1].itemsize) for slot in rank] for rank in slots]
    sent = torch.zeros(max(_ALIGNMENT, *map(sum, sizes)), dtype=torch.uint8, device=device)
    me = dist.get_rank()
    for view, tensor in zip(_views(sent, slots[me], sizes[me]), own, strict=True):
        view.copy_(tensor)
    if len(senders := [rank for rank, held in enumerate(slots) if held]) == 1:
        dist.broadcast(sent, senders[0], group)
        received = [sent] * len(slots)
    else:
        received = [torch.empty_like(sent) for _ in slots]
        dist.all_gather(received, sent, group)
    return [
        [view.to(slot[2], copy=True) for view, slot in zip(_views(*each), each[1], strict=True)]
        for each in zip(received, slots, sizes, strict=True)
    ]


@torch.no_grad()
def sum_gradients(slots: Slots, gradients: Sequence[Tensor | None], gloo: Any) -> list[Tensor]:
    """Return the ranks' summed gradients for this rank's slots, in float32 at least.

    `gradients` has one entry for each slot of each rank, or is empty if this rank has none.
    """
    device, group = _way(slots, gloo)
    flat = [slot for rank in slots for slot in rank]
    dtype = functools.reduce(torch.promote_types, (slot[1] for slot in flat), torch.float32)
    sizes = [math.prod(slot[0]) for slot in flat]
    total = torch.zeros(sum(sizes), dtype=dtype, device=device)
    parts = [part.view(slot[0]) for part, slot in zip(total.split(sizes), flat, strict=True)]
    for part, gradient in zip(parts, gradients, strict=False):
        if gradient is not None:
            part.copy_(gradient)
    dist.all_reduce(total, group=group)
    me = dist.get_rank()
    own = zip(parts[sum(map(len, slots[:me])) :], slots[me], strict=False)
    return [(part if slot[1].is_complex else part.real).to(slot[2]) for part, slot in own]


def _way(slots: Slots, gloo: Any) -> tuple[str, Any]:
    """Return the device and the group. A group that the user made may not serve the CPU."""
    devices = {slot[2] for rank in slots for slot in rank} - {"cpu"}
    return (min(devices), None) if devices else ("cpu", gloo)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _views(data: Tensor, slots: Sequence[Slot], sizes: Sequence[int]) -> list[Tensor]:
    parts = zip(data[: sum(sizes)].split(list(sizes)), slots, strict=True) if slots else ()
    return [part.view(dtype)[: math.prod(shape)].view(shape) for part, (shape, dtype, *_) in parts]
