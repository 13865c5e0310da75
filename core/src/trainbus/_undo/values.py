"""Copies of tensors' values."""

import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from trainbus._undo.on_disk import OnDisk
from trainbus.inspection import local_shard

LARGE = 2**16
"""A tensor with more elements may be data or a constant, which is not worth a copy each time."""


@attrs.define(eq=False)
class Constant:
    """A large tensor that has not been seen to change, with its one copy on the host."""

    values: Tensor
    stamp: tuple[Any, ...]
    uses: int = 0


Constants = dict[Tensor, Constant | None]
"""The large tensors that earlier copies have met. None marks one that changes."""


class Values:
    """The values that some tensors have now.

    Small tensors are copied together, in one operation for each device and type. With `constants`,
    a large one that never changes is copied only once. With `on_host` no copy is on a device, and
    a large frozen parameter's is not in memory.
    """

    def __init__(
        self, tensors: Iterable[Tensor], constants: Constants | None, *, on_host: bool = False
    ) -> None:
        self._stamps: dict[Tensor, tuple[Any, ...]] = {}
        self._copies: dict[Tensor, Tensor] = {}
        self._by_stamp: set[Tensor] = set()  # These count as unchanged while their stamps are.
        self._on_disk: OnDisk | None = None
        groups: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            if tensor in self._stamps or nn.parameter.is_lazy(tensor) or tensor.is_nested:
                continue
            self._stamps[tensor] = stamp(tensor)
            large = tensor.numel() > LARGE
            joinable = type(tensor) is Tensor and _is_dense(tensor) and not tensor.requires_grad
            if joinable and not (large or on_host):
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
            elif large and on_host and _is_frozen(tensor):
                self._on_disk = self._on_disk or OnDisk()
                self._on_disk.add(tensor, _copy(tensor, "cpu"))
            elif not (large and constants is not None and self._share(tensor, constants)):
                self._copies[tensor] = _copy(tensor, "cpu" if on_host else None)
        self._groups = [(group, _joined(group)) for group in groups.values()]

    def renew(self) -> bool:
        """Copy the values again, or return False unless all are small and have their shapes."""
        shapes = [tensor.shape for tensor in self._stamps]
        if self._copies or shapes != [then[0] for then in self._stamps.values()]:
            return False
        self._groups = [(group, _joined(group)) for group, _ in self._groups]
        return True

    def _share(self, tensor: Tensor, constants: Constants) -> bool:
        """Use the one copy of a constant. A write through `.data` shows only in its values.

        So those are compared too, but ever less often, since that reads the whole tensor.
        """
        now = self._stamps[tensor]
        if tensor not in constants:
            known = constants[tensor] = Constant(_copy(tensor, "cpu"), now)
        elif (known := constants[tensor]) is None:  # type: ignore[assignment]
            return False
        elif known.stamp == now and (known.uses & (known.uses - 1) or not _is_plain(tensor)):
            self._by_stamp.add(tensor)
        elif not _same_bits(_own(tensor), known.values):
            constants[tensor] = None
            return False
        known.stamp, known.uses, self._copies[tensor] = now, known.uses + 1, known.values
        return True

    def changed(self) -> dict[Tensor, Tensor]:
        """Return the earlier values of the tensors that have changed. It waits for the device."""
        found, copies = {}, dict(self._copies)
        for group, joined in self._groups:
            alike = all(stamp(tensor)[:3] == self._stamps[tensor][:3] for tensor in group)
            if not (alike and _same_bits(_joined(group), joined)):
                shapes = [self._stamps[tensor][0] for tensor in group]
                pieces = joined.split([shape.numel() for shape in shapes])
                copies.update(zip(group, map(Tensor.view, pieces, shapes), strict=True))
        for tensor, values in itertools.chain(copies.items(), self._on_disk or ()):
            now, then = stamp(tensor), self._stamps[tensor]
            if now == then and (tensor in self._by_stamp or not _is_plain(tensor)):
                continue
            if now[:3] != then[:3] or not _same_bits(_own(tensor), values):
                found[tensor] = values
        return found

    def put_back(self, changed: dict[Tensor, Tensor]) -> None:
        """Write what `changed` returned. A backward pass that is still to come sees no change."""
        for tensor, values in changed.items():
            then = self._stamps[tensor]
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if stamp(tensor)[:3] != then[:3] or _is_expanded(tensor):
                    tensor.data = values.to(then[2], copy=True)
                else:
                    (local_shard(tensor.data) if _is_plain(tensor) else tensor).copy_(values)


def stamp(tensor: Tensor) -> tuple[Any, ...]:
    """Return what shows a change with no look at the values, unless it was made through `.data`."""
    version = 0 if tensor.is_inference() else tensor._version  # noqa: SLF001
    address = tensor.data_ptr() if type(tensor) is Tensor and tensor.layout is torch.strided else 0
    return tensor.shape, tensor.dtype, tensor.device, version, address


def _own(tensor: Tensor) -> Tensor:
    return local_shard(tensor.detach())


def _copy(tensor: Tensor, device: str | None) -> Tensor:
    return tensor if tensor.is_meta else _own(tensor).to(device or tensor.device, copy=True)


def _joined(group: list[Tensor]) -> Tensor:
    joined = torch._C._nn.flatten_dense_tensors(group)  # noqa: SLF001 (`cat` needs a loop first)
    return joined if len(group) > 1 else joined.clone()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)


def _is_plain(tensor: Tensor) -> bool:
    return _is_dense(tensor) and type(_own(tensor)) is Tensor


def _is_frozen(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad and _is_plain(tensor)


def _is_expanded(tensor: Tensor) -> bool:
    """Return whether several elements share one place in memory, so that torch refuses a copy."""
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=False))


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if not _is_plain(first) or (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    pair = (t.resolve_conj().flatten().contiguous() for t in (first.to(second.device), second))
    bits = {1: torch.int8, 2: torch.int16}.get(first.element_size(), torch.int32)
    return torch.equal(*(t.as_strided(t.shape, [1]).view(bits) for t in pair))
