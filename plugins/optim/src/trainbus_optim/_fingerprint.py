"""Recognizing a model's weights later, without keeping a copy of them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainbus.inspection import local_shard

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CHUNK = 2**24  # A checksum needs eight bytes of scratch memory for each element.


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
    """Add up the values' bits as integers, which is exact. The running sums make order count."""
    values = local_shard(tensor.detach())
    values = torch.view_as_real(values) if values.is_complex() else values
    bits = torch.int32 if dtype.itemsize == 4 else torch.int16
    chunks = values.reshape(-1).split(_CHUNK)
    return torch.stack([c.to(dtype).view(bits).cumsum(0, dtype=torch.int64).sum() for c in chunks])
