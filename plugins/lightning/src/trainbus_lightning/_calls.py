"""Calling Lightning's hooks on the callbacks, the module and the data module."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from trainbus_lightning._library import is_a, overrides

CURRENT = "_current_fx_name"
"""The attribute in which a LightningModule's `log` looks for the running hook."""

_Functions = Sequence[Callable[..., Any]]


class Calls:
    """Remembers who overrides each hook, so that the others cost nothing."""

    def __init__(self, trainer: Any, module: Any) -> None:
        self._trainer, self._module = trainer, module
        self._state = vars(module)  # nn.Module's `__setattr__` is slow
        self._known: dict[tuple[str, str], _Functions] = {}

    @property
    def current(self) -> str | None:
        name: str | None = self._state[CURRENT]
        return name

    def forget(self) -> None:
        """Look again, because the callbacks or their methods may have changed."""
        self._known.clear()

    def emit(self, hook: str, *arguments: Any, to: str = "all", **options: Any) -> Any:
        """Call the overrides of `hook`, and return the last one's result.

        `to` is "all", "module", "callbacks", or one half of those: "monitors" or "others".
        """
        try:
            functions = self._known[hook, to]
        except KeyError:
            functions = self._known[hook, to] = self._find(hook, to)
        if not functions:
            return None
        state = self._state
        outer, state[CURRENT] = state[CURRENT], hook
        try:
            for function in functions:
                result = function(*arguments, **options)
        finally:
            state[CURRENT] = outer
        return result

    def module(self, hook: str, *arguments: Any, **options: Any) -> Any:
        """Call the module's method, overridden or not."""
        state = self._state
        outer, state[CURRENT] = state[CURRENT], hook
        try:
            return getattr(self._module, hook)(*arguments, **options)
        finally:
            state[CURRENT] = outer

    def _find(self, hook: str, to: str) -> _Functions:
        trainer, module = self._trainer, self._module
        callbacks = [] if to == "module" else trainer.callbacks
        if to in ("monitors", "others"):
            wanted = to == "monitors"
            callbacks = [c for c in callbacks if is_a(c, "EarlyStopping", "Checkpoint") == wanted]
        functions: list[Callable[..., Any]] = [
            functools.partial(getattr(callback, hook), trainer, module)
            for callback in callbacks
            if overrides(callback, hook)
        ]
        if to in ("all", "module") and overrides(module, hook):
            functions.append(getattr(module, hook))
        return functions
