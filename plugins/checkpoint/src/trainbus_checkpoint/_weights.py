"""The weights in a checkpoint: which are fit to save, and loading them without a trainer."""

import contextlib
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import trainbus as tb
from trainbus import inspection, options
from trainbus_checkpoint import _dtensors, _files, _restoring, _run_folder, _shard_folder


def load_weights(model: nn.Module, source: str | os.PathLike[str], *, best: bool = True) -> Path:
    """Load a checkpoint's weights into `model`, and return the file's path.

    From a folder it takes the best by the run's `monitor`; with `best=False`, or if the run had
    no monitor, the latest. They are the weights that validation used, so the average if there
    was one.
    """
    options.path().check(source, "source", of="load_weights")
    options.flag().check(best, "best", of="load_weights")
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise tb.ConfigurationError(
            "DeepSpeed holds this model's parameters in shards of its own, which loading would "
            "not reach. Build a new model, and load the weights into that."
        )
    path, weights = read_weights(source, model, best=best)
    original = inspection.uncompiled(model)
    live = original.state_dict()
    misfits = sorted(live.keys() ^ weights.keys()) or [
        key
        for key, value in live.items()
        if _shape(key, value) not in (None, _shape(key, weights[key]))
    ]
    if misfits:
        raise tb.ConfigurationError(
            f"{path} does not fit this model: they differ in the names or shapes of "
            f"{', '.join(misfits[:5])}. Build the model as it was when the file was saved."
        )
    original.load_state_dict(_dtensors.shard_weights(weights, model))
    return path


def read_weights(
    source: str | os.PathLike[str], model: nn.Module | None, *, best: bool
) -> tuple[Path, Any]:
    given = Path(source).expanduser()
    path, contents = None, None
    if not given.is_dir():
        path = given
    elif best:
        path = _best_in(given)
    if path is None:
        path, contents = _restoring.newest_whole(given)
    if path is None:
        raise tb.ConfigurationError(f"There is no checkpoint in {given}. Check the path.")
    contents = contents or _files.read(path)
    encoded = contents["evaluated"] or contents["state"]["model"]
    return path, _dtensors.read(encoded, _shard_folder.folder_of(path, contents), model)


def _shape(key: str, value: object) -> object:
    sized = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return getattr(value, "shape", None) if sized and not key.endswith("_extra_state") else None


def _best_in(folder: Path) -> Path | None:
    files = _run_folder.listing(folder)
    for path in reversed(files.values()):
        with contextlib.suppress(_files.DamagedError):
            latest = _files.read(path, lazy=True)
            order = _run_folder.ranked(
                _restoring.scores_in(folder, latest["monitor"]), latest["mode"]
            )
            return files[order[0]] if order else None
    return None


def not_finite(model: nn.Module) -> set[str]:
    """Return the names of the model's tensors that hold a NaN or an infinity."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {
        name
        for name, tensor in tensors
        if not (nn.parameter.is_lazy(tensor) or tensor.is_sparse)
        and tensor.is_floating_point()
        and not inspection.local_shard(tensor).isfinite().all()
    }
