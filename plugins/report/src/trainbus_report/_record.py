"""The `run-record` plugin."""

import copy
import datetime
import json
import os
import secrets
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, ClassVar

import torch

import trainbus as tb
from trainbus import options
from trainbus.files import replacing
from trainbus.locks import Lock
from trainbus.settings import without_credentials
from trainbus.storage import Location, locate, unused_name
from trainbus_report import _origin, hookspecs
from trainbus_report._best import monitored_modes, update_best
from trainbus_report._record_file import FILE, FORMAT, read_record
from trainbus_report._rows import Row, writes
from trainbus_report._settings import flat_settings, plain, raw_settings, settings_of, status_of

_HYPERPARAMETERS = options.Rule(lambda v: isinstance(v, Mapping), "a dict", optional=True)
_STEP_SECONDS = 10.0  # Inside an epoch the record is brought up to date this often.
_WRITING_SHARE = 0.02  # However short the epochs are, writing takes no more of the run's time.


class RunRecord:
    """Keeps `run.json` in `directory`: what the run was set up with, and how it went.

    Args:
        directory: The run's folder, as a path or a URL.
        hyperparameters: Values to record besides the model's own. The trackers get them too.
    """

    name: ClassVar[str] = "run-record"
    folder_rank: ClassVar[int] = 0
    hookspecs: ClassVar[object] = hookspecs
    traits = tb.Traits(unique=True, state_optional=True)

    def __init__(
        self, directory: str | os.PathLike[str], *, hyperparameters: Mapping[str, Any] | None = None
    ) -> None:
        self.directory: Location = locate(directory, "directory", of="RunRecord").absolute()
        _HYPERPARAMETERS.check(hyperparameters, "hyperparameters", of="RunRecord")
        self.hyperparameters: dict[str, Any] = dict(hyperparameters or {})
        self._file: Location = self.directory / FILE
        self._id: str | None = None
        self._best: dict[str, dict[str, Any]] = {}
        self._modes: dict[str, str] = {}
        self._record: dict[str, Any] | None = None  # It is set while this run writes the file.
        self._lock: Lock | None = None
        self._git: dict[str, Any] | None = None
        self._written = self._write_seconds = 0.0

    def fork(self) -> None:
        """Take no part in trial runs."""

    def start_over(self) -> None:
        self._id, self._best = None, {}

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id, "best": copy.deepcopy(self._best)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._id, self._best = state["id"], copy.deepcopy(dict(state["best"]))

    def extra_hyperparameters(self) -> Mapping[str, Any]:
        return self.hyperparameters

    def output_locations(self) -> dict[str, Location]:
        return {} if self._id is None else {self.name: self._file}

    def setup(self, trainer: tb.Trainer, stage: str) -> None:
        self._record = None
        if not writes(trainer):
            return
        self._lock = Lock(self.directory / f".{FILE}.lock", f"writing {self._file}")
        self._modes, self._git = monitored_modes(trainer), _origin.git()
        # A fit leaves a record that is there alone until it knows whether it resumes that run.
        if stage != "fit" or not self._file.exists():
            self._begin(trainer, stage, self._read(trainer))

    def fit_start(self, trainer: tb.Trainer) -> None:
        if not writes(trainer):
            return
        earlier = None if self._record is not None else self._read(trainer)
        resumed = trainer.progress.step or trainer.progress.epoch
        if earlier is not None and (
            earlier["id"] != self._id or (_has_fit(earlier) and not resumed)
        ):
            self._set_aside(trainer, "Another run's record")
            earlier = None
        if earlier is None and self._record is None:
            self._id = None
        # A best value says nothing once the script has changed which way is better.
        self._best = {
            k: v for k, v in self._best.items() if self._modes.get(k, v["mode"]) == v["mode"]
        }
        self._begin(trainer, "fit", earlier)

    def metrics_ready(self, trainer: tb.Trainer, rows: Sequence[Row]) -> None:
        if (record := self._record) is None:
            return
        start, pause = record["starts"][-1], _STEP_SECONDS
        for row in rows:
            start["metrics"].update(row["values"])
            if row["scope"] == "epoch":
                pause = 0.0
                if start["stage"] == "fit":
                    update_best(self._best, row, self._modes)
        if time.monotonic() >= self._written + max(pause, self._write_seconds / _WRITING_SHARE):
            self._write(trainer)

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def teardown(
        self, trainer: tb.Trainer, error: BaseException | None
    ) -> Generator[None, Any, Any]:
        """End the record last, by when the other plugins know where their results are."""
        try:
            return (yield)
        finally:
            try:
                self._end(trainer, error)
            finally:
                lock, self._lock, self._record = self._lock, None, None
                if lock is not None:
                    lock.release()

    def _read(self, trainer: tb.Trainer) -> dict[str, Any] | None:
        try:
            return _cleaned(read_record(self._file)) if self._file.exists() else None
        except tb.ConfigurationError:  # That must not stop the run from resuming.
            self._set_aside(trainer, "A record that cannot be read")
            return None

    def _begin(self, trainer: tb.Trainer, stage: str, earlier: dict[str, Any] | None) -> None:
        now = settings_of(trainer)
        record = earlier or {"format": FORMAT, "id": self._id or secrets.token_hex(8)}
        self._id = record["id"]
        start = {
            "stage": stage,
            "status": "running",
            "started": _now(),
            "first_step": trainer.progress.step,
            "command": _origin.command(raw_settings(trainer)),
            "git": self._git,
            "device": _describe(trainer.device),
            "ranks": trainer.world_size,
            "metrics": {},
        }
        for other in record.get("starts", ()):
            if other["status"] == "running":  # The lock was free, so its process is gone.
                other["status"] = "killed"
        if earlier is not None and stage == "fit":
            now["seed"] = earlier["seed"]  # A resume goes on with the saved random streams.
            before, after = flat_settings(earlier), flat_settings(now)
            start["changed"] = {
                name: [before.get(name), after.get(name)]
                for name in before | after
                if before.get(name) != after.get(name)
            }
        if earlier is None or stage == "fit":
            record |= {"status": "running", **now}
            record |= {name: start[name] for name in ("command", "git", "device", "ranks")}
            for name, empty in {
                "step": 0,
                "epoch": 0,
                "final": {},
                "best": {},
                "outputs": {},
            }.items():
                record.setdefault(name, empty)
            record["versions"] = _origin.versions()
        if stage == "fit":
            start["metrics"] = dict(trainer.metrics)
        record["starts"] = [*record.get("starts", ()), start]
        self._record = record
        self._write(trainer, durable=True)

    def _end(self, trainer: tb.Trainer, error: BaseException | None) -> None:
        if (record := self._record) is None:
            return
        start = record["starts"][-1]
        start |= {"status": status_of(trainer, start["stage"], error), "ended": _now()}
        if start["status"] == "failed":
            text = f"{type(error).__name__}: {error}"
            start["error"] = without_credentials(text, beside=raw_settings(trainer))
        for locations in hookspecs.of(trainer).output_locations():
            record["outputs"] |= without_credentials(plain(locations))
        self._write(trainer, durable=True)

    def _write(self, trainer: tb.Trainer, *, durable: bool = False) -> None:
        record, began = self._record, time.monotonic()
        assert record is not None
        assert self._lock is not None
        start = record["starts"][-1]
        start["metrics"] = {name: plain(value) for name, value in start["metrics"].items()}
        fitted = _has_fit(record)
        if start["stage"] == "fit":
            if record["step"] != trainer.progress.step:  # A test's results are of earlier weights.
                record["final"] = {}
            record |= {"step": trainer.progress.step, "epoch": trainer.progress.epoch}
            record["best"], start["last_step"] = self._best, trainer.progress.step
        if start["stage"] == "fit" or not fitted:
            record["status"] = start["status"]
        if start["stage"] != "validate" or not fitted:  # It must not replace the fit's own values.
            record["final"] |= start["metrics"]
        data = (json.dumps(record, indent=1, allow_nan=False) + "\n").encode()
        self._lock.check()
        with replacing(self._file, durable=durable, locked=True) as file:
            file.write(data)
        self._written = time.monotonic()
        if not durable:
            self._write_seconds = self._written - began

    def _set_aside(self, trainer: tb.Trainer, what: str) -> None:
        target: Any = unused_name(self._file)
        self._file.rename(target)
        trainer.notify(f"{what} is now {target}.")


def _cleaned(record: dict[str, Any]) -> dict[str, Any]:
    """Take out the credentials that an earlier release has let through."""
    given = {name: record[name] for name in ("hyperparameters", "plugins")}
    for part in (record, *record["starts"]):
        for name in part.keys() & {*given, "command", "changed", "error"}:
            part[name] = without_credentials(part[name], beside=given)
    return record


def _has_fit(record: Mapping[str, Any]) -> bool:
    return any(start["stage"] == "fit" for start in record["starts"])


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def _describe(device: torch.device) -> str:
    return (
        f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    )
