"""torch's spectral norm and weight norm, which keep values that are derived from the weights.

torch has no public way to find them or to update those values, so this file uses private names.
"""

# ruff: noqa: SLF001

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from trainbus.inspection import is_sharded

_ITERATIONS = 50


def singular_vectors(model: nn.Module) -> list[Tensor]:
    """Return the buffers with which spectral norm estimates each weight's norm."""
    vectors = [b for m in model.modules() if isinstance(m, _SpectralNorm) for b in m.buffers()]
    for module, hook in _hooks(model):
        if isinstance(hook, SpectralNorm):
            vectors += [getattr(module, f"{hook.name}_{side}") for side in "uv"]
    return vectors


@torch.no_grad()
def refresh(model: nn.Module, replaced: Collection[Tensor]) -> None:
    """Derive the values again for the weights in `replaced`. Evaluation mode never would."""
    for chain in model.modules():
        if isinstance(chain, ParametrizationList) and any(
            parameter in replaced for parameter in chain.parameters()
        ):
            _refresh_chain(chain)
    for module, hook in _hooks(model):
        own = list(module.parameters(recurse=False))
        if not any(parameter in replaced for parameter in own):
            continue
        mode = {}
        if isinstance(hook, SpectralNorm):
            weight, u, v = (getattr(module, f"{hook.name}_{end}") for end in ("orig", "u", "v"))
            _iterate(hook.reshape_weight_to_matrix(_whole(weight)), u, v, hook.eps)
            mode = {"do_power_iteration": False}
        if not any(map(is_sharded, own)):
            setattr(module, hook.name, hook.compute_weight(module, **mode))


@contextlib.contextmanager
def cached_weights_kept(model: nn.Module) -> Iterator[None]:
    """Put back the `weight` attribute in which the hook-based norms leave their last result."""
    with contextlib.ExitStack() as stack:
        for module, hook in _hooks(model):
            stack.callback(setattr, module, hook.name, getattr(module, hook.name))
        yield


def _hooks(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, (SpectralNorm, WeightNorm)):
                yield module, hook


def _refresh_chain(chain: ParametrizationList) -> None:
    originals = [*chain.parameters(recurse=False), *chain.buffers(recurse=False)]
    for at, norm in enumerate(chain):
        if not (isinstance(norm, _SpectralNorm) and hasattr(norm, "_u")):
            continue
        inputs = [_whole(original) for original in originals]
        for earlier in list(chain)[:at]:
            inputs = [earlier(*inputs)]
        u, v = norm.get_buffer("_u"), norm.get_buffer("_v")
        _iterate(norm._reshape_weight_to_matrix(inputs[0]), u, v, norm.eps)


def _iterate(matrix: Tensor, u: Tensor, v: Tensor, eps: float) -> None:
    """Make `u` and `v` the matrix's first singular vectors, by the power method."""
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float32))
    right = v.to(matrix)
    for _ in range(_ITERATIONS):
        left = F.normalize(matrix @ right, dim=0, eps=eps)
        right = F.normalize(matrix.mH @ left, dim=0, eps=eps)
    u.copy_(left)
    v.copy_(right)


def _whole(tensor: Any) -> Tensor:
    whole: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole
