"""Fetching a tensor from an accelerator without waiting for it."""

import torch
from torch import Tensor


class HostCopy:
    """The copy is queued behind the device's other work, and can be read once it has arrived."""

    def __init__(self, tensor: Tensor) -> None:
        # These backends would wait during a copy to memory that is not pinned.
        pinned = tensor.device.type in ("cuda", "xpu")
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
        self._host.copy_(tensor, non_blocking=True)
        self._done = torch.Event(tensor.device)
        self._done.record(torch.accelerator.current_stream(tensor.device))

    def numbers(self) -> list[float] | None:
        """Return the tensor's values, or None if they are still under way."""
        return self._host.tolist() if self._done.query() else None
