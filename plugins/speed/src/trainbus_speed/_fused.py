"""The `fused-optimizer` plugin."""

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

import trainbus as tb
from trainbus.inspection import is_sharded, plugins_with

Group = dict[str, Any]


class FusedOptimizer:
    """Has torch's optimizers use their fused kernels, and warns of each that cannot.

    The result differs from the unfused one's by rounding.
    """

    name = "fused-optimizer"
    traits = tb.Traits(skips_alike=True)

    def __init__(self) -> None:
        self._seen: dict[int, Group] = {}  # Holding a group keeps its `id` from being reused.
        self._undo = contextlib.ExitStack()

    def fork(self) -> "FusedOptimizer":
        return FusedOptimizer()

    def setup(self, trainer: tb.Trainer) -> None:
        for name in plugins_with(trainer, "holds_weights"):
            raise tb.ConfigurationError(
                f"'fused-optimizer' must see the gradients, but {name!r} keeps them in buffers "
                "of its own. Remove it, and name the optimizer in that engine's config."
            )

    def fit_start(self, trainer: tb.Trainer) -> None:
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                self._fuse(trainer, optimizer, group)

    def before_optimizer_step(self, trainer: tb.Trainer, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            if id(group) not in self._seen:  # The group was added or loaded during the fit.
                self._fuse(trainer, optimizer, group)
            if group.get("fused") and not _prepare_for_kernel(optimizer, group):
                _unfuse(optimizer, group)
                _warn(trainer, optimizer, group, "it has sparse gradients")

    def teardown(self) -> None:
        self._seen.clear()
        self._undo.close()

    def _fuse(self, trainer: tb.Trainer, optimizer: Optimizer, group: Group) -> None:
        self._seen[id(group)] = group
        if not group.get("fused"):
            if reason := _reason_not_to_fuse(optimizer, group):
                _warn(trainer, optimizer, group, reason)
                return
            # A saved state omits `fused`, because a run without this plugin lacks its precautions.
            hook = optimizer.register_state_dict_post_hook(
                functools.partial(_omit_fused_option, group)
            )
            self._undo.enter_context(hook)
            self._undo.callback(_unfuse, optimizer, group)
            group["fused"] = True
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if not isinstance(value, Tensor) or value.is_sparse:
                    continue
                if key == "step":  # The kernel counts the steps on the parameter's device.
                    state[key] = value.to(parameter.device, torch.float32)
                elif value.shape == parameter.shape and value.stride() != parameter.stride():
                    state[key] = _laid_out_as(parameter, value)


def _omit_fused_option(group: Group, optimizer: Optimizer, state: dict[str, Any]) -> None:
    for live, saved in zip(optimizer.param_groups, state["param_groups"], strict=True):
        if live is group:
            saved["fused"] = None


def _unfuse(optimizer: Optimizer, group: Group) -> None:
    group["fused"] = None
    for parameter in () if group.get("capturable") else group["params"]:
        state = optimizer.state.get(parameter, {})
        if isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].cpu()


def _warn(trainer: tb.Trainer, optimizer: Optimizer, group: Group, reason: str) -> None:
    if trainer.rank == 0 and not trainer.is_fork:
        numbers = [at for at, each in enumerate(optimizer.param_groups) if each is group]
        where = f" (group {numbers[0]})" if len(optimizer.param_groups) > 1 else ""
        warnings.warn(f"{type(optimizer).__name__}{where} runs unfused: {reason}.", stacklevel=2)


def _reason_not_to_fuse(optimizer: Optimizer, group: Group) -> str | None:
    torch_class = next(
        (k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim")), None
    )
    if torch_class is None or torch_class is Optimizer or "fused" not in group:
        return "torch has no fused kernel for it"
    if group["fused"] is False or group.get("foreach") or group.get("differentiable"):
        return "its own `fused`, `foreach` or `differentiable` option asks for another kernel"
    if group.get("momentum") and group.get("dampening"):
        return "the fused kernel dampens a parameter's first gradient unless all begin together"
    if not isinstance(optimizer, Adam) and any(map(is_sharded, group["params"])):
        return "torch fuses only Adam and AdamW for sharded parameters"
    if not all(map(_is_dense, group["params"])):
        return "a parameter is a view with gaps, and the fused kernel would write between them"
    for device, dtype in {(p.device, p.dtype) for p in group["params"]}:
        if not _has_kernel(torch_class, device, dtype):
            return f"torch has no fused kernel for {dtype} on {device.type}"
    return None


def _is_dense(parameter: Tensor) -> bool:
    """Return whether the parameter's elements fill one block of memory, in any order."""
    if nn.parameter.is_lazy(parameter):
        return True
    if parameter.layout is not torch.strided:
        return False
    widest_first = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    return parameter.is_contiguous() or parameter.detach().permute(widest_first).is_contiguous()


@functools.cache
def _has_kernel(kind: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Try the kernel, because the set of kernels changes from one torch release to the next."""
    parameter = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))
    parameter.grad = torch.zeros_like(parameter)
    try:
        kind([parameter], lr=1.0, fused=True).step()
    except RuntimeError:
        return False
    return True


def _prepare_for_kernel(optimizer: Optimizer, group: Group) -> bool:
    """Lay out the gradients and momenta as the kernel assumes. Return False if one is sparse."""
    has_momentum = isinstance(optimizer, SGD) and group["momentum"] and not group["dampening"]
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            return False
        if gradient.stride() != parameter.stride():
            parameter.grad = _laid_out_as(parameter, gradient)
        # The kernel fails if only some parameters have a momentum. Zeros change no result.
        if has_momentum and "momentum_buffer" not in optimizer.state[parameter]:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return True


def _laid_out_as(parameter: Tensor, value: Tensor) -> Tensor:
    """The CPU's kernels pair elements by their place in memory, and check nothing."""
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value.detach())
