"""Logging images, figures and texts to whichever logs can show them, or else to files."""

import importlib
import io
import itertools
import math
import urllib.parse
import warnings
from typing import Any

import numpy as np
import torch

import trainbus as tb
from trainbus import options
from trainbus.files import replacing
from trainbus.storage import Location, run_folder
from trainbus_report import hookspecs
from trainbus_report._rows import writes

_CHANNELS = (1, 3, 4)
_GAP = 2


def log_media(trainer: tb.Trainer, name: str, value: Any) -> None:
    """Log `value` at the current step to TensorBoard, MLflow and W&B, whichever are active.

    With none of them, it goes to `media/NAME/` in the folder of the run's log or checkpoints.

    Args:
        trainer: The trainer, which in a `trainbus.Module` is `self.trainer`.
        name: The name to show it under.
        value: A string, a matplotlib figure, a PIL image, a tensor of channels by height by
            width, or a numpy array of height by width by channels. A grey image needs no channel.
            Whole numbers run from 0 to 255, and floats from 0 to 1. A batch or a list of images
            becomes one grid, and a list of strings one text.
    """
    options.text().check(name, "name", of="log_media")
    if trainer.is_fork or not writes(trainer):
        return
    if hasattr(trainer.hook, "media_ready") and trainer.listeners("media_ready"):
        hookspecs.of(trainer).media_ready(name, _media(name, value), trainer.progress.step)
    elif (folder := run_folder(trainer)) is not None:
        _write(folder / "media", name, _media(name, value), trainer.progress.step)
    else:
        warnings.warn(
            f"No plugin takes media, so {name!r} is dropped. Add a log, as in "
            'CSVLog("runs/a"), or TensorBoard, MLflow or WandB.',
            stacklevel=2,
        )


def _write(folder: Location, name: str, media: Any, step: int) -> None:
    """No file is replaced, and a step that a resume runs again leaves no second one."""
    if isinstance(media, str):
        data, suffix = media.encode(errors="backslashreplace"), "txt"
    else:
        importlib.import_module("PIL.Image").fromarray(media).save(png := io.BytesIO(), "png")
        data, suffix = png.getvalue(), "png"
    safe = "".join(c if c.isalnum() else urllib.parse.quote(c).replace(".", "%2E") for c in name)
    for number in itertools.count():
        ending = f".{number}.{suffix}" if number else f".{suffix}"
        file = folder / safe.replace("/", "%2F") / f"step-{step:08}{ending}"
        if not file.exists():
            with replacing(file) as opened:
                opened.write(data)
        elif file.read_bytes() != data:
            continue
        return


def _media(name: str, value: Any) -> Any:
    listed = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) == 4
    items = list(value) if listed and len(value) else [value]
    if all(isinstance(item, str) for item in items):
        return "\n\n".join(items)
    images = [_pixels(name, item) for item in items]
    return images[0] if len(images) == 1 else _grid(images)


def _grid(images: list[Any]) -> Any:
    height, width = (max(image.shape[axis] for image in images) + _GAP for axis in (0, 1))
    columns = math.ceil(math.sqrt(len(images)))
    rows = math.ceil(len(images) / columns)
    grid = np.full((rows * height - _GAP, columns * width - _GAP, 3), 255, np.uint8)
    for at, image in enumerate(images):
        top, left = at // columns * height, at % columns * width
        grid[top : top + image.shape[0], left : left + image.shape[1]] = image
    return grid


def _pixels(name: str, value: Any) -> Any:
    if hasattr(value, "savefig"):
        value.savefig(png := io.BytesIO(), format="png")
        value = importlib.import_module("PIL.Image").open(png)
    if hasattr(value, "getbands"):
        value = np.array(value.convert("RGB"))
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
            "an image with 1, 3 or 4 channels (first in a tensor, and last in an array), or a "
            "batch of such images."
        )
    top = 1 if image.is_floating_point() or image.dtype == torch.bool else 255
    scaled = (image[..., :3].float() * (255 / top)).round().expand(-1, -1, 3)
    if not torch.equal(clipped := scaled.nan_to_num().clamp(0, 255), scaled):
        warnings.warn(
            f"The image {name!r} has values outside 0 to {top}, which are clipped. Undo any "
            "normalization before `log_media`.",
            stacklevel=2,
        )
    return clipped.to(torch.uint8).contiguous().numpy()
