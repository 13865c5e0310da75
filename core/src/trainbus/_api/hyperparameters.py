"""Reading a constructor's arguments from the call stack, for `Module.save_hyperparameters`."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from trainbus._errors import ConfigurationError
from trainbus.inspection import uncompiled

_ARGUMENTS = "_constructor_arguments"


class Hyperparameters(dict[str, Any]):
    """A dict whose items are its attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name!r}. There are: {list(self)}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def remember_arguments(model: object, arguments: Mapping[str, Any]) -> None:
    """Note the keyword arguments that `model` was built with, for checkpoints and run records."""
    vars(uncompiled(model))[_ARGUMENTS] = dict(arguments)


def arguments_of(model: object) -> dict[str, Any] | None:
    """Return what `remember_arguments` or `save_hyperparameters` noted, or else None."""
    arguments: dict[str, Any] | None = vars(uncompiled(model)).get(_ARGUMENTS)
    return arguments


def save(model: object, ignore: str | Iterable[str]) -> None:
    calls = _constructor_calls(model)
    if not calls:
        raise ConfigurationError(
            "`save_hyperparameters` reads the arguments of a running `__init__`. Call it there."
        )
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := ignored.difference(*calls):
        raise ConfigurationError(
            f"`save_hyperparameters` is to ignore {min(unknown)!r}, but the constructor's "
            f"arguments are {list(calls[0])}. Give one of those."
        )
    own, outermost = (
        {name: _copied(value) for name, value in call.items() if name not in ignored}
        for call in (calls[0], calls[-1])
    )
    vars(model)["hparams"] = Hyperparameters({**outermost, **vars(model).get("hparams", {}), **own})
    # A subclass may give its base other values than it got, and it is the one to be built again.
    remember_arguments(model, outermost)


def _constructor_calls(model: object) -> list[dict[str, Any]]:
    """Return the arguments of each running `__init__` of `model`, the innermost first."""
    calls = []
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            names, _, keywords, values = inspect.getargvalues(frame)
            if names and values.get(names[0]) is model:
                named = {name: values[name] for name in names[1:] if name in values}
                calls.append(named | values.get(keywords or "", {}))
        frame = frame.f_back
    return calls


def _copied(value: Any) -> Any:
    """Copy a list or a dict, since constructors often `pop` from theirs."""
    return copy.copy(value) if type(value) in (list, dict, set) else value
