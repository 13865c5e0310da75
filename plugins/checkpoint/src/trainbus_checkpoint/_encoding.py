"""Turning a state into what `torch.load(weights_only=True)` accepts, and back.

A value of any other type becomes `{TAG: kind, "value": plain data}`. Decoding imports nothing
and calls nothing that the file names.
"""

import collections
import datetime
import enum
import pathlib
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import trainbus as tb
from trainbus.inspection import is_sharded

TAG = "__trainbus__"
_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def _bits(state: Mapping[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise tb.ConfigurationError(f"numpy has no generator {state['bit_generator']!r}.")
    bits = getattr(np.random, state["bit_generator"])()
    bits.state = state
    return bits


def _random_state(state: Mapping[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_bits(state))
    generator.set_state(state)  # type: ignore[arg-type]
    return generator


def _python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


# For each type: its name in the file, how to make it plain, and how to undo that.
_TAGGED: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: ("bytes", bytes.hex, bytes.fromhex),
    complex: ("complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    set: ("set", list, set),
    frozenset: ("frozenset", list, frozenset),
    range: ("range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    collections.deque: ("deque", lambda d: [list(d), d.maxlen], lambda p: collections.deque(*p)),
    collections.Counter: ("counter", dict, collections.Counter),
    datetime.datetime: ("datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: ("date", datetime.date.isoformat, datetime.date.fromisoformat),
    type(pathlib.Path()): ("path", str, pathlib.Path),
    np.random.Generator: (
        "numpy generator",
        lambda g: g.bit_generator.state,
        lambda s: np.random.Generator(_bits(s)),
    ),
    np.random.RandomState: ("numpy state", lambda g: g.get_state(legacy=False), _random_state),
    random.Random: ("python generator", random.Random.getstate, _python_generator),
    torch.Generator: (
        "torch generator",
        lambda g: [g.device, g.get_state()],
        lambda parts: torch.Generator(parts[0]).set_state(parts[1]),
    ),
    pathlib.PurePosixPath: ("posix path", str, pathlib.PurePosixPath),
}
_UNTAG = {name: undo for name, _, undo in _TAGGED.values()}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


class Encoder:
    """Encodes one state. Tensors go to the CPU, and with `copy` none is shared with the run."""

    def __init__(self, *, copy: bool) -> None:
        self._copy = copy
        self._seen: dict[object, tuple[Tensor, Tensor]] = {}  # Tied weights are saved once.
        self.shards: dict[str, Tensor] = {}
        """The DTensors that were met, by their keys. The encoded state only names them."""

    def __call__(self, value: Any, key: str = "") -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, Tensor) and is_sharded(value):
            self.shards[key] = value.detach().clone() if self._copy else value.detach()
            return {TAG: "shards", "value": [key, list(value.shape), value.dtype]}
        if isinstance(value, Tensor):
            return self._tensor(value, key)
        if kind is list or kind is tuple:
            if _PLAIN.issuperset(map(type, value)):
                return kind(value)
            return kind(self(item, f"{key}[{index}]") for index, item in enumerate(value))
        if kind in _TAGGED:
            name, plain, _ = _TAGGED[kind]
            return {TAG: name, "value": self(plain(value), key)}
        if isinstance(value, Mapping):
            return self._mapping(value, key)
        if isinstance(value, enum.Enum):
            member = value.value if isinstance(value, enum.Flag) else value.name
            return {TAG: "enum", "value": [kind.__module__, kind.__qualname__, member]}
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcSUMm":
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {TAG: "numpy", "value": [value.dtype.str, shape, raw]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {
                TAG: "named tuple",
                "value": [kind.__module__, kind.__qualname__, self(list(value), key)],
            }
        raise _unsavable(value, key)

    def share_with(self, weights: MutableMapping[str, Any]) -> None:
        """Put this state's tensors in place of equal ones in `weights`, to save each only once.

        Each stands in for one tensor at most, so weights are tied only if they were before.
        """
        twins: dict[object, list[Tensor]] = {}
        for _, tensor in self._seen.values():
            twins.setdefault(_sample(tensor), []).append(tensor)
        found: dict[Tensor, Tensor] = {}
        for name, weight in weights.items():
            if isinstance(weight, Tensor) and (sample := _sample(weight)) is not None:
                alike = [] if weight in found else twins.get(sample, [])
                for at, twin in enumerate(alike):
                    if torch.equal(_bits_of(twin), _bits_of(weight)):
                        found[weight] = alike.pop(at)
                        break
                weights[name] = found.setdefault(weight, weight)

    def _mapping(self, value: Mapping[Any, Any], key: str) -> Any:
        items = [(self(k, f"a key of {key}"), self(v, f"{key}[{k!r}]")) for k, v in value.items()]
        if isinstance(value, collections.defaultdict):
            for name, factory in _FACTORIES.items():
                if value.default_factory is factory:
                    return {TAG: "defaultdict", "value": [name, items]}
        if TAG in value or any(type(k) not in _PLAIN for k, _ in items):
            return {TAG: "items", "value": items}
        return _like(value, items)

    def _tensor(self, value: Tensor, key: str) -> Tensor:
        tensor = value.detach()
        if type(tensor) is not Tensor:
            raise _unsavable(value, key)
        place: object = id(value)
        if tensor.layout is torch.strided:
            place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if place not in self._seen:
            self._seen[place] = value, tensor.to("cpu", copy=self._copy)
        return self._seen[place][1]


def _sample(tensor: Tensor) -> object:
    """Return what equal tensors share; None if this one is small, or is not simply its storage."""
    plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not (
        plain
        and tensor.is_contiguous()
        and 4096 <= tensor.nbytes == tensor.untyped_storage().nbytes()
    ):
        return None
    bits = _bits_of(tensor)
    return tensor.dtype, tensor.shape, *bits[:: len(bits) // 16].tolist()


def _bits_of(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().view(-1).view(torch.uint8 if tensor.nbytes % 8 else torch.int64)


def decode(value: Any, sharded: Callable[[str, list[int], torch.dtype], Tensor]) -> Any:
    """Undo an `Encoder`. `sharded` supplies each tensor that is stored in shards."""
    if type(value) in (list, tuple):
        return type(value)(decode(item, sharded) for item in value)
    if not isinstance(value, dict):
        return value
    if TAG not in value:
        return _like(value, [(key, decode(item, sharded)) for key, item in value.items()])
    name, plain = value[TAG], decode(value["value"], sharded)
    match name:
        case "shards":
            return sharded(*plain)
        case "items":
            return dict(plain)
        case "defaultdict":
            return collections.defaultdict(_FACTORIES[plain[0]], plain[1])
        case "enum":
            kind = _defined(enum.Enum, *plain[:2])
            return kind[plain[2]] if isinstance(plain[2], str) else kind(plain[2])
        case "named tuple":
            return tuple.__new__(_defined(tuple, *plain[:2]), plain[2])
        case "numpy":
            array = np.frombuffer(plain[2].numpy().tobytes(), plain[0]).copy()
            return array[0] if plain[1] is None else array.reshape(plain[1])
    return _UNTAG[name](plain)


def _like(original: Mapping[Any, Any], items: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if not isinstance(original, collections.OrderedDict):
        return dict(items)
    ordered = collections.OrderedDict(items)
    if hasattr(original, "_metadata"):  # A module's state keeps its format versions there.
        vars(ordered)["_metadata"] = vars(original)["_metadata"]
    return ordered


def _defined(base: type, module: str, name: str) -> Any:
    """Return the subclass of `base` that this process has defined under that name."""
    named = [kind for kind in _subclasses(base) if kind.__qualname__ == name]
    # A script's own classes are in `__main__` when it runs, and elsewhere when it is imported.
    found = [kind for kind in named if kind.__module__ == module] or named
    if not found:
        raise tb.ConfigurationError(
            f"The checkpoint holds a value of {module}.{name}, which is not defined here. Import "
            "it before loading."
        )
    return found[-1]


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)


def _unsavable(value: object, key: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"{key} is a {type(value).__qualname__}, which a checkpoint cannot hold without pickled "
        "code. Save tensors, numbers, strings, paths, enums, generators and containers of them."
    )
