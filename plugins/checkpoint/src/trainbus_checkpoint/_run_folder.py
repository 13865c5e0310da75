"""A run's folder of checkpoints: what is in it, and what to keep."""

import contextlib
import itertools
import math
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import trainbus as tb
from trainbus.locks import Lock
from trainbus.storage import Location
from trainbus_checkpoint import _shard_folder

_NAME = re.compile(r"step-(\d+)\.ckpt")


def path_for(folder: Location, step: int) -> Location:
    return folder / f"step-{step:08}.ckpt"


def listing(folder: Location) -> dict[int, Location]:
    """Return the checkpoints by step, oldest first."""
    if isinstance(folder, Path) and not folder.is_dir():
        return {}
    matches = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
    return {step: folder / name for step, name in sorted((int(m[1]), m[0]) for m in matches)}


def ranked(scores: Mapping[int, float | None], mode: str | None) -> list[int]:
    """Return the steps that have a finite score, best first. In a tie the earlier step wins."""
    if mode is None:
        return []
    sign = 1 if mode == "min" else -1
    scored = [(sign * v, step) for step, v in scores.items() if v is not None and math.isfinite(v)]
    return [step for _, step in sorted(scored)]


def set_aside(folder: Location, paths: Sequence[Location]) -> Location:
    names = (folder / f"set-aside-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    if isinstance(aside, Path):
        aside.mkdir()
    for path in paths:
        for part in (path, *_shard_folder.belonging_to(path)):
            part.rename(aside / part.name)  # type: ignore[arg-type]
    return aside


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[Lock]:
    """Keep others from saving in the folder, and clear away what a killed run has left."""
    try:
        lock = Lock(folder / ".lock", f"saving checkpoints in {folder}")
    except OSError as error:
        raise tb.ConfigurationError(
            f"Checkpoints cannot be written in {folder} ({error}). Choose another folder."
        ) from error
    try:
        if isinstance(folder, Path):
            for scratch in folder.glob(f".step-*{_shard_folder.SCRATCH_SUFFIX}"):
                shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
        else:
            _shard_folder.remove_unfinished(folder)
        yield lock
    finally:
        lock.release()
