"""Asking SLURM about this job."""

import os
import re
import subprocess
import time

import trainbus as tb

_DURATION = re.compile(r"(?:(?:(\d+)-)?(\d+):)?([0-5]?\d):([0-5]\d)")


def job_id() -> str | None:
    """The id of an array's last task stands for the whole array, so a task is named in full."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


def seconds_in(duration: str) -> int | None:
    """Read SLURM's `[[D-]HH:]MM:SS`."""
    if not (match := _DURATION.fullmatch(duration)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def seconds_left() -> float:
    """Older releases of SLURM do not set the variable."""
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
        return int(end) - time.time()
    if (job := job_id()) is None:
        raise tb.ConfigurationError(
            "TimeLimit() takes its time from SLURM, but this is not a SLURM job. Give a duration, "
            'as in TimeLimit("03:55:00").'
        )
    try:
        left = _run("squeue", "--noheader", f"--jobs={job}", "--format=%L")
    except OSError as error:
        left = str(error)
    seconds = float("inf") if left == "UNLIMITED" else seconds_in(left)
    if seconds is None:
        raise tb.ConfigurationError(
            f"TimeLimit() cannot tell when SLURM's job {job} ends: {left!r}. Give a duration."
        )
    return seconds


def requeue(job: str) -> None:
    _run("scontrol", "requeue", job)


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    except subprocess.TimeoutExpired as error:
        raise OSError(str(error)) from error
    if done.returncode:
        raise OSError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()
