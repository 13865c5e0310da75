"""What the three logs share: which rows there are, and keeping them right across a resume."""

import abc
import contextlib
import csv
import itertools
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

import trainbus as tb
from trainbus import options
from trainbus.locks import Lock
from trainbus.storage import Location, locate
from trainbus_report._mirror import Mirror

PLACE = ("stage", "scope", "epoch", "step")
"""The fields that say where a row is from."""

_FLUSH_SECONDS = 1.0
_MOST_HELD_STEPS = 200

Row = Mapping[str, Any]


class Log(abc.ABC):
    """Writes `metrics_ready` rows from rank 0, adding learning rates and throughput."""

    traits = tb.Traits(state_optional=True)

    def __init__(
        self, directory: str | os.PathLike[str], suffix: str | None, every: int, name: str
    ) -> None:
        """`suffix` is that of the log's file, or None if the log is a whole folder."""
        kind = type(self).__name__
        path = locate(directory, "directory", of=kind).absolute()
        self.path: Location = path if suffix in (None, path.suffix) else path / f"metrics{suffix}"
        self._is_folder: bool = suffix is None
        self._local: Path = Path()  # While the log is open, this is `path` or its mirror on disk.
        self._mirror: Mirror | None = None
        self._lock: Lock | None = None
        self._held: contextlib.ExitStack = contextlib.ExitStack()
        self._trainer: Callable[[], tb.Trainer | None] = lambda: None
        self.every: int = options.count(least=1).check(every, "every", of=kind)
        self.name: str = options.text(optional=True).check(name, "name", of=kind)
        self._writing: bool = False
        self._is_open: bool = False
        self._has_rows: bool = False
        self._is_ours: bool = False  # It is true if this object created the file.
        self._mark: Any = None  # This much of the file belongs to this run.
        self._identity: str | None = None
        self._carried: dict[str, float] = {}  # These values are from rows that `every` left out.
        self._own: dict[int, dict[str, Any]] = {}  # Each step's rates and throughput wait here.
        self._rates: dict[str, float] = {}
        self._last: tuple[int, float] = (0, 0.0)  # The last such row had this step and time.
        self._due: float = 0.0

    @abc.abstractmethod
    def _open(self, mark: Any) -> None:
        """Get ready to append, after cutting off what follows `mark`, unless that is None."""

    @abc.abstractmethod
    def _append(self, rows: Sequence[Row]) -> None:
        """Write the rows, and hand them to the operating system."""

    @abc.abstractmethod
    def _sync_to_disk(self) -> Any:
        """Put everything on disk, and return a mark of how much there is."""

    @abc.abstractmethod
    def _identify(self) -> str | None:
        """Return something from the log's beginning that tells it from another run's."""

    def _close(self) -> None:  # noqa: B027 (most logs hold nothing open)
        """Close any files that the log holds open."""

    def _set_aside(self) -> Path | None:
        """Move an earlier run's log out of the way, and return where it went."""
        if not self._local.exists():
            return None
        return self._local.rename(unused_name(self._local))

    def _belongs(self, name: str) -> bool:
        """Return whether a file of the folder is this log, an earlier one, or rows cut off it."""
        stem, suffix = re.escape(self.path.stem), re.escape(self.path.suffix)
        return re.fullmatch(rf"{stem}(\.\d+|\.cut)?{suffix}", name) is not None

    def _is_missing(self) -> bool:
        """Return whether someone has removed or emptied the open log."""
        return not self._local.exists() or (self._has_rows and not self._local.stat().st_size)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def fork(self) -> None:  # noqa: B027
        """Take no part in trial runs."""

    def start_over(self) -> None:
        self._mark, self._identity, self._is_ours, self._carried = None, None, False, {}

    def state_dict(self) -> dict[str, Any]:
        if self._is_open:
            self._mark = None  # If this fails, a resume keeps whatever rows there are.
            with self._saving_before_failure():
                self._write([], everything=True)
                self._check_files()
                mark, self._identity = self._sync_to_disk(), self._identify()
                self._upload(wait=True)
                self._mark = mark
        return {"mark": self._mark, "identity": self._identity, "carried": dict(self._carried)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._mark, self._identity = state["mark"], state["identity"]
        self._carried = dict(state["carried"])
        if self._is_open:
            self._close()
            self._begin(self._mark)

    def setup(self, trainer: tb.Trainer) -> None:
        self._trainer = weakref.ref(trainer)
        self._writing = trainer.rank == 0 and not trainer.fast_dev_run
        for name, other in trainer.plugins.items():
            if other is not self and type(other) is type(self) and other.path == self.path:
                raise tb.ConfigurationError(
                    f"{self.name!r} and {name!r} both write {self.path}. Keep one."
                )

    def fit_start(self, trainer: tb.Trainer) -> None:
        self._last = trainer.progress.step, time.monotonic()
        if not self._writing:
            return
        if self._is_open:
            self.teardown()
        self._claim()
        resumed = trainer.progress.step or trainer.progress.epoch
        try:
            if resumed:
                foreign = self._identity is not None and self._identity != self._identify()
            else:
                foreign = not self._is_ours
            if not foreign:
                self._begin(self._mark)
                return
        except (ValueError, csv.Error, IsADirectoryError):
            pass  # The log is damaged, which must not stop the run from resuming.
        self._mark = None
        if moved := self._set_aside():
            folder = self.path if self._is_folder else self.path.parent
            whose = "Another run's log, or a damaged one," if resumed else "Another run's log"
            trainer.notify(f"{whose} is now {folder / moved.name}.")
        self._begin(None)

    def after_optimizer_step(
        self, trainer: tb.Trainer, optimizer: Optimizer, optimizer_idx: int
    ) -> None:
        """Note the rates that were just used, before the schedulers change them."""
        if self._writing and (trainer.progress.step + 1) % self.every == 0:
            stem = "lr" if len(trainer.optimizers) == 1 else f"lr/optimizer{optimizer_idx}"
            groups = optimizer.param_groups
            for number, group in enumerate(groups):
                if group.get("lr") is not None:
                    name = stem if len(groups) == 1 else f"{stem}/group{number}"
                    self._rates[name] = float(group["lr"])

    def window_end(self, trainer: tb.Trainer, applied: bool) -> None:
        progress, now = trainer.progress, time.monotonic()
        if not (self._writing and applied) or progress.step % self.every:
            return
        # On an accelerator, reading the metrics waits. While they keep coming, rates go with them.
        waits = trainer.device.type != "cpu" and len(self._own) * self.every < _MOST_HELD_STEPS
        if now >= self._due and not waits:
            self._due = now + _FLUSH_SECONDS
            # Reading the metrics delivers earlier steps' values before their rates are written.
            _ = trainer.metrics
            with self._saving_before_failure():
                self._write([], everything=True)
        speed = (progress.step - self._last[0]) / max(now - self._last[1], 1e-9)
        place = {"stage": "train", "scope": "step", "epoch": progress.epoch, "step": progress.step}
        self._own[progress.step] = {**place, "values": {**self._rates, "steps_per_second": speed}}
        self._rates, self._last = {}, (progress.step, now)

    def metrics_ready(self, trainer: tb.Trainer, rows: Sequence[Row]) -> None:
        if trainer.rank != 0 or trainer.fast_dev_run:
            return
        try:
            if not self._is_open:
                self._claim()
                self._begin(None)
            self._write(rows)
        finally:
            if trainer.stage is None:
                self.teardown()

    def teardown(self) -> None:
        with self._held:
            if self._is_open:
                try:
                    self.state_dict()
                finally:
                    self._is_open = False
                    self._close()

    def _claim(self) -> None:
        """Lock the log, and fetch it if it is at a URL."""
        self._held.close()
        folder = self.path if self._is_folder else self.path.parent
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
        name = "events" if self._is_folder else self.path.name
        self._lock = Lock(folder / f".{name}.lock", f"writing the log {self.path}")
        self._held.callback(self._lock.release)
        if not isinstance(folder, Path):
            self._mirror = Mirror(folder, self._belongs)
            self._held.callback(setattr, self, "_mirror", None)
            self._held.callback(self._mirror.close)
            folder = self._mirror.folder
        self._local = folder if self._is_folder else folder / self.path.name

    def _begin(self, mark: Any) -> None:
        self._is_ours |= not (self._identify() if self._is_folder else self._local.exists())
        self._open(mark)
        self._is_open, self._has_rows = True, False

    def _check_files(self) -> None:
        """Make sure that the log is still this run's own, and that it is there."""
        if self._mirror is None and self._lock is not None:
            self._lock.check()
        if self._is_missing():
            self._close()
            self._begin(None)
            if trainer := self._trainer():
                trainer.notify(f"The log {self.path} was removed, so it starts again.")

    def _upload(self, *, wait: bool) -> None:
        if self._mirror is not None and self._lock is not None:
            self._mirror.upload(self._lock.check, wait=wait)

    @contextlib.contextmanager
    def _saving_before_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (trainer := self._trainer()) is None:
                raise
            trainer.interrupt(error)

    def _write(self, rows: Sequence[Row], *, everything: bool = False) -> None:
        ready: list[Row] = []
        for row in rows:
            per_step = row["stage"] == "train" and row["scope"] == "step"
            if per_step and row["step"] % self.every:
                self._carried |= row["values"]
                continue
            while self._own and next(iter(self._own)) < row["step"] + (not per_step):
                ready.append(self._with_carried(self._own.pop(next(iter(self._own)))))
            own = self._own.pop(row["step"], None) if per_step else None
            ready.append(row if own is None else {**row, "values": own["values"] | row["values"]})
            if per_step:
                ready[-1] = self._with_carried(ready[-1])
        if everything:
            ready += map(self._with_carried, self._own.values())
            self._own.clear()
        if ready:
            self._check_files()
            self._append(ready)
            self._has_rows = True
            self._upload(wait=False)

    def _with_carried(self, row: Row) -> Row:
        """Add the values of rows that `every` left out, so that no metric is missing altogether."""
        carried, self._carried = self._carried, {}
        return {**row, "values": carried | row["values"]} if carried else row


def unused_name(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def removed_rows_file(path: Path) -> Path:
    """Return where the rows go that a resume takes off the log."""
    return path.with_name(f"{path.stem}.cut{path.suffix}")


def flat(row: Row) -> dict[str, Any]:
    """Return the place and the values in one dict. A metric named like a place is renamed."""
    values = {f"{k} (logged)" if k in PLACE else k: v for k, v in row["values"].items()}
    return {name: row[name] for name in PLACE} | values


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())
