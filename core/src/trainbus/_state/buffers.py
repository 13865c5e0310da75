"""Putting a model's buffers back, after a pass that is to leave no trace."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def remember_buffers(model: nn.Module) -> Callable[[], None]:
    """Copy the buffers, and return a function that puts them back.

    A buffer with `persistent=False` that the pass replaces is taken for a cache, and stays. Its
    module may keep the cache's size in an attribute, which must go on matching it.
    """
    kept = [
        (module, name, buffer, None if buffer is None else buffer.detach().clone())
        for module in model.modules()
        for name, buffer in vars(module)["_buffers"].items()
        if not nn.parameter.is_lazy(buffer)
    ]

    def put_back() -> None:
        for module, name, buffer, values in kept:
            held, caches = vars(module)["_buffers"], vars(module)["_non_persistent_buffers_set"]
            if name in caches and held[name] is not buffer:
                continue
            same_shape = values is not None and buffer.shape == values.shape
            held[name] = buffer if same_shape else values
            if same_shape and not _is_expanded(buffer):
                buffer.data.copy_(values)  # A backward pass to come must not see a change.

    return put_back


def _is_expanded(tensor: Tensor) -> bool:
    """Return whether several elements share one place in memory, so that torch refuses a copy."""
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=False))
