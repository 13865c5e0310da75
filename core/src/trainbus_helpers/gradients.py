"""Sampling each parameter's gradient, and telling a fault from rounding."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from trainbus_helpers.graphs import graph_nodes

Gradients = Mapping[str, Tensor]
"""Evenly spaced values of each parameter's gradient, so that no whole copy has to be kept."""

_VALUES_A_PARAMETER = 4096
_LEAST_FAULT = 2e-3  # Long sums in float32 can round a gradient by a third of this.
# A gradient that is 0 by arithmetic, as a key's bias has, holds only its neighbours' rounding.
_OF_ITS_MODULE, _OF_ITS_MODEL = 1e-2, 1e-3


class HiddenError(RuntimeError):
    """The gradients cannot be had without harm. The message says why."""


def named(model: nn.Module, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return those of the parameters that train, by their names in the model."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names.get(p, f"parameter {at}"): p for at, p in enumerate(parameters) if p.requires_grad
    }


def sampled(loss: Tensor, parameters: Mapping[str, Tensor], *, alone: bool) -> Gradients:
    """Return the gradient's values. `alone` says that no other rank takes part in a backward."""
    tensors, values = list(parameters.values()), {}
    if not tensors:
        return {}
    if _recomputes(loss):
        gradients = _by_backward(loss, tensors, alone=alone)
    else:
        gradients = torch.autograd.grad(loss, tensors, allow_unused=True)
    for (name, parameter), gradient in zip(parameters.items(), gradients, strict=True):
        stride = parameter.numel() // _VALUES_A_PARAMETER | 1
        chosen = torch.zeros(-(-parameter.numel() // stride), device="cpu")
        if gradient is not None:
            chosen = gradient.to_dense().flatten()[::stride].cpu()
        values[name] = (chosen.real if chosen.is_complex() else chosen).double()
    return values


def difference(
    expected: Sequence[Gradients], found: Sequence[Gradients], tolerance: float, slack: float = 0.0
) -> str:
    """Describe the worst gap between two sums of gradients, or return "" if there is none."""
    # Rounding grows with the terms of a sum, which may cancel.
    sizes = {
        name: max(sum(_size(term[name]) for term in terms) for terms in (expected, found))
        for name in expected[0]
    }
    by_module: dict[str, float] = {}
    for name, size in sizes.items():
        module = name.rpartition(".")[0]
        by_module[module] = max(size, by_module.get(module, 0.0))
    least, gaps = _OF_ITS_MODEL * max(sizes.values(), default=0.0), []
    for name, size in sizes.items():
        first, second = (
            torch.stack([t[name] for t in terms]).sum(0) for terms in (expected, found)
        )
        scale = max(size, _OF_ITS_MODULE * by_module[name.rpartition(".")[0]], least)
        if (error := _size(first - second)) > scale * (max(5 * tolerance, _LEAST_FAULT) + slack):
            gaps.append((error / scale, name))
    gap, name = max(gaps, default=(0.0, ""))
    return name and f"a gradient that is off by {gap:.2%} in {name!r}"


def _size(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0


def _by_backward(
    loss: Tensor, parameters: Sequence[Tensor], *, alone: bool
) -> Sequence[Tensor | None]:
    # Such a hook may step an optimizer, or send the gradient to other ranks.
    if not alone or any(p._post_accumulate_grad_hooks for p in parameters):  # noqa: SLF001
        raise HiddenError(
            "reentrant activation checkpointing hides the gradients. Use `use_reentrant=False`"
        )
    before = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        return [parameter.grad for parameter in parameters]
    finally:
        for parameter, gradient in zip(parameters, before, strict=True):
            parameter.grad = gradient


def _recomputes(loss: Tensor) -> bool:
    """Return whether the graph has reentrant checkpointing, which `autograd.grad` refuses."""
    return any(node.name() == "CheckpointFunctionBackward" for node in graph_nodes(loss))
