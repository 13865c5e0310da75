"""What a run ended with, as a flat mapping, so that a difference has a name."""

import inspect
import math
import random
import zlib
from collections.abc import Collection, Iterator, Mapping
from numbers import Number
from typing import Any

import torch

from trainbus._api.trainer import Trainer
from trainbus._traits import Traits
from trainbus.inspection import local_shard

Outcome = dict[tuple[str, str], object]
"""Values by their part and their path. The parts are "training", "metrics", "state", "attribute"
and "private"."""


def read_outcome(trainer: Trainer, names: Collection[str]) -> Outcome:
    """Return what `trainer` trained, and what its plugins of these names hold."""
    state = _state_of(trainer)
    parts: list[tuple[str, str, object]] = [
        ("training", key, state[key]) for key in ("model", "optimizers", "schedulers", "progress")
    ]
    parts.append(("metrics", "metrics", state["metrics"]))
    for name in names:
        plugin = trainer.plugins[name]
        # An optional state is a logger's, and holds such things as a place in a file.
        if hasattr(plugin, "state_dict") and not Traits.of(plugin).state_optional:
            parts.append(("state", f"{name}.state_dict()", plugin.state_dict()))
        for key in dir(plugin):
            found = inspect.getattr_static(plugin, key, None)
            if not key.startswith("__"):
                value = getattr(plugin, key, None) if inspect.ismemberdescriptor(found) else found
                part = "private" if key.startswith("_") else "attribute"
                parts.append((part, f"{name}.{key}", value))
    return {(part, at): leaf for part, path, value in parts for at, leaf in _leaves(path, value)}


def _state_of(trainer: Trainer) -> dict[str, Any]:
    """Leave out the speeds, which no two runs share."""
    state = trainer.state_dict()
    metrics = {k: v for k, v in state["metrics"].items() if not k.endswith("_per_second")}
    return state | {"metrics": metrics}


def read_training(trainer: Trainer) -> Outcome:
    """Return what `trainer` trained. A tensor is given as its sum and a checksum of its values."""
    state = _state_of(trainer)
    keys = ("model", "optimizers", "schedulers", "progress", "metrics")
    leaves = (leaf for key in keys for leaf in _leaves(key, _summarized(state[key])))
    return {("training", path): leaf for path, leaf in leaves}


def _summarized(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() > 1 and not value.is_quantized:
        values = local_shard(value).detach().to_dense().flatten().cpu()
        checksum = zlib.crc32(values.contiguous().view(torch.uint8).numpy().data)
        return f"a tensor with the sum {values.double().sum():.9g} and the checksum {checksum:x}"
    if isinstance(value, Mapping):
        return {key: _summarized(item) for key, item in value.items()}
    return [_summarized(item) for item in value] if isinstance(value, (list, tuple)) else value


def differences(first: Outcome, second: Outcome) -> list[tuple[str, str]]:
    # By their reprs, which are exact for floats and make NaN equal itself.
    return [key for key in first | second if repr(first.get(key)) != repr(second.get(key))]


def close(first: object, second: object) -> bool:
    """Return whether two values of an outcome differ by rounding at most."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(close, first, second))
    if isinstance(first, float) and isinstance(second, float) and math.isfinite(first):
        return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-7)
    return repr(first) == repr(second)


def _leaves(path: str, value: Any, depth: int = 8) -> Iterator[tuple[str, object]]:
    """Yield the plain data in `value`. Any other object is left out."""
    if isinstance(value, (Number, str, bytes)):
        yield path, value
    elif isinstance(value, torch.Generator):
        yield path, f"random state {hash(tuple(value.get_state().tolist())):x}"
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield path, f"random state {hash(value.getstate()):x}"
    elif isinstance(value, torch.Tensor):
        yield path, getattr(value, "to_local", value.to_dense)().tolist()
    elif isinstance(value, torch.nn.Module):
        yield from _leaves(path, value.state_dict(), depth)
    elif type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        yield path, value.tolist()
    elif isinstance(value, (set, frozenset)):
        yield path, sorted(map(repr, value))
    elif depth and isinstance(value, Collection):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            plain = isinstance(key, (Number, str, tuple))  # another key's repr holds an address
            yield from _leaves(f"{path}[{key!r}]", item, depth - 1) if plain else ()
