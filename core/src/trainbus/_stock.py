"""Shortcuts for torch's own optimizers.

Their `zero_grad` and `step` each open a profiler label, even with no profiler on, and on a small
model those two cost as much as the whole loop. Only this file knows how torch wraps them.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

_NEWEST_READ = (2, 16)  # the last release whose wrapper is known to do no more than this file says


def evaluates_once(optimizer: Any) -> bool:
    """Whether it is one of torch's that would do nothing with a closure but call it first."""
    stock = _home(getattr(type(optimizer), "step", None)).startswith("torch.optim.")
    return stock and not isinstance(optimizer, LBFGS)


def clears_plainly(optimizer: Any) -> bool:
    """Whether `zero_grad` is torch's own, and so only sets the gradients to None."""
    return _home(optimizer.zero_grad) == Optimizer.__module__ and "zero_grad" not in vars(optimizer)


def quick_step(optimizer: Any) -> Callable[[], object]:
    """Return `optimizer.step`, less its wrapper whenever that has no hook or profiler to serve."""
    whole: Any = optimizer.step
    wrapper: Any = type(optimizer).step
    scheduled = _defined_in(whole, torch.optim.lr_scheduler)  # which only notes the first call
    inner = whole.__wrapped__ if scheduled else getattr(whole, "__func__", None)
    module: Any = sys.modules[Optimizer.__module__]
    known = tuple(map(int, torch.__version__.split(".")[:2])) <= _NEWEST_READ
    if not (known and inner is wrapper and _defined_in(wrapper, module)):
        return whole  # type: ignore[no-any-return]
    bare, profiler = vars(wrapper)["__wrapped__"], torch.autograd.profiler
    before, after = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks

    def step() -> object:
        nonlocal scheduled
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if own or before or after or scheduled or profiler._is_profiler_enabled:
            scheduled = False
            return whole()
        return bare(optimizer)

    return step


def _home(method: object) -> str:
    return (getattr(method, "__module__", "") or "") if inspect.isroutine(method) else ""


def _defined_in(function: object, module: Any) -> bool:
    """Unlike `__module__`, this sees through `functools.wraps`."""
    return inspect.isfunction(function) and function.__globals__ is vars(module)
