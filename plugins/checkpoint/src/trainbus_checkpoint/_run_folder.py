"""A run's folder of checkpoints: what is in it, and what to keep."""

import contextlib
import errno
import itertools
import math
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import trainbus as tb
from trainbus_checkpoint import _shard_folder

_NAME = re.compile(r"step-(\d+)\.ckpt")


def path_for(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}.ckpt"


def listing(folder: Path) -> dict[int, Path]:
    """Return the checkpoints by step, oldest first."""
    matches = [_NAME.fullmatch(path.name) for path in folder.iterdir()] if folder.is_dir() else []
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def ranked(scores: Mapping[int, float | None], mode: str) -> list[int]:
    """Return the steps that have a finite score, best first. In a tie the earlier step wins."""
    sign = 1 if mode == "min" else -1
    scored = [(sign * v, step) for step, v in scores.items() if v is not None and math.isfinite(v)]
    return [step for _, step in sorted(scored)]


def worth_keeping(scores: Mapping[int, float | None], mode: str, keep: int | None) -> set[int]:
    """Return the latest and the best `keep`. Places that no score fills go to the newest."""
    best = ranked(scores, mode)
    others = sorted(set(scores) - set(best), reverse=True)
    return {*(best + others)[:keep], max(scores)}


def set_aside(folder: Path, paths: Sequence[Path]) -> Path:
    names = (folder / f"set-aside-{number}" for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    aside.mkdir()
    for path in paths:
        for part in (path, *_shard_folder.belonging_to(path)):
            part.rename(aside / part.name)
    return aside


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from saving in the folder. The lock ends when this process does."""
    lock = folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = lock.open("w")
    except OSError as error:
        raise tb.ConfigurationError(
            f"Checkpoints cannot be written in {folder} ({error}). Choose another folder."
        ) from error
    with file:
        try:
            if sys.platform != "win32":
                os.lockf(file.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            # Any other error means that the file system has no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise tb.ConfigurationError(
                    f"Another process is saving checkpoints in {folder}. Wait for it, or choose "
                    "another folder."
                ) from error
        for scratch in folder.glob(f".step-*{_shard_folder.SCRATCH_SUFFIX}"):
            shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()
