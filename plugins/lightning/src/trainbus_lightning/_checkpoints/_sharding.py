"""Whole tensors for a `.ckpt` file, from the shards that FSDP or DeepSpeed leave on each rank."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainbus.inspection import is_sharded


def holds_shards(module: nn.Module) -> bool:
    return any(is_sharded(p) or _is_partitioned(p) for p in module.parameters())


def whole_weights(module: nn.Module, rank: int) -> dict[str, Any]:
    """Return the module's state, whole in rank 0's host memory. Every rank must call it."""
    if not holds_shards(module):
        return module.state_dict()
    state = module.state_dict(keep_vars=True)
    state.update({name: _whole(value, rank) for name, value in state.items()})
    return state


def load_weights(module: nn.Module, saved: Mapping[str, Any], strict: bool) -> None:
    if holds_shards(module):
        live = module.state_dict(keep_vars=True)
        saved = {name: _share(value, live.get(name)) for name, value in saved.items()}
    module.load_state_dict(saved, strict=strict)


def whole_optimizer_state(optimizer: Any, rank: int) -> dict[str, Any]:
    saved: dict[str, Any] = optimizer.state_dict()
    if not any(map(is_sharded, _parameters(optimizer))):
        return saved
    states = saved["state"].items()
    return saved | {"state": {i: {k: _whole(v, rank) for k, v in s.items()} for i, s in states}}


def load_optimizer_state(optimizer: Any, saved: Mapping[str, Any]) -> None:
    parameters = _parameters(optimizer)
    if any(map(is_sharded, parameters)):
        state = {
            index: {name: _share(value, parameters[index]) for name, value in values.items()}
            for index, values in saved["state"].items()
        }
        saved = {**saved, "state": state}
    optimizer.load_state_dict(saved)


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_partitioned(value: object) -> bool:
    """At DeepSpeed's stage 3, a parameter is empty except while it is gathered."""
    return hasattr(value, "ds_id")


def _gathered(value: object, **options: Any) -> contextlib.AbstractContextManager[object]:
    if not _is_partitioned(value):
        return contextlib.nullcontext()
    return sys.modules["deepspeed"].zero.GatheredParameters(value, **options)  # type: ignore[no-any-return]


def _whole(value: Any, rank: int) -> Any:
    if not isinstance(value, Tensor):
        return value
    with _gathered(value):
        full = value.detach().full_tensor() if is_sharded(value) else value.detach()  # type: ignore[attr-defined]
        return full.new_empty(0) if rank else full.to("cpu", copy=True)


def _share(value: Any, live: Any) -> Any:
    """Return what `load_state_dict` takes for the whole tensor `value`, in place of `live`."""
    if _is_partitioned(live) and value.shape == live.ds_shape:
        with _gathered(live, modifier_rank=0), torch.no_grad():
            live.copy_(value)
        return live.detach()
    if not (is_sharded(live) and isinstance(value, Tensor) and value.shape == live.shape):
        return value
    from torch.distributed.tensor import distribute_tensor  # noqa: PLC0415 (it is slow)

    return distribute_tensor(value, live.device_mesh, live.placements, src_data_rank=None)
