"""Choosing the device to run on, and keeping an optimizer's state beside its parameters."""

from collections.abc import Iterable

import torch
from torch.optim import Optimizer

from trainbus._errors import ConfigurationError
from trainbus._state.transfer import move


def choose_device(wanted: str | torch.device) -> torch.device:
    """Return the device that `wanted` names, if this machine has it."""
    if wanted == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    advice = 'Use "auto", "cpu", or the name of a device that is there, such as "cuda:0".'
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise ConfigurationError(f"device={wanted!r} is not a device. {advice}") from error
    # torch has no module to ask about some types, such as "meta" and "xla".
    if device.type != "cpu" and hasattr(torch, device.type):
        backend = torch.get_device_module(device)
        if not backend.is_available() or (device.index or 0) >= backend.device_count():
            raise ConfigurationError(
                f"device={wanted!r} is not available on this machine. {advice}"
            )
    return device


def move_optimizer_states(optimizers: Iterable[Optimizer]) -> None:
    """Put each parameter's state on its device, where `load_state_dict` would put it."""
    for optimizer in optimizers:
        states = getattr(optimizer, "state", {})
        for group in optimizer.param_groups if states else ():
            counts_on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                state = states.get(parameter, {})
                for key, value in state.items():
                    if key != "step" or counts_on_device:
                        state[key] = move(value, parameter.device)
