"""The optimizer handle of manual optimization."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from trainbus._bus.hooks import Hooks
from trainbus._errors import ConfigurationError
from trainbus._state.run_state import RunState
from trainbus._update.updates import Updates
from trainbus.inspection import is_automatic

_OWN = frozenset({"raw", "step", "zero_grad", "_trainbus", "__class__"})


class Handle:
    """Stands in for an optimizer: everything is the optimizer's own but `step` and `zero_grad`."""

    def __init__(self, index: int, state: RunState, hook: Hooks, updates: Updates) -> None:
        self.raw: Any = state.optimizers[index]
        self._trainbus = index, state, hook, weakref.proxy(updates)  # `updates` holds the handle.

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        index, state, hook, updates = self._trainbus
        if state.current_hook == "optimizer_step" or state.stage is None:
            return self.raw.step(*(() if closure is None else (closure,)), **options)
        if is_automatic(state.model):
            raise ConfigurationError(
                "An optimizer's handle was stepped under automatic optimization, which steps it "
                "too. Remove the call, or set `automatic_optimization = False` on the model."
            )
        if closure is None and updates.needs_closure(index):
            raise ConfigurationError(
                f"{type(self.raw).__name__} needs a closure. Call `step(closure)` with a function "
                "that clears and computes the gradients."
            )
        run = functools.partial(hook.manual_closure, closure) if closure else lambda: None
        return updates.step((index,), run, options)

    def zero_grad(self, set_to_none: bool | None = None, **options: Any) -> None:
        index, state, _, updates = self._trainbus
        if set_to_none is not None:
            options = {"set_to_none": set_to_none, **options}
        if state.current_hook == "optimizer_zero_grad" or state.stage is None:
            self.raw.zero_grad(**options)
        else:
            updates.zero_grad(index, options)

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        return getattr(object.__getattribute__(self, "raw"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A scheduler replaces `step` with a wrapper of it, which must not reach the optimizer.
        if name in _OWN:
            object.__setattr__(self, name, value)
        else:
            setattr(self.raw, name, value)

    def __delattr__(self, name: str) -> None:
        if name in _OWN:
            object.__delattr__(self, name)
        else:
            delattr(self.raw, name)

    def __del__(self) -> None:
        """Do not inherit a finalizer: it would remove the living optimizer's module hooks."""

    def __repr__(self) -> str:
        return f"Handle of {self.raw!r}"


def make_handles(state: RunState, hook: Hooks, updates: Updates) -> list[Any]:
    """Return a handle for each optimizer, which is an instance of that optimizer's own class."""
    handles = []
    for index, kind in enumerate(map(type, state.optimizers)):
        handle: Any = object.__new__(type(f"{kind.__name__}Handle", (Handle, kind), {}))
        Handle.__init__(handle, index, state, hook, updates)
        handles.append(handle)
    return handles


def raw(optimizer: Any) -> Any:
    return optimizer.raw if isinstance(optimizer, Handle) else optimizer
