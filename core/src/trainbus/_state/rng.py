"""Seeding, saving and restoring random streams."""

import contextlib
import copy
import random
import sys
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral
from typing import Any

import torch

from trainbus._errors import ConfigurationError
from trainbus._state.object_search import all_generators, public_generators
from trainbus.weights import plain_name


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

    def __init__(
        self, device: torch.device, owners: Mapping[str, object], deep: Mapping[str, object]
    ) -> None:
        """`deep` holds the owners whose private attributes and closures are searched too."""
        self._streams: dict[str, Any] = {"python": random, "torch": torch.default_generator}
        if numpy := sys.modules.get("numpy"):
            self._streams["numpy"] = numpy.random
        if device.type not in ("cpu", "meta"):
            self._streams[device.type] = _DeviceStream(device)
        seen: set[int] = set()
        for name, owner in owners.items():
            self._streams.update(public_generators(owner, plain_name(name), seen))
        known = set(map(id, self._streams.values()))
        known |= {id(vars(random)["_inst"]), id(numpy and numpy.random.rand.__self__)}
        self.any_hidden = False
        for path, generator in all_generators(deep).items():
            if id(generator) not in known:
                self.any_hidden = True
                self._streams.setdefault(plain_name(path), generator)

    def only(self, names: Collection[str]) -> "RandomStreams":
        part = copy.copy(self)
        vars(part)["_streams"] = {k: v for k, v in self._streams.items() if k in names}
        return part

    def capture(self) -> dict[str, Any]:
        """Return every state, as tensors and plain Python values."""
        return {name: _get_state(stream) for name, stream in self._streams.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            if stream := self._streams.get(plain_name(name)):
                _set_state(stream, state)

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
