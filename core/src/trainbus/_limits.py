"""Checks of the trainer's arguments."""

from collections.abc import Callable
from numbers import Integral

import torch

from trainbus._errors import ConfigurationError

LEAST = {
    "max_epochs": 0,
    "max_steps": 0,
    "validate_every": 1,
    "limit_train_batches": 1,
    "limit_val_batches": 0,
}


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigurationError(
            f"{name}={value!r} is not allowed. Give a whole number, {least} or more, or leave "
            "it out."
        )


def check_limits(trainer: object) -> None:
    for name, least in LEAST.items():
        if (value := getattr(trainer, name)) is not None:
            check_count(name, value, least=least)
    if not isinstance(quick := getattr(trainer, "fast_dev_run"), bool):  # noqa: B009
        check_count("fast_dev_run", quick, least=0)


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
