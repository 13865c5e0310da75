"""Searching a loader or a model for the generators and numbers that it holds."""

import argparse
import collections
import functools
import io
import itertools
import sys
import types
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset

from trainbus.engine import is_generator, is_more_data
from trainbus_resume._sample_offset import Offset

_SHORT = 64  # A longer container is taken to hold data, unless its first items hold generators.
_MOST_OBJECTS = 20_000
UNREADABLE = "an iterator"
"""It stands for a value that may have changed without showing it."""
_PLAIN = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (list, tuple, dict, set, collections.deque)
_OPAQUE = (type, types.ModuleType, torch.Tensor, Optimizer)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_modules"}
_LOADER_PARTS = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator")
# The search does not enter the first packages' objects, nor read the second packages' own values.
_CLOSED = ("trainbus", "logging", "threading", "multiprocessing", "pathlib", "_pytest", "unittest")
_LIBRARIES = (*sys.stdlib_module_names, "torch", "torchdata", "numpy", "pandas", "pyarrow")


def all_generators(owners: Mapping[str, object]) -> dict[str, object]:
    """Search private attributes, mappings, closures and the globals that methods use, too."""
    return {path: value for path, value, _ in _Search().through(owners) if is_generator(value)}


def objects_in(source: object, *, but: Collection[int]) -> Iterator[tuple[str, Any]]:
    """Yield all that some data refers to. The objects with the ids `but` are not looked into."""
    found = _Search(but).through({"loader": source})
    return ((path, value) for path, value, _ in found if not isinstance(value, _PLAIN))


def is_users(kind: type) -> bool:
    """Return whether a class is the user's own, or another library's dataset or sampler."""
    if kind in (types.SimpleNamespace, argparse.Namespace, TensorDataset):
        return True
    package = _package(kind)
    if package.startswith(_CLOSED) or package in (*_LIBRARIES, "datasets"):
        return package == "__main__"
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return "-packages" not in file or issubclass(kind, (Dataset, Sampler))


def small_values(owner: object, fresh: Collection[str] | None = None) -> dict[str, Any]:
    """Return what could be a loader's memory: its counters, flags, and containers' summaries.

    A library's object whose paths are not in `fresh` was made on first use, as an open file is.
    """
    found = {}
    for path, value, holder in _Search().through({"loader": owner}):
        if _package(type(holder)) in ("torch", "torchdata") or isinstance(value, io.IOBase):
            continue
        is_new = fresh is not None and path not in fresh and holder is not None
        if is_new and not (is_users(type(holder)) or callable(holder) or is_generator(value)):
            continue
        if isinstance(value, _PLAIN):
            found[path] = repr(value[:_SHORT] if isinstance(value, (str, bytes)) else value)
        elif is_generator(value):
            found[path] = "a generator"
        elif isinstance(value, _CONTAINERS):
            found[path] = f"{len(value)} items"
        elif isinstance(value, torch.Tensor) or _package(type(value)) == "numpy":
            found[path] = _summary(value)
        elif isinstance(value, Iterator):
            found[path] = repr(value) if isinstance(value, itertools.count) else UNREADABLE
    return found


class _Search:
    """A walk through all that objects refer to, which runs none of their code."""

    def __init__(self, closed: Collection[int] = ()) -> None:
        self._closed = closed
        self._seen: dict[int, object] = {}  # It holds the objects, so that no id is reused.
        self._generators = 0

    def through(self, owners: Mapping[str, object]) -> Iterator[tuple[str, Any, object]]:
        """Yield each value with its path and the object that holds it."""
        for path, owner in owners.items():
            yield from self._visit(path, owner, None, 10)

    def _visit(
        self, path: str, value: Any, holder: object, depth: int
    ) -> Iterator[tuple[str, Any, object]]:
        if type(value) in weakref.ProxyTypes:  # A dead proxy raises at any question.
            return
        value = value.items if isinstance(value, Offset) else value
        if isinstance(value, _PLAIN):
            yield path, value, holder
            return
        if id(value) in self._seen or len(self._seen) > _MOST_OBJECTS + 20 * self._generators:
            return
        self._seen[id(value)] = value
        yield path, value, holder
        if is_generator(value):
            self._generators += 1
        elif depth and not isinstance(value, _OPAQUE) and id(value) not in self._closed:
            before, keeper = self._generators, holder if type(value) in _CONTAINERS else value
            objects = len(self._seen)
            for at, (name, part) in enumerate(_items(value)):
                if self._generators == before:
                    if at == _SHORT:
                        break
                    if is_more_data(part, value, len(self._seen) - objects):
                        continue
                yield from self._visit(f"{path}.{name}", part, keeper, depth - 1)
            for name, part in _attributes(value):
                yield from self._visit(f"{path}.{name}", part, value, depth - 1)


def _items(value: Any) -> Iterator[tuple[object, Any]]:
    """Yield a container's items from copies, since a loader's own thread may be changing it."""
    kind: Any = next(
        (k for k in (dict, list, tuple, collections.deque) if isinstance(value, k)), None
    )
    for start, end in ((0, _SHORT + 1), (_SHORT + 1, None)) if kind else ():
        items = dict.items(value) if kind is dict else enumerate(kind.__iter__(value))
        for at, (key, item) in enumerate(list(itertools.islice(items, start, end)), start):
            yield key if isinstance(key, (str, int)) else at, item


def _attributes(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind in _CONTAINERS:
        return []
    if _package(kind).startswith(_CLOSED):  # Ours may hold the user's data, as a `Mix` does.
        held = getattr(value, "__dict__", {}) if getattr(kind, "live", False) is True else {}
        return [(name, held[name]) for name in ("loaders", "dataset") if name in held]
    if isinstance(value, types.GeneratorType):
        return _arguments_of(value)
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), *value.keywords.items()]
    if isinstance(value, types.FunctionType):
        return [] if _package(value) in _LIBRARIES else _referred_to_by(value)
    if isinstance(value, (types.MethodType, types.BuiltinMethodType)):
        return [("self", value.__self__), ("func", getattr(value, "__func__", None))]
    if _package(kind) in ("numpy", "pandas", "pyarrow"):
        return []
    found = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        found = {name: part for name, part in found.items() if name not in _MODULE_INTERNALS}
        found |= found.pop("_modules", {})
    elif isinstance(value, DataLoader):
        found = {name: found.get(name) for name in _LOADER_PARTS}
    for base in kind.__mro__:
        own = _package(base) not in _LIBRARIES and not _package(base).startswith(_CLOSED)
        for name, member in vars(base).items() if own else ():
            if isinstance(member, types.MemberDescriptorType):
                found.setdefault(name, getattr(value, name, None))
            elif isinstance(member, types.FunctionType) or not name.startswith("__"):
                found.setdefault(name, member)
    return list(found.items())


def _arguments_of(generator: Any) -> list[tuple[str, Any]]:
    """Return the objects that a generator was called with, or has from an enclosing function."""
    code, frame = generator.gi_code, generator.gi_frame
    names = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
    variables = {} if frame is None else frame.f_locals
    held = ((name, variables[name]) for name in names if name in variables)
    return [
        (name, value) for name, value in held if hasattr(value, "__dict__") or is_generator(value)
    ]


def _referred_to_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    """Return a function's defaults, its closure, and the globals that its code names."""
    found: dict[str, Any] = {"defaults": function.__defaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # An empty cell has no contents to read.
            found[name] = cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for name in filter(function.__globals__.__contains__, code.co_names):
            value = function.__globals__[name]
            if not callable(value) or getattr(value, "__module__", None) == function.__module__:
                found[name] = value
    return list(found.items())


def _summary(array: Any) -> str:
    tensor = isinstance(array, torch.Tensor)
    if not hasattr(array, "shape") or (tensor and type(array) is not torch.Tensor):
        return type(array).__name__
    if tensor and not (array.is_cpu and array.layout is torch.strided and not array.is_nested):
        return "a tensor"
    head = array[:_SHORT] if array.ndim == 1 else array if not array.ndim else None
    text = "" if head is None else repr(head.tolist())
    return f"{tuple(array.shape)} {zlib.crc32(text.encode(errors='replace'))}"


def _package(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]
