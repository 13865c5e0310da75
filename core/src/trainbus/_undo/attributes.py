"""Putting objects' attributes back, with the containers and the tensors that they hold."""

# ruff: noqa: SLF001 (torch has no public names for a module's own dicts)

import collections
import contextlib
import inspect
import operator
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from trainbus._undo.values import LARGE
from trainbus.inspection import parameters_of

_CONTAINERS = (dict, list, set, collections.deque)
MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SHORT = 64  # A longer container is taken to hold data, and its items are not looked into.
_DEEP = 8


class Attributes:
    """Restores in place, so that whoever holds a reference sees the old value too.

    `packages` holds the user's own packages. Their objects are followed, as a library's are not,
    since those may hold files, locks or threads.
    """

    def __init__(self, packages: Collection[str], *, deep: bool) -> None:
        self.tensors: dict[Tensor, str] = {}
        """The tensors that were met, each with the name of the attribute that leads to it."""
        self.optimized: list[Tensor] = []
        """The parameters of the optimizers that were met."""
        self._packages, self._depth = packages, _DEEP if deep else 1
        self._seen: dict[int, object] = {}  # It holds the objects, so that no id is reused.
        self._spaces: list[tuple[str, Any, dict[str, Any], Collection[str] | None]] = []
        self._structures: dict[int, tuple[nn.Module, tuple[int, ...]]] = {}
        self._cells: list[tuple[str, Any, Any]] = []
        self._containers: list[tuple[str, Any, list[Any] | int]] = []
        self._arrays: list[tuple[Any, Any]] = []

    def add_module(self, name: str, module: nn.Module, left: Collection[str]) -> None:
        """Keep its attributes but those in `left`. With none left, its hooks and mode are kept."""
        if left:
            self._structures[id(vars(module))] = module, _structure(module)
        self._seen[id(module)] = module
        self._add_space(f"{name}." if name else "", module, self._depth, left)

    def add(self, owner: object) -> None:
        """Keep an object's attributes, or the variables that a function names."""
        function = inspect.unwrap(owner) if inspect.isroutine(owner) else owner
        if not inspect.isfunction(function := getattr(function, "__func__", function)):
            if isinstance(owner, (*_CONTAINERS, tuple)):
                self._visit("", owner, _DEEP, data=False)
            elif hasattr(owner, "__dict__"):
                self._add_space(
                    "", owner, self._depth, (), data=isinstance(owner, Iterable | Dataset)
                )
            return
        if hasattr(bound_to := getattr(owner, "__self__", None), "__dict__"):
            self._add_space("", bound_to, self._depth, (), data=True)
        space, code = function.__globals__, function.__code__
        variables = {name: space[name] for name in code.co_names if name in space}
        self._spaces.append(("", space, dict(variables), None))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                self._cells.append((name, cell, variables.setdefault(name, cell.cell_contents)))
        for name, value in variables.items():
            self._visit(name, value, self._depth, data=True)

    def _add_space(
        self, prefix: str, owner: object, depth: int, left: Collection[str], *, data: bool = False
    ) -> None:
        if id(held := vars(owner)) not in self._seen:
            self._seen[id(held)] = held
            kept = {name: value for name, value in held.items() if name not in left}
            self._spaces.append((prefix, held, kept, left))
            for name, value in kept.items():
                self._visit(prefix + name, value, depth, data=data)

    def _visit(self, name: str, item: Any, depth: int, *, data: bool) -> None:
        """With `data`, what is large is taken for data, and no object is followed."""
        if type(item) in (bool, int, float, str) or item is None or id(item) in self._seen:
            return
        if isinstance(item, Tensor):
            if item.is_leaf and not (
                isinstance(item, nn.Parameter) or (data and item.numel() > LARGE)
            ):
                self.tensors.setdefault(item, name)
        elif isinstance(item, (*_CONTAINERS, tuple)):
            self._seen[id(item)], short = item, len(item) <= _SHORT
            if not isinstance(item, tuple) and (short or self._depth > 1):
                self._containers.append((name, item, _items(item)))
            elif isinstance(item, list):
                self._containers.append((name, item, len(item)))  # Only what is appended goes.
            for part in _values(item) if depth and (short or (depth > 1 and not data)) else ():
                self._visit(name, part, depth - 1, data=data)
        elif type(item).__name__ == "ndarray" and item.flags.writeable:
            if item.size <= LARGE or (self._depth > 1 and not data):
                self._arrays.append((item, item.copy()))
        elif isinstance(item, nn.Module) and hasattr(type(item), "metric_state") and data:
            self._add_space(f"{name}.", item, 1, MODULE_INTERNALS)  # It is a torchmetrics object.
        elif depth > 1 and not data and self._follows(item):
            item = (
                getattr(item, "raw", item) if hasattr(item, "step") else item
            )  # It may be a handle.
            self.optimized += parameters_of([item] if hasattr(item, "param_groups") else [])
            self._add_space(f"{name}.", item, depth - 1, ())

    def _follows(self, item: object) -> bool:
        if isinstance(item, (type, Dataset)) or not hasattr(item, "__dict__"):
            return False
        has_steps = hasattr(item, "state_dict") and hasattr(item, "step")
        return has_steps or package_of(item) in self._packages

    def put_back(self) -> set[str]:
        """Restore all but the tensors' values, and name the numbers and containers that changed."""
        changed = set()
        for array, values in self._arrays:
            array[...] = values
        for name, container, items in self._containers:
            if _restored(container, items):
                changed.add(name)
        for name, cell, value in self._cells:
            if cell.cell_contents is not value:
                changed.update([name] if _is_tally(value) else [])
                cell.cell_contents = value
        for prefix, held, kept, left in self._spaces:
            module, structure = self._structures.get(id(held), (None, None))
            if module is not None and _structure(module) != structure:
                continue  # The module has set itself up on first use, and must stay so.
            changed.update(
                prefix + k for k, v in kept.items() if _is_tally(v) and held.get(k) is not v
            )
            for name in [] if left is None else held.keys() - kept.keys() - {*left}:
                del held[name]
            held.update(kept)
        return changed


def package_of(item: object) -> str:
    return type(item).__module__.partition(".")[0]


def _structure(module: nn.Module) -> tuple[int, ...]:
    hooks = module._forward_hooks, module._forward_pre_hooks
    return len(module._parameters), len(module._buffers), len(module._modules), *map(len, hooks)


def _is_tally(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, (Tensor, list))


def _values(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restored(container: Any, items: list[Any] | int) -> bool:
    if isinstance(items, int):
        grown = len(container) > items
        del container[items:]
        return grown
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return False
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return True
