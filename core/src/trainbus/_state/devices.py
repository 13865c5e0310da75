"""Choosing the device to run on."""

from collections.abc import Callable

import torch

from trainbus._errors import ConfigurationError


def choose_device(wanted: str | torch.device) -> torch.device:
    """Return the device that `wanted` names, if this machine has it."""
    present: dict[str, Callable[[], bool]] = {
        "cuda": torch.cuda.is_available,
        "mps": torch.backends.mps.is_available,
    }
    if wanted == "auto":
        return torch.device(next((kind for kind, there in present.items() if there()), "cpu"))
    advice = 'Use "auto", "cpu", or the name of a device that is there, such as "cuda:0".'
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise ConfigurationError(f"device={wanted!r} is not a device. {advice}") from error
    missing = device.type in present and not present[device.type]()
    if missing or (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()):
        raise ConfigurationError(f"device={wanted!r} is not available on this machine. {advice}")
    return device
