"""Questions about type annotations."""

import collections.abc
import dataclasses
import enum
import inspect
import os
import re
import types
import typing
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from trainbus_config._signatures import EMPTY

NONE = type(None)


class Data:
    """Stands for the items of a bare `dict` or `list`. Unlike `Any`, they never name a class."""


class Factory(NamedTuple):
    """What a callable returns, and how many arguments its caller gives."""

    returns: Any
    positional: int


def members_of(hint: Any) -> list[Any]:
    """Return the types that `hint` allows. One that cannot be checked becomes `Any`."""
    origin = get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return [member for part in get_args(hint) for member in members_of(part)]
    if origin in (Annotated, typing.Required, typing.NotRequired, typing.Final):
        return members_of(get_args(hint)[0])
    if origin is Literal:
        return [NONE if choice is None else Literal[choice] for choice in get_args(hint)]
    if hint is None or hint is typing.LiteralString:
        return [NONE if hint is None else str]
    for inner in ("__supertype__", "__value__", "__bound__"):  # A NewType, an alias or a TypeVar.
        if not inspect.isclass(hint) and getattr(hint, inner, None) is not None:
            return members_of(getattr(hint, inner))
    return [hint if inspect.isclass(origin or hint) and hint not in (object, EMPTY) else Any]


def class_of(member: Any) -> Any:
    """Return `list` for `list[int]`."""
    return get_origin(member) or member


def is_a(member: Any, base: Any) -> bool:
    kind = class_of(member)
    return inspect.isclass(kind) and issubclass(kind, base)


def is_record(kind: Any) -> bool:
    """Return whether the class is a bundle of fields, which a config gives as a mapping."""
    marks = ("__attrs_attrs__", "__pydantic_fields__", "_fields")
    return dataclasses.is_dataclass(kind) or any(hasattr(kind, mark) for mark in marks)


def is_protocol(kind: Any) -> bool:
    return bool(getattr(kind, "_is_protocol", False))


def factory_of(member: Any) -> Factory | None:
    """Describe a `Callable`, or a protocol with `__call__`. Return None for other types."""
    kind = class_of(member)
    if kind is collections.abc.Callable:
        given, returns = get_args(member) or (..., Any)
        return Factory(returns, len(given) if isinstance(given, list) else 0)
    if is_protocol(kind) and "__call__" in vars(kind):
        call = inspect.signature(kind.__call__, eval_str=True)
        given = [p for p in call.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return Factory(call.return_annotation, len(given) - 1)
    return None


def described(hint: Any) -> str:
    """Return the type in a few words, such as "int or null"."""
    return " or ".join(dict.fromkeys(map(_described, members_of(hint))))


def _described(member: Any) -> str:
    if get_origin(member) is Literal:
        return repr(get_args(member)[0])
    if is_a(member, enum.Enum):
        return " or ".join(member.__members__)
    if is_a(member, os.PathLike):
        return "a path"
    words = {NONE: "null", Any: "any value", Data: "any value", bool: "true or false"}
    if get_args(member):
        return re.sub(r"\b(\w+\.)+", "", str(member))
    return words.get(member) or str(class_of(member).__name__)
