"""The `fused-optimizer` plugin."""

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

import trainbus as tb

Group = dict[str, Any]


class FusedOptimizer:
    """Has torch's optimizers use their fused kernels, and warns of each that cannot.

    The result differs from the unfused one's by rounding.
    """

    name = "fused-optimizer"
    skips_alike = True

    def __init__(self) -> None:
        self._seen: dict[int, Group] = {}  # by `id`, and kept so that none is used again
        self._undo = contextlib.ExitStack()

    def fork(self) -> "FusedOptimizer":
        return FusedOptimizer()

    def setup(self, trainer: tb.Trainer) -> None:
        if "deepspeed" in trainer.plugins:
            raise tb.ConfigurationError(
                "'fused-optimizer' must see the gradients, but 'deepspeed' keeps them in buffers "
                "of its own. Remove it, and name the optimizer in the DeepSpeed config."
            )

    def fit_start(self, trainer: tb.Trainer) -> None:
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                self._adopt(trainer, optimizer, group)

    def before_optimizer_step(self, trainer: tb.Trainer, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            if id(group) not in self._seen:  # it was added or loaded in mid-fit
                self._adopt(trainer, optimizer, group)
            if group.get("fused") and not _make_ready(optimizer, group):
                _unfuse(optimizer, group)
                _warn(trainer, optimizer, group, "it has sparse gradients")

    def teardown(self) -> None:
        self._seen.clear()
        self._undo.close()

    def _adopt(self, trainer: tb.Trainer, optimizer: Optimizer, group: Group) -> None:
        self._seen[id(group)] = group
        if not group.get("fused"):
            if obstacle := _obstacle(optimizer, group):
                _warn(trainer, optimizer, group, obstacle)
                return
            # Whoever got the option without this plugin would get none of its precautions.
            hook = optimizer.register_state_dict_post_hook(functools.partial(_leave_out, group))
            self._undo.enter_context(hook)
            self._undo.callback(_unfuse, optimizer, group)
            group["fused"] = True
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if not isinstance(value, Tensor) or value.is_sparse:
                    continue
                if key == "step":  # the kernel counts on the device
                    state[key] = value.to(parameter.device, torch.float32)
                elif value.shape == parameter.shape and value.stride() != parameter.stride():
                    state[key] = _laid_out_as(parameter, value)


def _leave_out(group: Group, optimizer: Optimizer, state: dict[str, Any]) -> None:
    for live, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        if live is group:
            saved["fused"] = None


def _unfuse(optimizer: Optimizer, group: Group) -> None:
    group["fused"] = None
    for parameter in () if group.get("capturable") else group["params"]:
        state = optimizer.state.get(parameter, {})
        if isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].cpu()


def _warn(trainer: tb.Trainer, optimizer: Optimizer, group: Group, obstacle: str) -> None:
    if trainer.rank == 0 and not trainer.is_fork:
        numbers = [at for at, each in enumerate(optimizer.param_groups) if each is group]
        where = f" (group {numbers[0]})" if len(optimizer.param_groups) > 1 else ""
        warnings.warn(f"{type(optimizer).__name__}{where} runs unfused: {obstacle}.", stacklevel=2)


def _obstacle(optimizer: Optimizer, group: Group) -> str | None:
    stock = next(
        (k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim")), None
    )
    if stock is None or stock is Optimizer or "fused" not in group:
        return "torch has no fused kernel for it"
    if group["fused"] is False or group.get("foreach") or group.get("differentiable"):
        return "its own `fused`, `foreach` or `differentiable` option asks for another kernel"
    if group.get("momentum") and group.get("dampening"):
        return "the fused kernel dampens a parameter's first gradient unless all begin together"
    if not isinstance(optimizer, Adam) and any(hasattr(p, "to_local") for p in group["params"]):
        return "torch fuses only Adam and AdamW for sharded parameters"
    if not all(map(_is_dense, group["params"])):
        return "a parameter is a view with gaps, and the fused kernel would write between them"
    for device, dtype in {(p.device, p.dtype) for p in group["params"]}:
        if not _has_kernel(stock, device, dtype):
            return f"torch has no fused kernel for {dtype} on {device.type}"
    return None


def _is_dense(parameter: Tensor) -> bool:
    """Whether its elements fill one block of memory, in any order."""
    if nn.parameter.is_lazy(parameter):
        return True
    if parameter.layout is not torch.strided:
        return False
    widest_first = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    return parameter.is_contiguous() or parameter.detach().permute(widest_first).is_contiguous()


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


def _make_ready(optimizer: Optimizer, group: Group) -> bool:
    """Give the kernel what it takes for granted, and return whether that could be done."""
    has_momentum = isinstance(optimizer, SGD) and group["momentum"] and not group["dampening"]
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            return False
        if gradient.stride() != parameter.stride():
            parameter.grad = _laid_out_as(parameter, gradient)
        # The kernel fails if only some parameters have a momentum yet. Zero gives the same.
        if has_momentum and "momentum_buffer" not in optimizer.state[parameter]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return True


def _laid_out_as(parameter: Tensor, value: Tensor) -> Tensor:
    """The CPU's kernels pair elements by their place in memory, and check nothing."""
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value.detach())
