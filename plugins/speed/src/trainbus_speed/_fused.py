"""The `fused-optimizer` plugin."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

import trainbus as tb

Group = dict[str, Any]


class FusedOptimizer:
    """Has torch's optimizers use their fused kernels, and warns of each that cannot.

    The result differs from the unfused one's by rounding.
    """

    name = "fused-optimizer"
    after = ("auto-lr",)  # which may build the optimizers again

    def tune(self, trainer: tb.Trainer, model: nn.Module) -> None:
        sparse = {
            parameter
            for module in model.modules()
            if getattr(module, "sparse", False) is True
            for parameter in module.parameters(recurse=False)
        }
        for optimizer in trainer.optimizers:
            for number, group in enumerate(optimizer.param_groups):
                if not (obstacle := _obstacle(optimizer, group, sparse)):
                    _fuse(optimizer, group)
                elif trainer.rank == 0 and not trainer.is_fork:
                    where = f" (group {number})" if len(optimizer.param_groups) > 1 else ""
                    warnings.warn(
                        f"{type(optimizer).__name__}{where} runs unfused: {obstacle}.", stacklevel=2
                    )


def _obstacle(optimizer: Optimizer, group: Group, sparse: set[nn.Parameter]) -> str | None:
    stock = next(
        (k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim")), None
    )
    if stock is None or stock is Optimizer or "fused" not in group:
        return "torch has no fused kernel for it"
    if group["fused"] is False or group.get("foreach") or group.get("differentiable"):
        return "its own `fused`, `foreach` or `differentiable` option asks for another kernel"
    if group.get("momentum") and group.get("dampening"):
        return "the fused kernel dampens a parameter's first gradient unless all begin together"
    if not sparse.isdisjoint(group["params"]):
        return "it has sparse gradients"
    for device, dtype in {(p.device, p.dtype) for p in group["params"]}:
        if not _has_kernel(stock, device, dtype):
            return f"torch has no fused kernel for {dtype} on {device.type}"
    return None


@functools.cache
def _has_kernel(kind: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Which exist changes from release to release, so try it."""
    parameter = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))
    parameter.grad = torch.zeros_like(parameter)
    try:
        kind([parameter], lr=1.0, fused=True).step()
    except RuntimeError:
        return False
    return True


def _fuse(optimizer: Optimizer, group: Group) -> None:
    group["fused"] = True
    for parameter in group["params"]:
        state = optimizer.state.get(parameter, {})
        if isinstance(state.get("step"), Tensor):  # the kernel counts on the device
            state["step"] = state["step"].to(parameter.device, torch.float32)
    if (
        isinstance(optimizer, SGD)
        and group["momentum"]
        and not hasattr(optimizer, "_starts_momenta")
    ):
        vars(optimizer)["_starts_momenta"] = optimizer.register_step_pre_hook(_start_momenta)


def _start_momenta(optimizer: Optimizer, *_: object) -> None:
    """The fused kernel fails if only some parameters have a momentum yet. Zero gives the same."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["fused"] and group["momentum"] else ():
            if parameter.grad is not None and "momentum_buffer" not in optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
