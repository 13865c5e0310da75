"""Telling whether a faster way to run a model gives the plain way's values and gradients."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from trainbus.engine import RandomStreams
from trainbus.inspection import is_sharded
from trainbus_helpers import gradients
from trainbus_helpers.steady import Steady


@contextlib.contextmanager
def watching_precision(model: nn.Module, device: torch.device) -> Iterator[Callable[[], float]]:
    """Yield a function that gives the relative error which the block's rounding may cause."""
    dtypes = {parameter.dtype for parameter in model.parameters()}

    def note(_module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            dtypes.add(output.dtype)

    def tolerance() -> float:
        if any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes):
            return 2e-2
        # An accelerator may round float32 products to 10 bits, as CUDA's TF32 does.
        return 1e-4 if device.type == "cpu" or torch.float32 not in dtypes else 2e-3

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                stack.callback(module.register_forward_hook(note).remove)
        yield tolerance


def gap_between(
    model: nn.Module, plain: Callable[[], Tensor], fast: Callable[[], Tensor], *, training: bool
) -> str:
    """Describe how the results of two calls differ, or return "" if they agree.

    With `training` the model is in train mode, and each parameter's gradient is compared too.
    """
    device = next(model.parameters()).device
    # An engine that shards the parameters computes gradients only in its own backward pass.
    whole = not any(is_sharded(p) or hasattr(p, "ds_id") for p in model.parameters())
    parameters = gradients.named(model, list(model.parameters()) if training and whole else [])
    statistics, found = model.state_dict().keys() if training and whole else (), []
    with watching_precision(model, device) as tolerance:
        for run in (plain, fast):
            with _without_trace(model, device, training), torch.set_grad_enabled(bool(parameters)):
                values = run().float().flatten()
                # Unequal factors keep the gradients of a norm's outputs from cancelling.
                total = (values * torch.arange(1, len(values) + 1, device=device).cos()).sum()
                sampled = (
                    gradients.sampled(total, parameters, alone=True) if total.requires_grad else {}
                )
                kept = {k: v.cpu().clone() for k, v in model.named_buffers() if k in statistics}
            found.append((values.detach().cpu(), sampled, kept))
    (expected, wanted, before), (values, sampled, kept) = found
    gap = float((values - expected).norm() / expected.norm().clamp(min=1e-30))
    if not gap <= 2 * tolerance():
        return f"values that are off by {gap:.2%}"
    for name, value in before.items():
        if value.shape != kept[name].shape or not value.allclose(kept[name], tolerance()):
            return f"other values in the buffer {name!r}"
    return gradients.difference([wanted], [sampled], tolerance()) if wanted else ""


@contextlib.contextmanager
def _without_trace(model: nn.Module, device: torch.device, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(m, k, v, v.clone()) for m, _ in modes for k, v in m.named_buffers(recurse=False)]
    # A number beside a buffer may describe it, as the length of a rotary embedding does.
    numbers = [(m, {k: v for k, v in vars(m).items() if type(v) is int}) for m, *_ in buffers]
    with (
        RandomStreams(device, {}, {}).preserved(),
        Steady(),  # type: ignore[no-untyped-call]
        torch.autocast(device.type, enabled=False),  # Its rounding would hide faults.
    ):
        try:
            for module, _ in modes:
                module.training = training
            yield
        finally:
            for module, mode in modes:
                module.training = mode
            for module, own in numbers:
                vars(module).update(own)
            for module, name, buffer, values in buffers:
                buffer.data = values
                setattr(module, name, buffer)
