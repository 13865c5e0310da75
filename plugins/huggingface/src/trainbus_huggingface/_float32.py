"""Keeping trainable weights in float32, for a model that was loaded in half precision.

bfloat16 has eight bits, so an update below 1/256 of a weight is rounded away. Most updates are.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trainbus.inspection import uncompiled
from trainbus.weights import plain_name
from trainbus_huggingface._models import base_of, is_transformers

_TYPES = "_trainbus_loaded_types"
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def widen(model: nn.Module) -> None:
    """Make the trainable parameters float32, and the model compute in bfloat16 from now on."""
    if not (narrow := set(_half(model.parameters()))):
        return
    base = base_of(model)
    if _TYPES not in vars(base):
        vars(base)[_TYPES] = {}
        for module in model.modules():
            # peft bypasses its base's hooks, and `generate` may call an encoder by itself.
            if module is uncompiled(model) or is_transformers(module):
                autocast = _Autocast()
                module.register_forward_pre_hook(autocast.enter)
                module.register_forward_hook(autocast.leave, always_call=True)
            elif isinstance(module, _NORMS) and module.weight is not None:
                module.register_forward_pre_hook(_like_weight)
    types = {plain_name(k): v.dtype for k, v in model.state_dict().items() if _is_half(v)}
    vars(base)[_TYPES] = types | loaded_types(model)
    # BatchNorm wants its statistics in the type of its weight.
    norms = (m for m in model.modules() if isinstance(m, _NORMS) and m.weight in narrow)
    narrow.update(buffer for norm in norms for buffer in norm.buffers() if _is_half(buffer))
    # Unlike a write to `.data`, this tells FSDP of the change.
    model._apply(lambda tensor: tensor.float() if tensor in narrow else tensor)  # noqa: SLF001


def loaded_types(model: nn.Module) -> dict[str, torch.dtype]:
    """Return the types that the tensors had before `widen`, by name."""
    return dict(vars(base_of(model)).get(_TYPES, {}))


def warn_of_lost_updates(parameters: Iterable[Tensor]) -> None:
    if half := _half(parameters):
        warnings.warn(
            f"Your optimizer trains {len(half)} parameters in {half[0].dtype}, which rounds small "
            'updates away. Load the model with dtype=torch.float32 and add Precision("bf16"), or '
            "let 'huggingface' build the optimizer. If yours makes up for the rounding, pass "
            "HuggingFace(float32_weights=False).",
            stacklevel=2,
        )


def _half(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [p for p in parameters if p.requires_grad and _is_half(p)]


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)


def _like_weight(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A frozen norm may get float32 from a layer that trains, and autocast leaves it so."""
    return (inputs[0].to(norm.weight.dtype), *inputs[1:]) if _is_half(norm.weight) else inputs


class _Autocast:
    """Two hooks that run a module under autocast, unless its caller does."""

    def __init__(self) -> None:
        self._open: list[torch.autocast | None] = []

    def enter(self, module: Any, _inputs: object) -> None:
        device, context = module.device.type, None
        if not torch.is_autocast_enabled(device):
            # A cache would hold a second copy of every weight, and FSDP's shards would outlive it.
            context = torch.autocast(device, torch.bfloat16, cache_enabled=False).__enter__()
        self._open.append(context)

    def leave(self, *_: object) -> None:
        if self._open and (context := self._open.pop()) is not None:
            context.__exit__(None, None, None)
