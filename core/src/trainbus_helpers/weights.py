"""The code behind `trainbus.weights`."""

# ruff: noqa: SLF001 (torch has no public names for a state's versions or a module's own buffers)

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from trainbus import ConfigurationError
from trainbus.inspection import plain_name

_CHUNK = 2**20  # A chunk needs a few times eight bytes of scratch memory for each element.
_BITS = {1: torch.int8, 2: torch.int16}


def state_of(model: nn.Module) -> dict[str, Any]:
    """Return `model.state_dict()` under plain names."""
    state = model.state_dict()
    plain: Any = collections.OrderedDict((plain_name(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    plain._metadata = {plain_name(key): value for key, value in versions.items()}
    return cast(dict[str, Any], plain)


def load(model: nn.Module, saved: Mapping[str, Any], resized: Collection[str] = ()) -> None:
    """Load weights into `model`, or raise `ConfigurationError` before anything has changed.

    Args:
        model: The model, which may have compiled parts.
        saved: What `state_of` or `model.state_dict()` returned.
        resized: The names of the buffers whose shapes training has changed. They take their saved
            shapes.
    """
    values = {plain_name(key): value for key, value in saved.items()}
    check_fit(model, values, resized)
    for name, (owner, attribute) in _resizable(model, resized).items():
        buffer, value = getattr(owner, attribute), values.get(name)
        if value is not None and _shape(buffer) != _shape(value):
            like = next(model.parameters(), value) if buffer is None else buffer
            setattr(owner, attribute, torch.empty_like(value, device=like.device))
    live: Any = collections.OrderedDict(
        (key, values[plain_name(key)]) for key in model.state_dict()
    )
    versions = {plain_name(key): value for key, value in getattr(saved, "_metadata", {}).items()}
    live._metadata = {
        name: versions.get(plain_name(name), {})
        for name, _ in model.named_modules(remove_duplicate=False)
    }
    model.load_state_dict(live)


def check_fit(model: nn.Module, saved: Mapping[str, Any], resized: Collection[str] = ()) -> None:
    """Raise `ConfigurationError` unless `load` would succeed."""
    live, resizable = state_of(model), _resizable(model, resized)
    values = {plain_name(key): value for key, value in saved.items()}
    faults = [f"{key} is not in the state" for key in live if key not in values]
    for key, value in values.items():
        if key in resizable or (key in live and key.endswith("_extra_state")):
            continue
        shapes = _shape(value), _shape(live.get(key))
        if key not in live:
            faults.append(f"{key} is not in the model")
        elif None not in shapes and shapes[0] != shapes[1]:
            faults.append(f"{key} has the shape {shapes[0]}, but {shapes[1]} in the model")
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ConfigurationError(
            f"The saved state does not fit this model: {'; '.join(faults[:3])}{more}. Build the "
            "model as it was when the state was saved."
        )


def parameter_names(model: nn.Module, groups: Iterable[Mapping[str, Any]]) -> list[list[str]]:
    """Return the names of each group's parameters. Those outside the model are numbered."""
    names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    outside = (f"<parameter {number} outside the model>" for number in itertools.count())
    return [[names.get(id(p)) or next(outside) for p in group["params"]] for group in groups]


def saved_order(model: nn.Module, optimizer: Optimizer, entry: Mapping[str, Any]) -> list[Any]:
    """Return the optimizer's parameters in the order that a saved state has them in.

    Args:
        model: The model, which gives the parameters their names.
        optimizer: This run's optimizer.
        entry: Its entry in the list `trainer.state_dict()["optimizers"]` of the saved run.
    """
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    names = itertools.chain(*parameter_names(model, optimizer.param_groups))
    by_name = dict(zip(names, held, strict=True))
    saved = list(itertools.chain(*entry.get("names") or ()))
    return [by_name[name] for name in saved] if by_name.keys() == set(saved) else held


def checksums(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield a few integers for each dense tensor, on its device, which any changed bit changes.

    They are exact sums, with a multiplier for each place. Checkpoints store them.
    """
    multipliers: dict[torch.device, torch.Tensor] = {}
    for tensor in tensors:
        bits = tensor.contiguous().view(-1).view(_BITS.get(tensor.element_size(), torch.int32))
        if len(multipliers.get(tensor.device, ())) < max(1, min(len(bits), _CHUNK)):
            numbers = torch.arange(1, min(2 * len(bits) + 1, _CHUNK) + 1, device=tensor.device)
            for factor in (6364136223846793005, 2862933555777941757):
                numbers = numbers * factor
                numbers ^= numbers >> 29
            multipliers[tensor.device] = numbers * 2 + 1
        odd = multipliers[tensor.device]
        yield torch.stack([(chunk * odd[: len(chunk)]).sum() for chunk in bits.split(_CHUNK)])


def _resizable(model: nn.Module, resized: Collection[str]) -> dict[str, tuple[nn.Module, str]]:
    """Return the buffers that may take another shape, each as its module and attribute."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        observer = type(module).__module__.startswith(("torch.ao.", "torchao."))
        for attribute, buffer in module._buffers.items():
            name = plain_name(f"{prefix}.{attribute}".lstrip("."))
            placeholder = buffer is None or 0 in (_shape(buffer) or ())
            if (name in resized or observer or placeholder) and not nn.parameter.is_lazy(buffer):
                found[name] = module, attribute
    return found


def _shape(value: object) -> tuple[int, ...] | None:
    if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
        return tuple(value.shape)
    return None
