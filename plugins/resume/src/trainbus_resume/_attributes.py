"""The plain attributes that training has changed: counters, carried tensors, short histories."""

import collections
import contextlib
import copy
import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainbus import nested
from trainbus.engine import is_generator
from trainbus.settings import is_credential, without_credentials

Holders = Mapping[str, tuple[object, dict[str, Any]]]
"""Objects by their paths, each with those of its attributes that may be saved."""
Saved = Mapping[str, Mapping[str, Any] | str]
"""For each path, the changed attributes. If none is saved, it is a text that says what is lost."""

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, torch.device, torch.dtype})
_SEQUENCES = frozenset({list, tuple, set, collections.deque})
_MAPPINGS = frozenset({dict, collections.OrderedDict, collections.defaultdict, collections.Counter})
_MOST_ITEMS, _SMALL, _READ_WHOLE = 100_000, 2**16, 2**22  # The last two are in bytes.
_ABSENT = object()


class Attributes:
    """Knows how some objects' attributes began. A container is saved up to `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._first: dict[str, dict[str, tuple[Any, Any, Any]]] = {}  # A value, a copy and a mark.
        self._changed: dict[str, set[str]] = {}

    def begin(self, holders: Holders) -> None:
        """Take the present values for the script's own, but for those that training has changed."""
        for path, (_, values) in holders.items():
            earlier, changed = self._first.get(path, {}), self._changed.get(path, ())
            self._first[path] = {
                name: (value, _copied(value) if _fits(value, _SMALL) else value, mark(value))
                for name, value in values.items()
                if name not in changed
            } | {name: earlier[name] for name in changed if name in earlier}

    def note_changes(self, holders: Holders) -> bool:
        """Return whether training has changed any attribute."""
        for path, (_, values) in holders.items():
            first = self._first.get(path)
            for name, value in values.items() if first is not None else ():
                assert first is not None
                if not is_generator(value) and (name not in first or first[name][2] != mark(value)):
                    self._changed.setdefault(path, set()).add(name)
        return bool(self._changed)

    def changed_names(self) -> set[str]:
        return set[str]().union(*self._changed.values())

    def take(self, holders: Holders) -> Saved:
        """Return copies of the changed attributes, on the host."""
        self.note_changes(holders)
        known = sorted(self._changed.keys() & holders.keys())
        return {path: self._of_one(path, *holders[path]) for path in known}

    def _of_one(self, path: str, owner: object, values: dict[str, Any]) -> dict[str, Any] | str:
        is_module, first = isinstance(owner, nn.Module), self._first.get(path, {})
        changed = {name: values[name] for name in sorted(self._changed[path] & values.keys())}
        fitting = {
            name: value
            for name, value in changed.items()
            if _fits(value, 2**62 if is_module and type(value) is Tensor else self._most_bytes)
            if not _holds_credential(name, value)
        }
        if unfit := changed.keys() - fitting.keys():
            # The rest may say that what cannot be saved is there, such as an open file or a cache.
            fitting = {name: value for name, value in fitting.items() if type(value) is not bool}
            if not is_module or unfit & first.keys():  # What `__init__` lacks is only a note.
                lost = f"`{min(fitting)}` goes with `{min(unfit)}`" if fitting else ""
                return lost and f"{lost}, which cannot be saved, in a {type(owner).__name__}"
        return {
            name: _entry(value, in_place=name in first and first[name][0] is value)
            for name, value in fitting.items()
        }

    def apply(self, holders: Holders, saved: Saved | None, device: torch.device) -> None:
        """Set the saved values, and put any other changed attribute back to its first value."""
        if saved is None:
            return
        self.note_changes(holders)
        for path in (self._changed.keys() | saved.keys()) & holders.keys():
            (owner, values), entries = holders[path], saved.get(path, {})
            if isinstance(entries, str):
                continue
            first, changed = self._first.get(path, {}), self._changed.setdefault(path, set())
            for name in (changed & values.keys()) - entries.keys():
                if not _fits(values[name], self._most_bytes) or type(values[name]) is bool:
                    continue  # It may have been left out of the state, and not unchanged.
                if name in first:
                    _set(owner, name, _copied(first[name][1]), values[name] is first[name][0])
                elif name in vars(owner):
                    del vars(owner)[name]
            for name, entry in entries.items():
                _set(owner, name, _value(entry, device), entry["in_place"])
                changed.add(name)


def mark(value: Any, depth: int = 3) -> object:
    """Return something that differs once the value has changed. It never waits for a device."""
    kind = type(value)
    if kind in _PLAIN:
        return repr(value) if kind is float else value
    if isinstance(value, Tensor):
        if kind is not Tensor or value.is_inference():
            return id(value)
        # A write through `.data` or through numpy shows only in the values.
        readable = value.is_cpu and _is_dense(value) and value.numel() <= 1024
        return id(value), value._version, readable and repr(value.tolist())  # noqa: SLF001
    if _is_array(value):
        whole = value.nbytes <= _READ_WHOLE and zlib.crc32(value.tobytes())
        return (id(value), whole) if value.ndim else whole
    if not _is_container(value):
        return id(value)
    items, whole = value.values() if kind in _MAPPINGS else value, None
    if len(value) <= _MOST_ITEMS:
        with contextlib.suppress(TypeError):
            whole = hash((*value, *items) if kind in _MAPPINGS else tuple(value))
    some = list(itertools.islice(items, 64 if depth == 3 else 8)) if depth else []
    return len(value), whole, [mark(item, depth - 1) for item in some]


def _entry(value: Any, *, in_place: bool) -> dict[str, Any]:
    on_host = [leaf.is_cpu for leaf in _leaves(value) if isinstance(leaf, Tensor)]
    held = _copied(value, lambda tensor: tensor.to("cpu", copy=True))
    return {"value": held, "on_host": on_host, "in_place": in_place}


def _value(entry: Mapping[str, Any], device: torch.device) -> Any:
    on_host = iter(entry["on_host"])
    return _copied(entry["value"], lambda t: t.to("cpu" if next(on_host) else device, copy=True))


def _set(owner: Any, name: str, value: Any, in_place: bool) -> None:
    """With `in_place`, whoever else holds the present value sees the new one too."""
    space = owner._buffers if name in getattr(owner, "_buffers", ()) else vars(owner)  # noqa: SLF001
    space[name] = _filled(space.get(name, _ABSENT), value) if in_place else value


def _filled(live: Any, value: Any) -> Any:
    """Return `live` with the contents of `value`, or `value` itself if it cannot hold them."""
    if type(live) is not type(value) or type(live) in _PLAIN:
        return value
    if isinstance(live, tuple):
        alike = type(live) is tuple and len(live) == len(value)
        items = tuple(map(_filled, live, value)) if alike else value
        return live if alike and all(map(operator.is_, items, live)) else items
    if type(live) in _SEQUENCES or type(live) in _MAPPINGS:
        live.clear()
        (live.update if hasattr(live, "update") else live.extend)(value)
    elif (live.shape, live.dtype) == (value.shape, value.dtype) and _is_writable(live):
        (live.data if isinstance(live, Tensor) else live)[...] = value
    else:
        return value
    return live


def _is_writable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_contiguous() and not value.is_inference()
    return type(value).__name__ == "ndarray" and bool(value.flags.writeable)


def _leaves(value: Any, depth: int = 8) -> Iterator[Any]:
    if depth and _is_container(value):
        factory = getattr(value, "default_factory", None)
        if factory not in (None, int, float, list, dict, set):
            yield factory
        for item in (*value, *value.values()) if type(value) in _MAPPINGS else value:
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _fits(value: Any, most_bytes: int) -> bool:
    """Return whether the value is made of numbers, text, tensors and arrays, and is not larger."""
    if type(value) in _PLAIN:
        return True
    if _is_container(value) and len(value) > min(_MOST_ITEMS, most_bytes // 64):
        return False
    for count, leaf in enumerate(_leaves(value)):
        if (type(leaf) is Tensor and _is_dense(leaf)) or _is_array(leaf):
            most_bytes -= leaf.nbytes
        elif type(leaf) in _PLAIN:
            most_bytes -= len(leaf) if isinstance(leaf, (str, bytes)) else 64
        else:
            return False
        if most_bytes < 0 or count > 2 * _MOST_ITEMS:
            return False
    return True


def _holds_credential(name: str, value: Any) -> bool:
    """A token or a signed URL may have been fetched on first use."""
    if not any(isinstance(leaf, (str, bytes)) for leaf in _leaves(value)):
        return False
    plain = nested.mapped(_as_text, list(value) if type(value) in _SEQUENCES else value)
    return is_credential(name) or bool(without_credentials(plain, name) != plain)


def _as_text(leaf: object) -> str | None:
    return leaf if isinstance(leaf, str) else None


def _copied(value: Any, of_tensor: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    kind = type(value)
    if kind is Tensor:
        return of_tensor(value.detach())
    if kind in _MAPPINGS:
        clone = copy.copy(value)
        for key, item in value.items():
            clone[key] = _copied(item, of_tensor)
        return clone
    if _is_container(value):
        items = [_copied(item, of_tensor) for item in value]
        if hasattr(kind, "_fields"):
            return kind(*items)
        return kind(items, value.maxlen) if kind is collections.deque else kind(items)
    return value.copy() if _is_array(value) else value


def _is_container(value: object) -> bool:
    named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return named_tuple or type(value) in _SEQUENCES or type(value) in _MAPPINGS


def _is_dense(tensor: Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout is torch.strided and not odd


def _is_array(value: Any) -> bool:
    ours = type(value).__module__ == "numpy" and type(value).__name__ != "memmap"
    return ours and hasattr(value, "nbytes") and value.dtype.kind in "biufc"
