"""Seeing an optimizer's real `step` and `zero_grad` calls, whoever makes them."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch.optim import Optimizer


@contextlib.contextmanager
def watching(
    optimizer: Any, method: str, before: Callable[[], None] | None, after: Callable[[], None]
) -> Iterator[None]:
    """Call `before` and `after` around each call of the method, for the length of the block.

    torch's own step hooks would not do: there are none for `zero_grad`, and optimizers that wrap
    another often skip the constructor that sets them up.
    """
    original = getattr(optimizer, method)
    shadowed = vars(optimizer).get(method)
    active = True

    def watched(_self: Any, *arguments: Any, **options: Any) -> Any:
        if active and before is not None:
            before()
        result = original(*arguments, **options)
        if active:
            after()
        return result

    # Schedulers look for their mark on `step`, and take it apart as a bound method.
    vars(watched).update(getattr(original, "__dict__", {}))
    vars(watched)["__wrapped__"] = getattr(type(optimizer), method, original)
    bound = MethodType(watched, optimizer)
    setattr(optimizer, method, bound)
    try:
        yield
    finally:
        active = False
        if vars(optimizer).get(method) is bound:  # else a scheduler has since wrapped it
            if shadowed is None:
                delattr(optimizer, method)
            else:
                setattr(optimizer, method, shadowed)


def stepped_by(optimizer: Any) -> Any:
    """Return the optimizer that does the stepping: the inner one, for a wrapper such as SAM."""
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner.param_groups is optimizer.param_groups:
            return inner
    return optimizer


def closure_parameter(optimizer: Any) -> inspect.Parameter | None:
    """Return the parameter of `optimizer.step` that takes a closure by position."""
    step = inspect.unwrap(getattr(type(optimizer), "step", optimizer.step))
    for parameter in list(inspect.signature(step).parameters.values())[1:2]:
        if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            return parameter
    return None
