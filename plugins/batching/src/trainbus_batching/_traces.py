"""Undoing what a step keeps for itself: the lists, counters and totals that it can reach."""

import collections
import contextlib
import copy
import inspect
import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn

from trainbus.inspection import uncompiled

_DEPTH = 3
_LARGEST_TENSOR = 4096  # A larger tensor is taken for data, and not for a running total.
_MOST_ITEMS = 64  # The same goes for the items of a longer container.
_MODULE_INTERNALS = frozenset(vars(nn.Module()))

Undo = Callable[[], bool]
"""It puts one value back, and returns whether the value had changed."""


@contextlib.contextmanager
def undoing(model: nn.Module, step: Callable[..., Any]) -> Iterator[list[str]]:
    """Restore the model's attributes and the variables that `step` names, after the block.

    The list that is yielded then has the names of those that the block had changed.
    """
    function = getattr(inspect.unwrap(step), "__func__", inspect.unwrap(step))
    owners = (uncompiled(model), getattr(step, "__self__", None))
    namespaces = {id(owner): getattr(owner, "__dict__", {}) for owner in owners}
    undos = [
        (name, undo)
        for held in namespaces.values()
        for name in held.keys() - _MODULE_INTERNALS
        for undo in _entry(held, name, _DEPTH)
    ]
    if inspect.isfunction(function):
        undos += _variables(function)
    changed: list[str] = []
    try:
        yield changed
    finally:
        changed += sorted({name for name, undo in undos if undo()})


def _variables(function: Any) -> Iterator[tuple[str, Undo]]:
    for name in filter(function.__globals__.__contains__, function.__code__.co_names):
        yield from ((name, undo) for undo in _entry(function.__globals__, name, _DEPTH))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield from ((name, undo) for undo in _cell(cell, cell.cell_contents))


def _cell(cell: Any, value: Any) -> Iterator[Undo]:
    def undo() -> bool:
        now, cell.cell_contents = cell.cell_contents, value
        return now is not value

    yield undo
    yield from _contents(value, _DEPTH)


def _entry(held: MutableMapping[Any, Any], name: Any, depth: int) -> Iterator[Undo]:
    value = held[name]

    def undo() -> bool:
        now, held[name] = held.get(name), value
        return now is not value

    # A flag or a None often marks something that is set up on first use, and must stay so.
    if type(value) in (int, float) or isinstance(value, (Tensor, list)):
        yield undo
    yield from _contents(value, depth)


def _contents(value: Any, depth: int) -> Iterator[Undo]:
    if type(value) is Tensor:
        if value.numel() <= _LARGEST_TENSOR and not (value.requires_grad or value.is_inference()):
            yield _tensor(value)
    elif type(value) in (list, set, dict, collections.deque, collections.defaultdict):
        yield _container(value)
        if depth and len(value) <= _MOST_ITEMS:
            for item in value.values() if isinstance(value, dict) else value:
                yield from _contents(item, depth - 1)
    elif depth and hasattr(type(value), "metric_state"):
        # A torchmetrics object takes any number of updates, so its change is no finding.
        for name in value.metric_state:
            yield from map(_unreported, _entry(vars(value), name, 1))


def _unreported(undo: Undo) -> Undo:
    def quietly() -> bool:
        undo()
        return False

    return quietly


def _tensor(tensor: Tensor) -> Undo:
    version, values = tensor._version, tensor.clone()  # noqa: SLF001 (it counts writes in place)

    def undo() -> bool:
        if changed := tensor._version != version:  # noqa: SLF001
            tensor.detach().copy_(values)
        return changed

    return undo


def _container(items: Any) -> Undo:
    before = copy.copy(items)

    def undo() -> bool:
        now, then = (x.values() if isinstance(x, dict) else x for x in (items, before))
        same = len(items) == len(before) and (
            items == before if isinstance(items, set) else all(map(operator.is_, now, then))
        )
        if not same:
            items.clear()
            (items.update if isinstance(items, (dict, set)) else items.extend)(before)
        return not same

    return undo
