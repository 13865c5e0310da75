"""The weights in a checkpoint: which are fit to save, and loading them without a trainer."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from torch import nn

import trainbus as tb
from trainbus import inspection, nested, options, weights
from trainbus.storage import Location, locate
from trainbus_checkpoint import _dtensors, _files, _frozen, _restoring, _run_folder, _shard_folder


def load_weights(
    model: nn.Module, source: str | os.PathLike[str] | Location, *, best: bool = True
) -> Location:
    """Load a checkpoint's weights into `model`, and return the file's path or URL.

    They are the weights that validation used, so the average if there was one.

    Args:
        model: The model, built as it was in the run.
        source: A checkpoint or a run's folder, as a path or a URL.
        best: Whether a folder gives its best checkpoint by the run's `monitor`. With False, or if
            the run had no monitor, it gives the latest.
    """
    given = locate(source, "source", of="load_weights")
    options.flag().check(best, "best", of="load_weights")
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise tb.ConfigurationError(
            "DeepSpeed holds this model's parameters in shards of its own, which loading would "
            "not reach. Build a new model, and load the weights into that."
        )
    return load_into(model, *find(given, best=best))


def load_into(model: nn.Module, path: Location, contents: Mapping[str, Any]) -> Location:
    saved, missing = weights_in(path, contents, model)
    resized = contents["state"].get("resized", [])
    # A module may hold on to its extra state, which must not depend on the mapped file.
    saved.update({k: nested.copied(v) for k, v in saved.items() if k.endswith("_extra_state")})
    try:
        saved = _frozen.completed(saved, missing, model)
        weights.load(inspection.uncompiled(model), _dtensors.shard_weights(saved, model), resized)
    except tb.ConfigurationError as error:
        raise tb.ConfigurationError(f"{path} cannot be loaded. {error}") from error
    return path


def find(given: Location, *, best: bool) -> tuple[Location, dict[str, Any]]:
    """Return the path and the contents of a checkpoint, or of a folder's best or latest."""
    path, contents = None, None
    if not given.is_dir():
        path = given
    elif best:
        path = _best_in(given)
    if path is None:
        path, contents = _restoring.newest_whole(given, mapped=True)
    if path is None:
        raise tb.ConfigurationError(f"There is no checkpoint in {given}. Check the path.")
    return path, contents or _files.read(path, mapped=True)


def weights_in(
    path: Location, contents: Mapping[str, Any], model: nn.Module | None
) -> tuple[Any, Mapping[str, str]]:
    """Return the weights that validation used, and the fingerprints of those left out."""
    part = "state" if contents["evaluated"] is None else "evaluated"
    encoded = contents["state"]["model"] if part == "state" else contents["evaluated"]
    with _shard_folder.on_disk(path, contents) as folder:
        saved = _dtensors.read(encoded, folder, model)
    return saved, _frozen.left_out(contents, part)


def _best_in(folder: Location) -> Location | None:
    files = _run_folder.listing(folder)
    for path in reversed(files.values()):
        with contextlib.suppress(_files.DamagedError):
            latest = _files.read(path, lazy=True)
            break
    else:
        return None
    monitor, mode = latest["monitor"], latest["mode"]
    if monitor is None:
        return None
    scores = _restoring.scores_in(folder, monitor, latest.get("kept", {}).get("scores"))
    if mode is None and any(score is not None for score in scores.values()):
        raise tb.ConfigurationError(
            f"The run in {folder} did not know whether a higher or a lower {monitor!r} is better. "
            "Resume it with `mode`, or name a file."
        )
    order = _run_folder.ranked(scores, mode)
    if order and not _has_score(files[order[0]], monitor, scores[order[0]]):
        order = _run_folder.ranked(_restoring.scores_in(folder, monitor), mode)
    return files[order[0]] if order else None


def _has_score(path: Location, monitor: str, score: float | None) -> bool:
    """Return whether the file is still the one that the latest checkpoint remembers."""
    with contextlib.suppress(tb.ConfigurationError):
        contents = _files.read(path, lazy=True)
        return (contents["monitor"], contents["score"]) == (monitor, score)
    return False
