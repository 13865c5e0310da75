"""Telling a model that has diverged from one that holds infinities on purpose."""

import collections
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from trainbus import inspection

_WIDE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class FiniteCheck:
    """Finds the tensors that make a model unfit to save.

    A NaN does, and so does an infinity in a parameter or in a saved buffer, unless the tensor began
    with one. A buffer's -inf is a mask, except where it has replaced ordinary numbers.
    """

    def __init__(self) -> None:
        self._accepted: set[tuple[str, str]] = set()  # Each is a name, and "nan", "inf" or "-inf".
        self._finite_shapes: dict[str, torch.Size] = {}

    def accept(self, model: nn.Module) -> None:
        """Take whatever the model holds now as intended."""
        self._accepted |= set(self._faults(model))

    def spoilt(self, model: nn.Module) -> set[str]:
        return {name for name, kind in self._faults(model) if (name, kind) not in self._accepted}

    def _faults(self, model: nn.Module) -> Iterator[tuple[str, str]]:
        parameters = dict(model.named_parameters())
        tensors = parameters | dict(model.named_buffers())
        for name, (least, most) in _extremes(tensors).items():
            shape = tensors[name].shape
            if math.isfinite(least) and math.isfinite(most):
                self._finite_shapes[name] = shape
            elif math.isnan(most):
                yield name, "nan"
            elif name in parameters or _is_saved(model, name):
                if most == math.inf:
                    yield name, "inf"
                # An additive mask leaves its open places at 0, which no running statistic does.
                mask = most == 0 or "mask" in name.rpartition(".")[2].lower()
                overflowed = self._finite_shapes.get(name) == shape and not mask
                if least == -math.inf and (name in parameters or overflowed):
                    yield name, "-inf"


def _is_saved(model: nn.Module, buffer: str) -> bool:
    owner, _, name = buffer.rpartition(".")
    return name not in vars(model.get_submodule(owner))["_non_persistent_buffers_set"]


def _extremes(tensors: dict[str, Tensor]) -> dict[str, list[float]]:
    """Return each tensor's least and greatest value. It waits for each device once."""
    by_device: dict[torch.device, dict[str, tuple[Tensor, Tensor]]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        if (values := _real_values(tensor)) is not None and values.numel():
            by_device[values.device][name] = torch.aminmax(values)
    found: dict[str, list[float]] = {}
    for pairs in by_device.values():
        rows = torch.stack([value for pair in pairs.values() for value in pair]).view(-1, 2)
        found.update(zip(pairs, rows.tolist(), strict=True))
    return found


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
