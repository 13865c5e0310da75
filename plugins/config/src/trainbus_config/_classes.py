"""Finding the class or the function that an argument names, and whether it suits the argument."""

import functools
import inspect
import sys
import types
import typing
from typing import Any, get_args

from trainbus_config import _hints
from trainbus_config._hints import class_of, is_a, members_of
from trainbus_config._mistakes import MismatchError, WrongTypeError, shown
from trainbus_config._signatures import imported, path_of


def find(path: Any, base: Any, key: str) -> tuple[str, Any]:
    """Return a full name and what it stands for. A subclass of `base` needs no module."""
    if not isinstance(path, str):
        raise MismatchError(f"`{key}` names no class. Give `class_path: module.Name`.")
    if path.isidentifier() and base is not types.ModuleType:
        paths = _paths_of(base, path, len(sys.modules))
        if not paths:
            raise WrongTypeError
        if len(paths) > 1:
            raise MismatchError(f"`{key}` could name several classes. Give one of {paths}.")
        path = paths[0]
    try:
        return str(path), imported(path)
    except ImportError as error:
        raise MismatchError(
            f"`{key}` is {shown(path, key)}, which cannot be imported. Give `module.Name`, for "
            "a module that is installed or in the working directory."
        ) from error


def is_meant_itself(target: Any, member: Any) -> bool:
    """Return whether the argument takes the named thing as it is, and not an instance of it."""
    kind = class_of(member)
    if kind is type:
        bases = members_of(get_args(member)[0] if get_args(member) else Any)
        return inspect.isclass(target) and any(b is Any or makes(target, b) for b in bases)
    if _hints.factory_of(member) is not None:
        return callable(target) and not inspect.isclass(target)
    return not _hints.is_protocol(kind) and isinstance(target, kind)


def makes(target: Any, base: Any) -> bool:
    """Return whether calling `target` gives a `base`, as far as annotations tell."""
    if not inspect.isclass(target):
        try:
            target = class_of(typing.get_type_hints(target).get("return"))
        except (NameError, TypeError):
            return False
    return _hints.is_protocol(base) or (inspect.isclass(base) and is_a(target, base))


@functools.lru_cache(maxsize=256)
def _paths_of(base: Any, name: str, _loaded_modules: int) -> list[str]:
    """Search once for each name, and again after an import, which may have added a class."""
    found = _subclasses_named(base, name) if inspect.isclass(base) else set()
    return sorted(filter(None, map(path_of, found)))


def _subclasses_named(base: type, name: str) -> set[type]:
    kinds: list[type] = type.__subclasses__(base)
    found = {base} if base.__name__ == name else set()
    return found.union(*(_subclasses_named(kind, name) for kind in kinds))
