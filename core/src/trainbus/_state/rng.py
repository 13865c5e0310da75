"""Seeding, saving and restoring random streams."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping
from numbers import Integral
from types import ModuleType
from typing import Any

import torch

from trainbus._errors import ConfigurationError

_SHORT = 64  # A longer list holds data, and is not searched for generators.


def seed_everything(seed: int) -> int:
    """Seed Python, numpy (if installed) and torch on every device, and return the seed."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise ConfigurationError(f"seed={seed!r} is not allowed. Give a whole number below 2**32.")
    random.seed(int(seed))
    torch.manual_seed(seed)
    with contextlib.suppress(ImportError):
        import numpy as np  # noqa: PLC0415 (the core does not depend on numpy)

        np.random.seed(seed)  # noqa: NPY002 (the global stream is the one that datasets use)
    return seed


class RandomStreams:
    """The global random streams, and the generators that some loaders and modules own."""

    def __init__(self, device: torch.device, loaders: Mapping[str, object]) -> None:
        self._streams: dict[str, Any] = {"python": random, "torch": torch.default_generator}
        if numpy := sys.modules.get("numpy"):
            self._streams["numpy"] = numpy.random
        if device.type not in ("cpu", "meta"):
            self._streams[device.type] = _DeviceStream(device)
        seen: set[int] = set()
        for name, loader in loaders.items():
            self._streams.update(_generators(loader, name, seen))

    def capture(self) -> dict[str, Any]:
        """Return every state, as tensors and plain Python values."""
        return {name: _get_state(stream) for name, stream in self._streams.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, stream in self._streams.items():
            if name in states:
                _set_state(stream, states[name])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.capture()
        try:
            yield
        finally:
            self.restore(states)


def same_state(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and torch.equal(first, second.cpu())
    return bool(first == second)


class _DeviceStream:
    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)

    def get_state(self) -> Any:
        return self._backend.get_rng_state(self._device)

    def set_state(self, state: torch.Tensor) -> None:
        self._backend.set_rng_state(state, self._device)


def _generators(
    owner: object, path: str, seen: set[int], depth: int = 6
) -> Iterator[tuple[str, object]]:
    """Search an object's attributes, and what its public ones and their short lists hold."""
    if id(owner) in seen or isinstance(owner, (type, ModuleType, torch.Tensor)):
        return
    seen.add(id(owner))
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy"):
        kinds += (numpy.random.Generator, numpy.random.RandomState)
    if isinstance(owner, (list, tuple)):
        parts = {str(at): part for at, part in enumerate(owner if len(owner) <= _SHORT else ())}
    else:
        parts = getattr(owner, "__dict__", {})
    for name, value in parts.items():
        if isinstance(value, kinds) and not isinstance(value, random.SystemRandom):
            yield f"{path}.{name}", value
        elif depth and not name.startswith("_") and not isinstance(value, (str, int, float)):
            yield from _generators(value, f"{path}.{name}", seen, depth - 1)


def _get_state(stream: Any) -> Any:
    if isinstance(stream, (torch.Generator, _DeviceStream)):
        return stream.get_state()
    if hasattr(stream, "getstate"):
        return stream.getstate()
    legacy = hasattr(stream, "get_state")
    return _without_arrays(stream.get_state(legacy=False) if legacy else stream.bit_generator.state)


def _set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, (torch.Generator, _DeviceStream)):
        stream.set_state(state.cpu())
    elif hasattr(stream, "setstate"):
        stream.setstate(state)
    elif hasattr(stream, "set_state"):
        stream.set_state(state)
    else:
        stream.bit_generator.state = state


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
