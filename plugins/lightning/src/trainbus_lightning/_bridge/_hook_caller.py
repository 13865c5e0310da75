"""Calling Lightning's hooks on the callbacks, the module and the data module."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from trainbus_lightning._flags._precision import Precision
from trainbus_lightning._library import is_a, overrides

RUNNING_HOOK = "_current_fx_name"
"""A LightningModule's `log` reads the running hook's name from this attribute."""

_Functions = Sequence[Callable[..., Any]]


class HookCaller:
    """Remembers who overrides each hook, so that the others cost nothing."""

    def __init__(self, trainer: Any, module: Any, precision: Precision) -> None:
        self._trainer, self._module, self._precision = trainer, module, precision
        self._state = vars(module)  # This avoids nn.Module's slow `__setattr__`.
        self._cache: dict[tuple[str, str], _Functions] = {}

    def clear_cache(self) -> None:
        """Look the overrides up again, because the callbacks or their methods may have changed."""
        self._cache.clear()

    def emit(self, hook: str, *arguments: Any, to: str = "all", **options: Any) -> Any:
        """Call the overrides of `hook`, and return the last one's result.

        `to` is "all", "module" or "callbacks". It can also be "monitors", for the callbacks that
        stop early or save checkpoints, or "others", for the remaining callbacks.
        """
        try:
            functions = self._cache[hook, to]
        except KeyError:
            functions = self._cache[hook, to] = self._find(hook, to)
        if not functions:
            return None
        state = self._state
        outer, state[RUNNING_HOOK] = state[RUNNING_HOOK], hook
        try:
            for function in functions:
                result = function(*arguments, **options)
        finally:
            state[RUNNING_HOOK] = outer
        return result

    def module(self, hook: str, *arguments: Any, **options: Any) -> Any:
        """Call the module's method, overridden or not."""
        state = self._state
        outer, state[RUNNING_HOOK] = state[RUNNING_HOOK], hook
        try:
            return getattr(self._module, hook)(*arguments, **options)
        finally:
            state[RUNNING_HOOK] = outer

    def step(self, hook: str, *arguments: Any) -> Any:
        """Call one of the module's steps, in the run's precision."""
        if self._precision.precision == "32-true":
            return self.module(hook, *arguments)
        with self._precision.forward_context():
            return self.module(hook, *arguments)

    def on(self, owner: Any, hook: str, *arguments: Any, **options: Any) -> Any:
        """Call a hook of `owner`, which is the module or a data module."""
        if owner is self._module:
            return self.module(hook, *arguments, **options)
        return self._bound(owner, hook)(*arguments, **options)

    def _bound(self, owner: Any, hook: str, *first: Any) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(owner, hook)
        return functools.partial(method, *first) if first else method

    def _find(self, hook: str, to: str) -> _Functions:
        trainer, module = self._trainer, self._module
        callbacks = [] if to == "module" else trainer.callbacks
        if to in ("monitors", "others"):
            wanted = to == "monitors"
            callbacks = [c for c in callbacks if is_a(c, "EarlyStopping", "Checkpoint") == wanted]
        functions = [self._bound(c, hook, trainer, module) for c in callbacks if overrides(c, hook)]
        if to in ("all", "module") and overrides(module, hook):
            functions.append(self._bound(module, hook))
        return functions
