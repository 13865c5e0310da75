"""SLURM's requeueing: on a signal, save a checkpoint and have the job started again from it."""

import logging
import os
import re
import signal
import subprocess
from pathlib import Path
from typing import Any

import attrs

from trainbus import storage
from trainbus_lightning._bridge._signals import Listener
from trainbus_lightning._checkpoints._files import CheckpointFiles

_FILE = re.compile(r"hpc_ckpt_(\d+)\.ckpt")


def in_batch_job() -> bool:
    """As in Lightning, a job that is named like an interactive shell does not count."""
    interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return "SLURM_NTASKS" in os.environ and not interactive


def latest_checkpoint(folder: str) -> str | None:
    """Return the path of the checkpoint that the latest requeueing saved, if there is one."""
    number = _latest_number(folder)
    return None if number is None else _path(folder, number)


def next_checkpoint(folder: Any) -> str:
    return _path(os.fspath(folder), (_latest_number(folder) or 0) + 1)


def _path(folder: str, number: int) -> str:
    return f"{folder.removesuffix('/')}/hpc_ckpt_{number}.ckpt"


def _latest_number(folder: Any) -> int | None:
    place = storage.locate(folder, "default_root_dir")
    entries = [] if isinstance(place, Path) and not place.is_dir() else place.iterdir()
    matches = (_FILE.fullmatch(entry.name) for entry in entries)
    return max((int(match[1]) for match in matches if match), default=None)


@attrs.define(eq=False, slots=False)
class Requeue(Listener):
    """`environment` is the cluster environment from `plugins=`, or None."""

    environment: Any
    files: CheckpointFiles

    def save_if_requested(self, trainer: Any) -> None:
        """Every rank calls this at the same place, because the signal reaches each at another."""
        strategy = trainer.strategy
        if not strategy.reduce_boolean_decision(self.received, all=False):
            return
        path = next_checkpoint(trainer.default_root_dir) if trainer.is_global_zero else None
        trainer.save_checkpoint(strategy.broadcast(path))
        for logger in trainer.loggers:
            logger.save()
        self.files.wait()
        self.received = False
        if trainer.is_global_zero:
            _requeue(path)

    def number(self) -> int | None:
        if self.environment is None:
            # torchrun does not pass the signal on to its ranks.
            by_srun = in_batch_job() and "TORCHELASTIC_RUN_ID" not in os.environ
            return signal.SIGUSR1 if by_srun else None
        requeues = getattr(self.environment, "auto_requeue", False)
        return self.environment.requeue_signal if requeues else None


def _requeue(path: str | None) -> None:
    # The id of an array's last task stands for the whole array, so a task is named in full.
    names = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
    in_array = all(name in os.environ for name in names)
    job = "_".join(os.environ.get(name, "") for name in (names if in_array else ["SLURM_JOB_ID"]))
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        # Training goes on, because the job may yet finish in the time that it has left.
        logging.getLogger("trainbus").error(
            "%s is saved, but SLURM's job %r was not requeued: %s Submit it again.",
            path,
            job,
            error,
        )
