"""Logging an image, a figure or a text to whichever logs can show one."""

import importlib
import io
import warnings
from typing import Any

import torch

import trainbus as tb
from trainbus import options
from trainbus_report import hookspecs
from trainbus_report._rows import writes

_CHANNELS = (1, 3, 4)


def log_media(trainer: tb.Trainer, name: str, value: Any) -> None:
    """Log `value` at the current step to TensorBoard, MLflow and W&B, whichever are active.

    Args:
        trainer: The trainer, which in a `trainbus.Module` is `self.trainer`.
        name: The name to show it under.
        value: A string, a matplotlib figure, a PIL image, a tensor of channels by height by
            width, or a numpy array of height by width by channels. A grey image needs no channel.
            Whole numbers run from 0 to 255, and floats from 0 to 1.
    """
    options.text().check(name, "name", of="log_media")
    if trainer.is_fork or not writes(trainer):
        return
    if not (hasattr(trainer.hook, "media_ready") and trainer.listeners("media_ready")):
        warnings.warn(
            f"No plugin takes media, so {name!r} is dropped. Add TensorBoard, MLflow or WandB.",
            stacklevel=2,
        )
        return
    media = value if isinstance(value, str) else _pixels(name, value)
    hookspecs.of(trainer).media_ready(name, media, trainer.progress.step)


def _pixels(name: str, value: Any) -> Any:
    if hasattr(value, "savefig"):
        value.savefig(png := io.BytesIO(), format="png")
        value = importlib.import_module("PIL.Image").open(png)
    if hasattr(value, "getbands"):
        value = importlib.import_module("numpy").array(value.convert("RGB"))
    if isinstance(value, torch.Tensor):
        image = value.detach().cpu()
        image = image.movedim(0, 2) if image.ndim == 3 else image
    elif hasattr(value, "__array_interface__"):
        image = torch.from_numpy(value.copy())
    else:
        image = torch.empty(0)
    image = image[..., None] if image.ndim == 2 else image
    if image.ndim != 3 or image.shape[2] not in _CHANNELS or not image.numel():
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise tb.ConfigurationError(
            f"log_media({name!r}) got a {type(value).__name__}{shape}. Give a string, a figure, "
            "or one image with 1, 3 or 4 channels: first in a tensor, and last in an array."
        )
    top = 1 if image.is_floating_point() or image.dtype == torch.bool else 255
    scaled = (image[..., :3].float() * (255 / top)).round().expand(-1, -1, 3)
    if not torch.equal(clipped := scaled.nan_to_num().clamp(0, 255), scaled):
        warnings.warn(
            f"The image {name!r} has values outside 0 to {top}, which are clipped. Undo any "
            "normalization before `log_media`.",
            stacklevel=3,
        )
    return clipped.to(torch.uint8).contiguous().numpy()
