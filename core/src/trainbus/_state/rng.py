"""Seeding, saving and restoring random streams."""

import contextlib
import random
import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sized
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from trainbus._errors import ConfigurationError
from trainbus.inspection import plain_name

_SHORT = 64  # A longer list is taken to hold data.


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

    on_devices: ClassVar[dict[str, Callable[[torch.device], Any]]] = {}
    """By type of device: what makes its stream, with `getstate` and `setstate`, if not torch."""

    def __init__(
        self, device: torch.device, owners: Mapping[str, object], hidden: Mapping[str, object]
    ) -> None:
        """The owners' public attributes are searched. `hidden` has more generators, by path."""
        self._streams: dict[str, Any] = {"python": random, "torch": torch.default_generator}
        if numpy := sys.modules.get("numpy"):
            self._streams["numpy"] = numpy.random
        if device.type not in ("cpu", "meta"):
            self._streams[device.type] = self.on_devices.get(device.type, _device_stream)(device)
        seen: set[int] = set()
        for name, owner in owners.items():
            self._streams.update(_public_generators(owner, plain_name(name), seen))
        known = set(map(id, self._streams.values()))
        known |= {id(random._inst), id(numpy and numpy.random.rand.__self__)}  # noqa: SLF001
        new = {plain_name(path): each for path, each in hidden.items() if id(each) not in known}
        self.any_hidden = bool(new)
        self._streams |= {path: each for path, each in new.items() if path not in self._streams}

    def capture(self, names: Container[str] | None = None) -> dict[str, Any]:
        """Return every state, or those of `names`, as tensors and plain Python values."""
        return {k: _get_state(v) for k, v in self._streams.items() if names is None or k in names}

    def restore(self, states: Mapping[str, Any]) -> None:
        """Set the streams that `states` names."""
        for name, state in states.items():
            if stream := self._streams.get(plain_name(name)):
                _set_state(stream, state)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Return a context that puts the streams back."""
        states = self.capture()
        try:
            yield
        finally:
            self.restore(states)


def is_generator(value: object) -> bool:
    """Return whether `value` is a random generator of torch's, Python's or numpy's."""
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy"):
        kinds += (numpy.random.Generator, numpy.random.RandomState)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def is_more_data(item: object, container: Sized, objects: int) -> bool:
    """Return whether a search may pass over an item, since the earlier ones were data.

    `objects` is how many objects they have led to, none of which was a generator.
    """
    if objects <= 1000 or len(container) <= 8 or callable(item):
        return False
    return not (isinstance(item, (Dataset, DataLoader, Sampler)) or is_generator(item))


def _public_generators(
    owner: object, path: str, seen: set[int], depth: int = 6
) -> Iterator[tuple[str, object]]:
    """Search an object's attributes, and what its public ones and their short lists hold.

    Checkpoints know these generators by their paths, so this search must keep its order.
    """
    if id(owner) in seen or isinstance(owner, (type, types.ModuleType, torch.Tensor)):
        return
    seen.add(id(owner))
    if isinstance(owner, (list, tuple)):
        parts = {str(at): part for at, part in enumerate(owner if len(owner) <= _SHORT else ())}
    else:
        parts = getattr(owner, "__dict__", {})
    before, found = len(seen), list[tuple[str, object]]()
    for name, value in parts.items():
        if value is None or isinstance(value, (int, float, str, bytes)):
            continue
        if is_generator(value):
            found.append((f"{path}.{name}", value))
        elif depth and not name.startswith("_"):
            listed = isinstance(owner, (list, tuple)) and not found
            if not (listed and is_more_data(value, parts, len(seen) - before)):
                found += _public_generators(value, f"{path}.{name}", seen, depth - 1)
    yield from found


def _device_stream(device: torch.device) -> object:
    backend = torch.get_device_module(device)
    return types.SimpleNamespace(
        getstate=lambda: backend.get_rng_state(device),
        setstate=lambda state: backend.set_rng_state(state.cpu(), device),
    )


def _get_state(stream: Any) -> Any:
    if isinstance(stream, torch.Generator):
        return stream.get_state()
    if hasattr(stream, "getstate"):
        return stream.getstate()
    legacy = hasattr(stream, "get_state")
    return _without_arrays(stream.get_state(legacy=False) if legacy else stream.bit_generator.state)


def _set_state(stream: Any, state: Any) -> None:
    if isinstance(stream, torch.Generator):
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
