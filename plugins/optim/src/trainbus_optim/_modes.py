"""Optimizers with `train()` and `eval()`, such as the schedule-free ones."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trainbus.inspection import local_shard, parameters_of


def with_modes(optimizers: Sequence[Any]) -> list[Any]:
    return [o for o in optimizers if all(callable(getattr(o, m, None)) for m in ("train", "eval"))]


@contextlib.contextmanager
def evaluating(optimizers: Sequence[Any]) -> Iterator[None]:
    """Switch to eval mode and back. The round trip would round the weights, so they are kept."""
    stepped = {p for optimizer in optimizers for p in getattr(optimizer, "state", ())}
    with kept([p for p in parameters_of(optimizers) if p.requires_grad or p in stepped]):
        try:
            for optimizer in optimizers:
                optimizer.eval()
            yield
        finally:
            for optimizer in optimizers:
                optimizer.train()


@contextlib.contextmanager
def kept(tensors: Sequence[Tensor], spare: list[Tensor] | None = None) -> Iterator[None]:
    """Give the tensors their values back afterwards, from a copy in host memory.

    `spare` holds that memory between calls, since new pages cost more than the copy itself.
    """
    own, copies = [local_shard(tensor.detach()) for tensor in tensors], []
    if spare:
        copies, spare[:] = spare[:], []
    if [(t.shape, t.dtype) for t in own] == [(t.shape, t.dtype) for t in copies]:
        overwrite(copies, own)
    else:
        copies = [tensor.to("cpu", copy=True) for tensor in own]
    try:
        yield
    finally:
        overwrite(tensors, copies)
        if spare is not None:
            spare[:] = copies


@torch.no_grad()
def overwrite(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        local_shard(tensor).copy_(value)
