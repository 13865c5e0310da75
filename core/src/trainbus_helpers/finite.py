"""Telling a model that has diverged from one that holds infinities on purpose."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from trainbus import inspection

_WIDE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class FiniteCheck:
    """Finds the tensors that training has spoilt.

    A NaN spoils one, and so does an infinity in a parameter or in a saved buffer, unless the tensor
    began with one. A buffer's -inf is a mask, except where it has replaced ordinary numbers.
    """

    def __init__(self) -> None:
        self._accepted: set[tuple[str, str]] = set()  # Each is a name, and "nan", "inf" or "-inf".
        self._once_finite: set[tuple[str, torch.Size]] = set()
        self._unread: list[_Measured] = []

    def accept(self, parameters: Mapping[str, Tensor], model: nn.Module | None = None) -> None:
        """Take what the parameters and `model`'s buffers hold as intended. It does not wait."""
        self._unread.append(_Measured(parameters, model))

    def spoilt(self, parameters: Mapping[str, Tensor], model: nn.Module | None = None) -> list[str]:
        """Return the names of those that are spoilt. If all is finite, it waits once a device."""
        now = _Measured(parameters, model)
        if not all(math.isfinite(end) for ends in now.ends.values() for end in ends):
            while self._unread:
                self._accepted.update(self._faults(self._unread.pop(0)))
        faults = (name for name, kind in self._faults(now) if (name, kind) not in self._accepted)
        return list(dict.fromkeys(faults))

    def _faults(self, measured: "_Measured") -> Iterator[tuple[str, str]]:
        for name, (least, most) in measured.ends.items():
            seen = name, measured.shapes[name]
            if math.isfinite(least) and math.isfinite(most):
                self._once_finite.add(seen)
            elif math.isnan(most):
                yield name, "nan"
            elif name not in measured.caches:
                if most == math.inf:
                    yield name, "inf"
                # An additive mask leaves its open places at 0, which no running statistic does.
                mask = most == 0 or "mask" in name.rpartition(".")[2].lower()
                overflowed = seen in self._once_finite and not mask
                if least == -math.inf and (name in measured.parameters or overflowed):
                    yield name, "-inf"


class _Measured:
    """Each tensor's lowest and highest value, which stay on its device until `ends` is read."""

    def __init__(self, parameters: Mapping[str, Tensor], model: nn.Module | None) -> None:
        self.parameters = set(parameters)
        self.caches = set() if model is None else _unsaved_buffers(model)
        self.shapes: dict[str, torch.Size] = {}
        self._by_device: dict[torch.device, dict[str, Tensor]] = collections.defaultdict(dict)
        for name, tensor in (
            *parameters.items(),
            *(() if model is None else model.named_buffers()),
        ):
            if (values := _real_values(tensor)) is not None and values.numel():
                self._by_device[values.device][name] = torch.stack(values.aminmax())
                self.shapes[name] = tensor.shape

    @functools.cached_property
    def ends(self) -> dict[str, list[float]]:
        return {
            name: ends
            for group in self._by_device.values()
            for name, ends in zip(group, torch.stack([*group.values()]).tolist(), strict=True)
        }


def _unsaved_buffers(model: nn.Module) -> set[str]:
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name in module._non_persistent_buffers_set  # noqa: SLF001
    }


def _real_values(tensor: Tensor) -> Tensor | None:
    """Return the values in a form that `aminmax` takes, or None if they cannot be infinite."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return None
    values = inspection.local_shard(tensor).detach()
    if type(values) is not Tensor:  # A quantized subclass supports only a few operations.
        return None
    if values.layout is not torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    if "float8" in str(values.dtype):
        return values.bfloat16()
    return values if values.dtype in _WIDE else None
