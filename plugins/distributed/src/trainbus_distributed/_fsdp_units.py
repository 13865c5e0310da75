"""Handing a model to `fully_shard`: which parts are fetched as one, and giving them values."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import trainbus as tb
from trainbus.inspection import is_sharded
from trainbus_distributed._reduction import broadcast_in_place
from trainbus_distributed._replicas import kept

Wrap = type[nn.Module] | tuple[type[nn.Module], ...] | Callable[[nn.Module], bool] | None

_LEAST_PARAMETERS = 100_000  # Fetching a smaller module by itself costs more than it saves.
_SEQUENCES = (nn.ModuleList, nn.Sequential)


def is_wrap(wrap: object) -> bool:
    if isinstance(wrap, (list, set, tuple)):
        return bool(wrap) and all(isinstance(kind, type) for kind in wrap)
    return callable(wrap) and not isinstance(wrap, nn.Module)


def choose(model: nn.Module, wrap: Wrap) -> list[nn.Module]:
    """Return the submodules to shard by themselves. The rest of the model is one more unit."""
    inner = [
        m for m in model.modules() if m is not model and next(m.parameters(), None) is not None
    ]
    if wrap is None:
        # A transformers model lists the classes of its own blocks.
        listed = {name for m in model.modules() for name in vars(m).get("_no_split_modules") or ()}
        chosen = [m for m in inner if type(m).__name__ in listed and _has_forward(m)]
        chosen = chosen or list(dict.fromkeys(_blocks(model)))
    elif isinstance(wrap, (type, tuple)):
        chosen = [module for module in inner if isinstance(module, wrap)]
    else:
        chosen = [module for module in inner if wrap(module)]
    if wrap is not None and not chosen:
        raise tb.ConfigurationError(
            f"FSDP(wrap={wrap!r}) matches no submodule with parameters. The model's are of the "
            f"types {sorted({type(module).__name__ for module in inner})}."
        )
    # A weight that is tied to one outside its module has to be there for both.
    uses = _uses(model)
    return [m for m in chosen if all(uses[p] == n for p, n in _uses(m).items())]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the large members of the outermost lists and sequences."""
    for child in module.children():
        holds_stack = any(isinstance(part, nn.ModuleList) for part in child.modules())
        size = sum(parameter.numel() for parameter in child.parameters())
        if isinstance(module, _SEQUENCES) and size >= _LEAST_PARAMETERS and _has_forward(child):
            inner = list(_blocks(child)) if holds_stack else []
            yield from inner or [child]
        else:
            yield from _blocks(child)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _uses(module: nn.Module) -> collections.Counter[Tensor]:
    holders = module.modules()  # A module that is used twice is listed once.
    return collections.Counter(p for holder in holders for p in holder.parameters(recurse=False))


def move_and_broadcast(module: nn.Module, device: torch.device) -> None:
    """Move what is not yet sharded to the device, with rank 0's values."""
    _move(module, device)
    whole = [parameter for parameter in module.parameters() if not is_sharded(parameter)]
    for parameter in whole if device.type == "cpu" else ():
        # Pages written in a memory-mapped file would stay in memory until the whole file is let go.
        parameter.data = parameter.data.clone()
    broadcast_in_place(whole)


def _move(module: nn.Module, device: torch.device) -> None:
    """Call `to` wherever it touches no shard, since a torchmetrics object moves its state then."""
    if not any(map(is_sharded, module.parameters())):
        module.to(device)
        return
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if not is_sharded(tensor):
            tensor.data = tensor.data.to(device)
    for child in module.children():
        _move(child, device)


def recompute_in_backward(unit: nn.Module) -> None:
    """Keep no activations of the unit. Its name, class and state's keys stay as they are."""

    def contexts() -> tuple[Any, Any]:  # BatchNorm must not count the second pass.
        return contextlib.nullcontext(), kept(unit.buffers())

    unit.forward = functools.partial(
        checkpoint, unit.forward, use_reentrant=False, context_fn=contexts
    )
