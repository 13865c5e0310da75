"""Remembering what a batch's integers were on the host, so that a plan need not wait for them."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainbus import nested

_COPIES: Any = WeakIdKeyDictionary()


def note_host_copies(moved: Any, on_host: Any) -> None:
    """Take a batch on its device, and the one that it is an unchanged copy of."""
    for tensor, own in zip(nested.leaves(moved), nested.leaves(on_host), strict=True):
        if (
            isinstance(own, Tensor)
            and own.is_cpu
            and not (tensor.is_cpu or own.is_floating_point())
        ):
            _COPIES[tensor] = own.clone(), tensor._version  # noqa: SLF001


def host_copy(tensor: Tensor) -> Tensor | None:
    """Return the tensor's values on the host, or None if that would have to wait for the device."""
    if tensor.is_cpu:
        return tensor
    own, version = _COPIES.get(tensor, (None, None))
    return own if own is not None and version == tensor._version else None  # noqa: SLF001


def on_host(tensor: Tensor) -> Tensor:
    """Return the tensor's values. It waits for the device only if no copy was noted."""
    own = host_copy(tensor)
    return tensor.cpu() if own is None else own
