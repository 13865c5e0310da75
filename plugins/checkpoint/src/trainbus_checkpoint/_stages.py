"""A script's finished fits, which a resume passes over, and the files that hold their ends."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

import trainbus as tb
from trainbus.inspection import uncompiled
from trainbus.storage import Location
from trainbus_checkpoint import _files, _packing, _run_folder, _shard_folder

Stage = dict[str, Any]
"""A finished fit: its limits, and the counters, metrics and global random states at its end."""

FOLDER = "stages"
_KEPT = 8  # A loop of many fits must not fill the disk.

# Each stage may have a trainer of its own, so the model is what the stages of a script share.
_finished: weakref.WeakKeyDictionary[nn.Module, dict[str, list[Stage]]] = (
    weakref.WeakKeyDictionary()
)


def finished_by(model: nn.Module, folder: Location) -> list[Stage]:
    """Return the list of the fits that this process has finished, or passed over."""
    return _finished.setdefault(uncompiled(model), {}).setdefault(str(folder.resolve()), [])


def limits_of(trainer: tb.Trainer) -> list[float | None]:
    given = trainer.max_epochs, trainer.max_steps
    return [None if limit is None else float(limit) for limit in given]


def ending(trainer: tb.Trainer, limits: list[float | None], best: int | None) -> Stage:
    """Describe the fit that is ending. With `load_best`, `best` is the step that it ends with."""
    states = trainer.run_state.streams(val=False, deeply=False).capture()
    return {
        "limits": limits,
        "step": trainer.progress.step,
        "epoch": trainer.progress.epoch,
        "best": best,
        "kept": False,
        "needed": False,
        "metrics": dict(trainer.metrics),
        "random": {name: state for name, state in states.items() if "." not in name},
    }


def resume(
    trainer: tb.Trainer,
    stages: list[Stage],
    path: Location,
    contents: Mapping[str, Any],
    options: Mapping[str, bool],
) -> Location | None:
    """Load what this fit is to begin with, given the latest checkpoint and the finished `stages`.

    If the fit is passed over, return any file whose weights it ended with under `load_best`.
    """
    saved, step = contents.get("stages", []), contents["state"]["progress"]["step"]
    if len(stages) < len(saved) and _is_passed_over(trainer, len(stages), contents):
        return _pass_over(trainer, stages, saved[len(stages)], path.parent, options)
    with _resuming(path):
        state = _packing.unpack(trainer, path, contents)
        if len(stages) > len(saved) and step == stages[-1]["step"]:
            trainer.hook.load_stage(state, options, passed_over=False)
        else:
            stages[:] = saved
            trainer.hook.load_trainer_state(state, options, trainer.current_hook)
            if trainer.broadcast(_was_left(limits_of(trainer), path, contents)):
                trainer.stop()
    trainer.notify(f"Resuming from {path}, at step {trainer.progress.step}.")
    return None


def _pass_over(
    trainer: tb.Trainer,
    stages: list[Stage],
    stage: Stage,
    folder: Location,
    options: Mapping[str, bool],
) -> Location | None:
    """Leave the model, the counters and the random streams as a finished fit left them."""
    path, run = path_for(folder, stage["step"]), trainer.run_state
    if kept := trainer.broadcast(path.exists()):
        with _resuming(path):
            state = _packing.unpack(trainer, path, _files.read(path))
            trainer.hook.load_stage(state, options, passed_over=True)
    elif all(earlier["needed"] for earlier in stages):
        warnings.warn(
            "The weights with which the first fits ended are not kept, so between those fits the "
            f"script sees others. Only the last {_KEPT} are kept, unless you give keep=None.",
            stacklevel=2,
        )
    run.progress.step, run.progress.epoch, run.passed_over = stage["step"], stage["epoch"], True
    run.training.metrics = {**stage["metrics"], **(run.training.metrics if kept else {})}
    run.streams().restore(stage["random"])
    stages.append({**stage, "kept": False})  # They may still have to be copied to a new folder.
    trainer.notify(f"Fit number {len(stages)} has ended at step {stage['step']}. Passing over it.")
    return path_for(folder, stage["best"]) if kept and stage["best"] is not None else None


@contextlib.contextmanager
def _resuming(path: Location) -> Iterator[None]:
    try:
        yield
    except tb.ConfigurationError as error:
        raise tb.ConfigurationError(f"{path} cannot be resumed. {error}") from error


def _is_passed_over(trainer: tb.Trainer, number: int, contents: Mapping[str, Any]) -> bool:
    """Return whether this fit is the finished stage `number`, and not one to carry the run on."""
    limits, stage = limits_of(trainer), contents["stages"][number]
    if limits == stage["limits"]:
        return True
    saved = contents["state"]["progress"]
    places = saved["epoch"] + bool(saved["batch_idx"]), saved["step"]
    if all(limit is None or limit >= place for limit, place in zip(limits, places, strict=True)):
        return False
    raise tb.ConfigurationError(
        f"The folder's run has gone on from its fit number {number + 1}, which had "
        f"{_described(stage['limits'])}, and this fit has {_described(limits)}. Give the same "
        f"limits, or branch off in a new folder, with `resume=` a file of `{FOLDER}/`."
    )


def _was_left(limits: list[float | None], path: Location, contents: Mapping[str, Any]) -> bool:
    """Return whether the fit had stopped at this file, and the script had begun its next one."""
    step, earlier = contents["state"]["progress"]["step"], contents.get("stages", ())
    if contents.get("limits") != limits or step in _steps(earlier):
        return False
    return path_for(path.parent, step).exists()


def _described(limits: Sequence[float | None]) -> str:
    named = zip(("max_epochs", "max_steps"), limits, strict=True)
    return " and ".join(f"{name}={limit:.15g}" for name, limit in named if limit is not None)


def path_for(folder: Location, step: int) -> Location:
    """`folder` is a run's, or is that run's folder of stages. A run may have that name too."""
    inside = folder.name == FOLDER and _run_folder.listing(folder.parent)
    return _run_folder.path_for(folder if inside else folder / FOLDER, step)


def keep_end(
    trainer: tb.Trainer,
    stages: Sequence[Stage],
    folder: Location,
    latest: Location | None,
    *,
    every: bool,
    other_data: bool,
) -> None:
    """Copy the last stage's files to where no later save replaces or removes them.

    If the next fit has `other_data`, those weights may have chosen it, and they stay for good.
    """
    if not stages or stages[-1]["kept"]:
        return
    stages[-1]["kept"] = True
    stages[-1]["needed"] |= other_data and not trainer.run_state.passed_over
    for step in _steps(stages[-1:]) - _steps(stages[:-1]) if trainer.rank == 0 else ():
        source, target = _run_folder.path_for(folder, step), path_for(folder, step)
        if latest is not None and trainer.run_state.passed_over:
            source = path_for(latest.parent, step)
        if source.exists() and source.resolve() != target.resolve():
            _files.copy(source, target)
    kept = _steps([*stages[-_KEPT:], *(stage for stage in stages if every or stage["needed"])])
    for step, path in _run_folder.listing(folder / FOLDER).items() if trainer.rank == 0 else ():
        if step not in kept and step < stages[-1]["step"]:
            path.unlink()
            _shard_folder.remove(path)


def _steps(stages: Sequence[Stage]) -> set[int]:
    return {stage[key] for stage in stages for key in ("step", "best") if stage[key] is not None}
