"""Recognizing a model's weights later, without keeping a copy of them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainbus.inspection import local_shard
from trainbus.weights import checksums

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CHUNK = 2**24  # No more than so many elements are converted at once.


class Fingerprint:
    """Checksums of some tensors. Moving a tensor to another device or dtype does not change it.

    Taking the fingerprint does not wait for the device, and comparing does.
    """

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._checksums = {
            key: {dtype: _checksum(tensor, dtype) for dtype in _DTYPES}
            for key, tensor in tensors.items()
        }

    def changed(self, tensors: Mapping[int, Tensor]) -> set[int]:
        """Return the keys whose tensors are missing or hold other values."""
        changed = self._checksums.keys() - tensors.keys()
        for key in self._checksums.keys() & tensors.keys():
            dtype = tensors[key].dtype if tensors[key].dtype in _DTYPES else torch.float32
            now = _checksum(tensors[key], dtype)
            if not torch.equal(now, self._checksums[key][dtype].to(now.device)):
                changed.add(key)
        return changed


def _checksum(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    values = local_shard(tensor.detach())
    values = torch.view_as_real(values) if values.is_complex() else values
    chunks = (chunk.to(dtype) for chunk in values.reshape(-1).split(_CHUNK))
    return torch.cat(list(checksums(chunks)))
