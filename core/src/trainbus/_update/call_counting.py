"""Seeing an optimizer's real `step` and `zero_grad` calls, whoever makes them.

torch's own step hooks would not do: there are none for `zero_grad`, and an optimizer that wraps
another often skips the constructor that sets them up.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from trainbus._state.run_state import RunState
from trainbus._update.torch_shortcuts import quick_step, quick_zero_grad


@contextlib.contextmanager
def counting_calls(state: RunState, index: int, saw_step: Callable[[int], None]) -> Iterator[None]:
    """Count an optimizer's `zero_grad` calls, and report its steps, for the length of the block."""
    optimizer = state.optimizers[index]
    stepper = _stepped_by(optimizer)
    real_zero_grad, real_step = quick_zero_grad(optimizer), quick_step(stepper)
    counting = True  # A scheduler that has wrapped `step` meanwhile keeps calling it afterwards.

    def zero_grad(_self: Any, *arguments: Any, **options: Any) -> Any:
        if not counting:
            return real_zero_grad(*arguments, **options)
        counter = state.progress.optimizers[index].zero_grad
        counter.ready += 1
        counter.started += 1
        result = real_zero_grad(*arguments, **options)
        counter.completed += 1
        return result

    def step(_self: Any, *arguments: Any, **options: Any) -> Any:
        result = real_step(*arguments, **options)
        if counting:
            saw_step(index)
        return result

    with _replaced(optimizer, "zero_grad", zero_grad), _replaced(stepper, "step", step):
        try:
            yield
        finally:
            counting = False


@contextlib.contextmanager
def _replaced(optimizer: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original, shadowed = getattr(optimizer, name), vars(optimizer).get(name)
    # Schedulers look for their mark on `step`, and take it apart as a bound method.
    vars(function).update(getattr(original, "__dict__", {}))
    vars(function)["__wrapped__"] = getattr(type(optimizer), name, original)
    method = MethodType(function, optimizer)
    setattr(optimizer, name, method)
    try:
        yield
    finally:
        if vars(optimizer).get(name) is method:
            if shadowed is None:
                delattr(optimizer, name)
            else:
                setattr(optimizer, name, shadowed)


def closure_parameter(optimizer: Any) -> inspect.Parameter | None:
    """Return the parameter of `optimizer.step` that takes a closure by position."""
    step = inspect.unwrap(getattr(type(optimizer), "step", optimizer.step))
    for parameter in list(inspect.signature(step).parameters.values())[1:2]:
        if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD):
            return parameter
    return None


def _stepped_by(optimizer: Any) -> Any:
    """Return the optimizer that does the stepping: the inner one, for a wrapper such as SAM."""
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner.param_groups is optimizer.param_groups:
            return inner
    return optimizer
