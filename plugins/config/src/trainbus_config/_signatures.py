"""Finding the class or function that a config names, and the arguments that it takes."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jsonargparse._parameter_resolvers import get_signature_parameters
from torch import nn

EMPTY: Any = inspect.Parameter.empty
_MODULE_INIT = nn.Module.__init__  # It has `**kwargs`, only to refuse them.
_LONGEST_NAME = 500
_may_import = contextvars.ContextVar("may_import", default=True)


class Parameter(NamedTuple):
    """One argument. Its `hint` and its `default` may be `EMPTY`."""

    hint: Any = EMPTY
    default: Any = EMPTY
    doc: str | None = None


class Signature(NamedTuple):
    """The named arguments, and whether there may be others."""

    parameters: Mapping[str, Parameter]
    is_open: bool


@functools.lru_cache(maxsize=1024)
def signature_of(factory: Any) -> Signature:
    """Return the arguments, with those that `**kwargs` hands on to a base class or a function."""
    if inspect.ismodule(factory):
        return Signature({}, is_open=False)
    if hasattr(factory, "__attrs_attrs__"):
        found = get_signature_parameters(_as_function(factory))
    elif inspect.isclass(factory) or inspect.isroutine(factory):
        found = get_signature_parameters(factory)
    else:
        found = get_signature_parameters(type(factory), "__call__")
    fields = dataclasses.fields(factory) if dataclasses.is_dataclass(factory) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    parameters = {
        p.name: Parameter(p.annotation, _as_recipe(made.get(p.name, p.default)), p.doc)
        for p in found
        if p.kind not in (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
    }
    return Signature(parameters, _takes_any_keyword(factory, parameters))


def _as_recipe(default: Any) -> Any:
    """Turn jsonargparse's `lazy_instance` into a `class_path` with its `init_args`."""
    is_lazy = hasattr(type(default), "lazy_get_init_data")
    return default.lazy_get_init_data().as_dict() if is_lazy else default


def _as_function(kind: type) -> Any:
    """Return a function with an attrs class's signature.

    jsonargparse would read the fields' types, which are those that a converter returns.
    """

    def stand_in() -> None: ...

    try:
        vars(stand_in)["__signature__"] = inspect.signature(kind, eval_str=True)
    except NameError:  # An annotation names something that only a type checker imports.
        return kind
    stand_in.__doc__ = kind.__doc__
    return stand_in


def _takes_any_keyword(factory: Any, found: Mapping[str, Parameter]) -> bool:
    """Return whether it has `**options` that jsonargparse could not trace to a signature."""
    try:
        own = inspect.signature(factory).parameters
    except ValueError:  # It is written in C.
        return True
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
    return is_open and found.keys() <= own.keys() and factory.__init__ is not _MODULE_INIT


@contextlib.contextmanager
def without_imports() -> Iterator[None]:
    """Let `imported` find only what is loaded, for reading a file that the user did not name."""
    token = _may_import.set(False)
    try:
        yield
    finally:
        _may_import.reset(token)


def imported(path: str) -> Any:
    """Return what `module.Name` stands for, or raise `ImportError`."""
    if len(path) > _LONGEST_NAME:
        raise ImportError("the name is too long")
    try:
        if _may_import.get():
            return pkgutil.resolve_name(path)
        module, names = path.replace(":", "."), list[str]()
        while module and module not in sys.modules:
            module, _, name = module.rpartition(".")
            names.insert(0, name)
        return functools.reduce(getattr, names, sys.modules[module])
    except (AttributeError, KeyError, ValueError) as error:
        raise ImportError(str(error)) from error


def path_of(thing: Any) -> str | None:
    """Return the name under which a class or a function can be imported, if it has one."""
    path = f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"
    with contextlib.suppress(ImportError), without_imports():
        return path if imported(path) is thing else None
    return None
