"""Deciding what a fit resumes from, and what the folder then holds."""

import warnings
from collections.abc import Mapping
from typing import Any

import trainbus as tb
from trainbus.storage import Location
from trainbus_checkpoint import _files, _run_folder


def choose(
    trainer: tb.Trainer, folder: Location, resume: bool | Location, *, overwrite: bool
) -> tuple[Location | None, dict[str, Any] | None]:
    """Return the checkpoint to resume from and its contents, if there is one."""
    if resume is True:
        found = newest_whole(folder, repair=True)
        if found[0] is None:
            trainer.notify(f"There is no checkpoint in {folder}, so the run starts afresh.")
        return found
    path, contents = None, None
    if not isinstance(resume, bool):
        path, contents = newest_whole(resume) if resume.is_dir() else (resume, _files.read(resume))
        if path is None:
            raise tb.ConfigurationError(
                f"There is no checkpoint in {resume}. Check the path, or use resume=True, which "
                "starts afresh when there is none."
            )
    ours = path is not None and path.resolve().parent == folder.resolve()
    if _run_folder.listing(folder) and not ours and not overwrite:
        raise tb.ConfigurationError(
            f"{folder} holds another run's checkpoints. Pass resume=True to continue that run, "
            "choose another folder, or pass overwrite=True to replace them."
        )
    return path, contents


def newest_whole(
    folder: Location, *, repair: bool = False, mapped: bool = False
) -> tuple[Location | None, dict[str, Any] | None]:
    """Return the newest undamaged checkpoint. `repair` renames the damaged ones after it."""
    damaged: dict[Location, Exception] = {}
    for path in reversed(_run_folder.listing(folder).values()):
        try:
            contents = _files.read(path, mapped=mapped)
        except _files.DamagedError as error:
            damaged[path] = error
            continue
        for bad, why in damaged.items():
            warnings.warn(f"{why} Falling back on {path.name}.", stacklevel=2)
            if repair:
                mark_damaged(bad)
        return path, contents
    if damaged:
        raise _files.DamagedError(
            f"Every checkpoint in {folder} is damaged. Restore one from a backup, or move them "
            "away to start afresh."
        ) from next(iter(damaged.values()))
    return None, None


def mark_damaged(path: Location) -> None:
    path.replace(path.with_suffix(".damaged"))  # type: ignore[arg-type]


def scores_in(
    folder: Location, monitor: str | None, known: Mapping[int, float | None] | None = None
) -> dict[int, float | None]:
    """Return the score of each readable checkpoint. The others are never removed.

    Of the files whose scores are `known`, none is opened.
    """
    scores = {}
    for step, path in _run_folder.listing(folder).items():
        if known and step in known:
            scores[step] = known[step]
            continue
        try:
            contents = _files.read(path, lazy=True)
        except tb.ConfigurationError as error:
            warnings.warn(f"{error} It may have been the best, and is left out.", stacklevel=2)
            continue
        if contents["monitor"] == monitor or contents["score"] is None:
            scores[step] = contents["score"]
    return scores
