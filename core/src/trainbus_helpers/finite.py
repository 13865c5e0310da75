"""Telling a model that has diverged from one that holds infinities on purpose."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping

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
        self._finite_shapes: dict[str, torch.Size] = {}
        self._unread: list[Iterator[tuple[str, str]]] = []

    def accept(self, parameters: Mapping[str, Tensor], model: nn.Module | None = None) -> None:
        """Take what the parameters and `model`'s buffers hold as intended. It does not wait."""
        self._unread.append(self._faults(parameters, model))

    def spoilt(self, parameters: Mapping[str, Tensor], model: nn.Module | None = None) -> list[str]:
        """Return the names of those that are spoilt. It waits for each device once."""
        while self._unread:
            self._accepted.update(self._unread.pop(0))
        faults = self._faults(parameters, model)
        return list(
            dict.fromkeys(name for name, kind in faults if (name, kind) not in self._accepted)
        )

    def _faults(
        self, parameters: Mapping[str, Tensor], model: nn.Module | None
    ) -> Iterator[tuple[str, str]]:
        """Measure the tensors now, and return an iterator that reads the result."""
        buffers = {} if model is None else dict(model.named_buffers())
        caches = set() if model is None else _unsaved_buffers(model)
        by_device: dict[torch.device, dict[str, Tensor]] = collections.defaultdict(dict)
        shapes = {}
        for name, tensor in {**parameters, **buffers}.items():
            if (values := _real_values(tensor)) is not None and values.numel():
                by_device[values.device][name], shapes[name] = (
                    torch.stack(values.aminmax()),
                    tensor.shape,
                )
        return self._read(by_device.values(), shapes, set(parameters), caches)

    def _read(
        self,
        groups: Iterable[dict[str, Tensor]],
        shapes: dict[str, torch.Size],
        parameters: set[str],
        caches: set[str],
    ) -> Iterator[tuple[str, str]]:
        for group in groups:
            for name, (least, most) in zip(
                group, torch.stack([*group.values()]).tolist(), strict=True
            ):
                if math.isfinite(least) and math.isfinite(most):
                    self._finite_shapes[name] = shapes[name]
                elif math.isnan(most):
                    yield name, "nan"
                elif name not in caches:
                    if most == math.inf:
                        yield name, "inf"
                    # An additive mask leaves its open places at 0, which no running statistic does.
                    mask = most == 0 or "mask" in name.rpartition(".")[2].lower()
                    overflowed = self._finite_shapes.get(name) == shapes[name] and not mask
                    if least == -math.inf and (name in parameters or overflowed):
                        yield name, "-inf"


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
