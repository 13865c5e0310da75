"""Shortcuts past torch's own wrappers.

An optimizer's `zero_grad` and `step` each open a profiler label, even with no profiler on, and on
a small model those two labels cost as much as the whole loop. Only this file knows how torch wraps
them, and `backward`.
"""

# ruff: noqa: SLF001 (the private names here are torch's)

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.optim import Optimizer

from trainbus.inspection import evaluates_once, parameters_of

# These are the last releases whose code is known to do no more than this file says.
_VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
_KNOWN = _VERSION <= (2, 16)
_AUTOGRAD_KNOWN = _VERSION <= (2, 14)
# If a library has replaced either function, no pair equals this one, and the replacement is used.
_TORCH_BACKWARD = tuple(
    function
    for function in (Tensor.backward, torch.autograd.backward)
    if getattr(function, "__globals__", {}).get("__name__") in ("torch._tensor", "torch.autograd")
)


def quick_backward(loss: Tensor) -> None:
    """Do `loss.backward()`. For a plain scalar, skip the checks of arguments that it lacks."""
    plain = type(loss) is Tensor and not loss.ndim and loss.requires_grad and _AUTOGRAD_KNOWN
    if (
        not (plain and loss.is_floating_point())
        or (Tensor.backward, torch.autograd.backward) != _TORCH_BACKWARD
        or torch._C._has_torch_function_unary(loss)
        or torch._C._are_functorch_transforms_active()
        or torch.compiler.is_dynamo_compiling()
    ):
        loss.backward()
        return
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (),
        allow_unreachable=True, accumulate_grad=True,
    )  # fmt: skip


def quick_zero_grad(optimizer: Any) -> Callable[..., Any]:
    """Return `optimizer.zero_grad`, less its label unless a profiler is on."""
    whole: Callable[..., Any] = optimizer.zero_grad
    plain = inspect.ismethod(whole) and "zero_grad" not in vars(optimizer)
    if not (_KNOWN and plain and whole.__module__ == Optimizer.__module__):
        return whole

    def zero_grad(*arguments: Any, **options: Any) -> None:
        if arguments or options or profiler._is_profiler_enabled:
            whole(*arguments, **options)
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    return zero_grad


def quick_step(optimizer: Any) -> Callable[..., Any]:
    """Return `optimizer.step`, less its wrappers unless a hook, profiler or compiler needs them."""
    whole: Any = optimizer.step
    if not (_KNOWN and evaluates_once(optimizer)) or optimizer.defaults.get("differentiable"):
        return whole  # type: ignore[no-any-return]
    wrapper: Any = type(optimizer).step
    scheduled = _defined_in(whole, torch.optim.lr_scheduler)  # That only notes the first call.
    inner = whole.__wrapped__ if scheduled else getattr(whole, "__func__", None)
    module: Any = sys.modules[Optimizer.__module__]
    if not (inner is wrapper and _defined_in(wrapper, module)):
        return whole  # type: ignore[no-any-return]
    bare = vars(wrapper)["__wrapped__"]
    if _AUTOGRAD_KNOWN and _defined_in(bare, module):
        bare = vars(bare)["__wrapped__"]  # This second wrapper only turns autograd off.
    # Each step asks every parameter whether `foreach` kernels apply. On the CPU none does.
    on_cpu = _AUTOGRAD_KNOWN and all(p.is_cpu for p in parameters_of([optimizer]))
    before, after = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks

    def step(*arguments: Any, **options: Any) -> Any:
        nonlocal scheduled
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        watched = own or before or after or profiler._is_profiler_enabled
        if watched or scheduled or torch.compiler.is_dynamo_compiling():
            scheduled = False
            return whole(*arguments, **options)
        with_grad, first = torch.is_grad_enabled(), optimizer.param_groups[0]
        asks = on_cpu and first.get("foreach", False) is None and not first.get("fused")
        try:
            if asks:
                first["foreach"] = False
            torch._C._set_grad_enabled(False)
            return bare(optimizer, *arguments, **options)
        finally:
            torch._C._set_grad_enabled(with_grad)
            if asks:
                first["foreach"] = None

    return step


def _defined_in(function: object, module: Any) -> bool:
    """Unlike `__module__`, this sees through `functools.wraps`."""
    return inspect.isfunction(function) and function.__globals__ is vars(module)


def changes_in_place(optimizer: Any) -> int:
    """Return a number that grows whenever one of the optimizer's parameters is written to."""
    total = 0
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            try:
                total += parameter._version
            except RuntimeError:  # A frozen tensor from inference mode has no such counter.
                continue
    return total
