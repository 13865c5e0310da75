"""What the three logs share: which rows there are, and keeping them right across a resume."""

import abc
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

import trainbus as tb
from trainbus import options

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
        path = Path(options.path().check(directory, "directory", of=kind)).expanduser().absolute()
        self.path: Path = path if suffix in (None, path.suffix) else path / f"metrics{suffix}"
        self.every: int = options.count(least=1).check(every, "every", of=kind)
        self.name: str = options.text(optional=True).check(name, "name", of=kind)
        self._writing: bool = False
        self._is_open: bool = False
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
        if not self.path.exists():
            return None
        return self.path.rename(unused_name(self.path))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def fork(self) -> None:  # noqa: B027
        """Take no part in trial runs."""

    def start_over(self) -> None:
        self._mark, self._identity, self._is_ours, self._carried = None, None, False, {}

    def state_dict(self) -> dict[str, Any]:
        if self._is_open:
            self._write([], everything=True)
            self._mark = self._sync_to_disk()
            self._identity = self._identify()
        return {"mark": self._mark, "identity": self._identity, "carried": dict(self._carried)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._mark, self._identity = state["mark"], state["identity"]
        self._carried = dict(state["carried"])
        if self._is_open:
            self._close()
            self._open(self._mark)

    def setup(self, trainer: tb.Trainer) -> None:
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
        if trainer.progress.step or trainer.progress.epoch:
            foreign = self._identity is not None and self._identity != self._identify()
        else:
            foreign = not self._is_ours
        if foreign:
            self._mark = None
            if moved := self._set_aside():
                trainer.notify(f"Another run's log is now {moved}.")
        self._begin(self._mark)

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
            self._write([], everything=True)
        speed = (progress.step - self._last[0]) / max(now - self._last[1], 1e-9)
        place = {"stage": "train", "scope": "step", "epoch": progress.epoch, "step": progress.step}
        self._own[progress.step] = {**place, "values": {**self._rates, "steps_per_second": speed}}
        self._rates, self._last = {}, (progress.step, now)

    def metrics_ready(self, trainer: tb.Trainer, rows: Sequence[Row]) -> None:
        if trainer.rank != 0 or trainer.fast_dev_run:
            return
        if not self._is_open:
            self._begin(None)
        self._write(rows)
        if trainer.stage is None:
            self.teardown()

    def teardown(self) -> None:
        if self._is_open:
            try:
                self.state_dict()
            finally:
                self._is_open = False
                self._close()

    def _begin(self, mark: Any) -> None:
        self._is_ours |= not self.path.exists()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._open(mark)
        self._is_open = True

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
            self._append(ready)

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
