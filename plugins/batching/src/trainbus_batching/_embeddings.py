"""Adding a pass's gradient to an embedding without building a gradient of the whole table.

On the CPU, filling a table of zeros is most of what a small pass costs. A sparse gradient avoids
that, and autograd adds it to the dense one that an earlier pass has left, so `.grad` stays dense.
On an accelerator the zeros are cheap, and the sparse sum would not be repeatable.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

import trainbus as tb
from trainbus_batching._check import in_lockstep

_LEAST_VALUES = 2**18


def large_embeddings(trainer: tb.Trainer) -> list[nn.Embedding]:
    """Return the embeddings whose gradients autograd alone adds up, and that are worth it."""
    backward = trainer.provider("backward")
    by_autograd = backward is not None and backward.plugin == "core" and not in_lockstep(trainer)
    if trainer.device.type != "cpu" or not by_autograd:
        return []
    return [
        module
        for module in trainer.model.modules()
        if isinstance(module, nn.Embedding) and not (module.sparse or module.scale_grad_by_freq)
        if module.num_embeddings * module.embedding_dim >= _LEAST_VALUES
    ]


@contextlib.contextmanager
def sparse_additions(embeddings: Sequence[nn.Embedding]) -> Iterator[None]:
    """Surround the forward pass of any pass but the window's first, which clears the gradients."""
    handles = [module.register_forward_pre_hook(_make_sparse) for module in embeddings]
    try:
        yield
    finally:
        for module, handle in zip(embeddings, handles, strict=True):
            module.sparse = False
            handle.remove()


@contextlib.contextmanager
def all_sparse(embeddings: Sequence[nn.Embedding]) -> Iterator[None]:
    """Surround a pass whose backward pass also covers one with dense gradients."""
    plain = [module for module in embeddings if type(module.weight) is nn.Parameter]
    try:
        for module in plain:
            module.sparse = True
        yield
    finally:
        for module in plain:
            module.sparse = False


def _make_sparse(module: nn.Embedding, _inputs: object) -> None:
    if torch.compiler.is_compiling():  # The compiler cannot make sparse gradients.
        return
    weight = module.weight
    # A user's hook on the weight would be given the sparse gradient.
    if type(weight) is nn.Parameter and not weight._backward_hooks:  # noqa: SLF001
        module.sparse = weight.grad is not None and not weight.grad.is_sparse
