"""The optimizer handle of manual optimization."""

from collections.abc import Callable
from typing import Any

_OWN = frozenset({"raw", "step", "zero_grad", "_step", "_zero_grad", "__class__"})


class Handle:
    """Stands in for an optimizer: everything is the optimizer's own but `step` and `zero_grad`."""

    raw: Any
    _step: Callable[..., Any]
    _zero_grad: Callable[..., None]

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        return self._step(closure, options)

    def zero_grad(self, set_to_none: bool | None = None, **options: Any) -> None:
        self._zero_grad(options if set_to_none is None else {"set_to_none": set_to_none, **options})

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


def make_handle(optimizer: Any, step: Callable[..., Any], zero_grad: Callable[..., None]) -> Any:
    kind = type(optimizer)
    handle: Any = object.__new__(type(f"{kind.__name__}Handle", (Handle, kind), {}))
    handle.raw, handle._step, handle._zero_grad = optimizer, step, zero_grad
    return handle


def raw(optimizer: Any) -> Any:
    return optimizer.raw if isinstance(optimizer, Handle) else optimizer
