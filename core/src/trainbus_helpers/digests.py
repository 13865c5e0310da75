"""A cheap digest of a batch, by which runs or ranks tell whether they have the same data."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainbus.inspection import is_sharded

_MOST_VALUES = 1024
_MOST_ITEMS = 64


def excerpt(batch: Any) -> list[Any]:
    """Return evenly spaced values of a batch. Tensors are copied where they are, with no wait."""
    return list(_parts(batch, 6))


def digest(parts: list[Any] | int) -> int:
    """Return a number that stands for an excerpt. It reads the excerpt's tensors."""
    if isinstance(parts, int):
        return parts
    values = [part.tolist() if isinstance(part, torch.Tensor) else part for part in parts]
    return zlib.crc32(ascii(values).encode())


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if value is None or isinstance(value, (bool, int, float, complex)):
        yield value
    elif isinstance(value, (str, bytes)):
        yield len(value), value[:: _stride(len(value), _MOST_VALUES)]
    elif isinstance(value, torch.Tensor):
        dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
        if dense and not (value.is_meta or is_sharded(value)):
            yield tuple(value.shape)
            plain = value.detach().as_subclass(torch.Tensor)  # A subclass's methods may need more.
            yield plain.flatten()[:: _stride(value.numel(), _MOST_VALUES)].clone()
    elif not depth:
        return
    elif type(value).__module__ == "numpy" and hasattr(value, "flat"):
        items = value.flat[:: _stride(value.size, _MOST_VALUES)].tolist()
        yield from _parts(items, depth - 1) if value.dtype.hasobject else items
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str)[:_MOST_ITEMS]:
            yield from _parts(value[key], depth - 1)
    elif isinstance(value, (list, tuple)):
        yield len(value)
        for item in list(value)[:: _stride(len(value), _MOST_ITEMS)]:
            yield from _parts(item, depth - 1)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _parts(vars(value), min(depth - 1, 3))
    elif hasattr(value, "__slots__"):
        yield from _parts([getattr(value, name, None) for name in value.__slots__], depth - 1)


def _stride(size: int, most: int) -> int:
    return 1 if size <= most else size // most | 1  # An odd stride does not follow one column.
