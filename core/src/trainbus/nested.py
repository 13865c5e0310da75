"""Walking a batch or an output that is made of mappings, lists, tuples and dataclasses.

torch's own `_pytree` would miss the tensors in a dataclass and in transformers' `BatchEncoding`.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

__all__ = ["copied", "leaves", "mapped", "parts", "rebuilt"]


def parts(value: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, index or field name. Anything else gives None."""
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def rebuilt(container: Any, items: Mapping[Any, Any]) -> Any:
    """Return a container of the same type that holds `items`, in the form that `parts` gives."""
    kind: Any = type(container)
    if isinstance(container, (list, tuple)):
        return kind(*items.values()) if hasattr(kind, "_fields") else kind(list(items.values()))
    if not isinstance(container, Mapping):
        clone = copy.copy(container)
        for name, value in items.items():
            object.__setattr__(clone, name, value)
        return clone
    # A shallow copy of any other mapping may share its storage with the original.
    if isinstance(container, MutableMapping) and (
        isinstance(container, dict) or hasattr(container, "__copy__")
    ):
        clone = copy.copy(container)
        for key, value in items.items():
            clone[key] = value
        return clone
    try:
        return kind(items)
    except TypeError:
        return dict(items)


def leaves(value: Any, is_leaf: Callable[[Any], object] = lambda _: False) -> Iterator[Any]:
    """Yield all that is no container, and each container that `is_leaf` accepts."""
    if is_leaf(value) or (items := parts(value)) is None:
        yield value
    else:
        for item in items.values():
            yield from leaves(item, is_leaf)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` in new containers, with `function`'s result in place of each leaf."""
    if (items := parts(value)) is None:
        return function(value)
    return rebuilt(value, {key: mapped(function, item) for key, item in items.items()})


def copied(value: Any, device: Any = None) -> Any:
    """Return a deep copy, whose tensors are detached, and on `device` if that is given."""

    def copy_of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):  # `deepcopy` refuses a tensor that has a history.
            return leaf.detach().to(device or leaf.device, copy=True)
        return copy.deepcopy(leaf)

    return mapped(copy_of, value)
