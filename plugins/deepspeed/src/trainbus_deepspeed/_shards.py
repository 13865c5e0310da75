"""Making sure that DeepSpeed's own files hold no code, since it unpickles them unchecked."""

import importlib
import pickle
from pathlib import Path

import torch

import trainbus as tb

# DeepSpeed saves objects of these classes, which only hold numbers.
_RECORDS = {
    "deepspeed.runtime.fp16.loss_scaler": ("DynamicLossScaler", "LossScaler"),
    "deepspeed.runtime.zero.config": ("ZeroStageEnum",),
    "deepspeed.utils.tensor_fragment": ("fragment_address",),
}


def check_shards(folder: Path) -> None:
    """Refuse a folder with anything but tensors and plain data. No tensor's values are read."""
    records = [
        getattr(importlib.import_module(module), name)
        for module, names in _RECORDS.items()
        for name in names
    ]
    with torch.serialization.safe_globals(records):
        for file in _pickles_in(folder):
            try:
                torch.load(file, map_location="meta", weights_only=True)
            except pickle.UnpicklingError as error:
                raise tb.ConfigurationError(
                    f"{file} holds a pickled object, and loading it could run code. Use a "
                    "checkpoint that trainbus wrote. If the object is your own, such as a module's "
                    "extra state, name its class in `torch.serialization.add_safe_globals`."
                ) from error


def _pickles_in(folder: Path) -> list[Path]:
    """Unlike `rglob`, this follows links to folders, as DeepSpeed does."""
    inner = [file for path in folder.iterdir() if path.is_dir() for file in _pickles_in(path)]
    return [*folder.glob("*.pt"), *inner]
