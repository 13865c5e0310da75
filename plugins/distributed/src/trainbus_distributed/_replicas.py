"""Keeping the ranks' models alike where gradients do not: at the start, and in their buffers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

import trainbus as tb
from trainbus_distributed._reduction import broadcast_in_place


def check_alike(trainer: tb.Trainer, model: nn.Module) -> None:
    tensors = list(model.parameters())
    if any(map(nn.parameter.is_lazy, tensors)):
        raise tb.ConfigurationError("The model has lazy parameters. Run one forward pass first.")
    shapes = hash(tuple((*tensor.shape, tensor.element_size()) for tensor in tensors))
    if len(set(trainer.all_gather(shapes))) > 1:
        raise tb.ConfigurationError("The ranks have different models. Build the same on each.")


def drifting_state(model: nn.Module) -> dict[str, Any]:
    """Return the buffers and the extra state, which each rank's own batches change."""
    return {
        key: value.clone() if isinstance(value, Tensor) else value
        for key, value in model.state_dict(keep_vars=True).items()
        if not isinstance(value, nn.Parameter)
    }


@contextlib.contextmanager
def kept(tensors: Iterable[Tensor]) -> Iterator[None]:
    own = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in own:
            if tensor.shape == values.shape:
                tensor.data.copy_(values)  # `.data` hides this from autograd's version check.


def _saved_buffers(model: nn.Module) -> list[Tensor]:
    """Return the buffers that are part of the model's state. The others are caches."""
    saved = model.state_dict()
    return [buffer for name, buffer in model.named_buffers() if name in saved]


def share_buffers(trainer: tb.Trainer, model: nn.Module, source: int = 0) -> None:
    """Copy one rank's buffers, except those whose shape differs between the ranks."""
    buffers = _saved_buffers(model)
    shapes = zip(*trainer.all_gather([tuple(buffer.shape) for buffer in buffers]), strict=True)
    broadcast_in_place(
        (b for b, s in zip(buffers, shapes, strict=True) if len(set(s)) == 1), source
    )
