"""Which rows a log or a tracker gets: the metrics, with the learning rates and the throughput."""

import abc
import collections
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

import trainbus as tb
from trainbus import options
from trainbus_report import hookspecs

PLACE = ("stage", "scope", "epoch", "step")
"""The fields that say where a row is from."""

_FLUSH_SECONDS = 1.0
_MOST_HELD_STEPS = 200

Row = Mapping[str, Any]


class RowWriter(abc.ABC):
    """Thins out the rows of `metrics_ready` on rank 0, and adds its own values to them."""

    hookspecs: object = hookspecs
    traits = tb.Traits(state_optional=True)

    def __init__(self, every: int, name: str) -> None:
        kind = type(self).__name__
        self.every: int = options.count(least=1).check(every, "every", of=kind)
        self.name: str = options.text(optional=True).check(name, "name", of=kind)
        self._writing: bool = False
        self._carried: dict[str, float] = {}  # These values are from rows that `every` left out.
        self._own: dict[int, dict[str, Any]] = {}  # Each step's rates and throughput wait here.
        self._rates: dict[str, float] = {}
        self._last: tuple[int, float] = (0, 0.0)  # The last such row had this step and time.
        self._due: float = 0.0
        self._validation: list[Row] = []  # These wait until their validation has ended well.
        self._fitting: bool = False
        self._trainer: Callable[[], tb.Trainer | None] = lambda: None

    @abc.abstractmethod
    def _flush(self) -> None:
        """Write what `_ready([], everything=True)` returns."""

    @abc.abstractmethod
    def metrics_ready(self, trainer: tb.Trainer, rows: Sequence[Row]) -> None:
        """Write what `_ready(rows)` returns."""

    def fork(self) -> None:  # noqa: B027
        """Take no part in trial runs."""

    def setup(self, trainer: tb.Trainer) -> None:
        self._writing, self._fitting = writes(trainer), trainer.stage == "train"
        self._trainer = weakref.ref(trainer)

    def fit_start(self, trainer: tb.Trainer) -> None:
        self._last = trainer.progress.step, time.monotonic()

    def after_optimizer_step(
        self, trainer: tb.Trainer, optimizer: Optimizer, optimizer_idx: int
    ) -> None:
        """Note the rates that were just used, before the schedulers change them."""
        if self._writing and (trainer.progress.step + 1) % self.every == 0:
            stem = "lr" if len(trainer.optimizers) == 1 else f"lr/optimizer{optimizer_idx}"
            groups = optimizer.param_groups
            for ending, group in zip(_endings(groups), groups, strict=True):
                if group.get("lr") is not None:
                    self._rates[stem + ending] = float(group["lr"])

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
            self._flush()
        speed = (progress.step - self._last[0]) / max(now - self._last[1], 1e-9)
        place = {"stage": "train", "scope": "step", "epoch": progress.epoch, "step": progress.step}
        self._own[progress.step] = {**place, "values": {**self._rates, "steps_per_second": speed}}
        self._rates, self._last = {}, (progress.step, now)

    def step_done(self, trainer: tb.Trainer) -> None:
        if self._validation:
            self.metrics_ready(trainer, [])

    def _settled(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Hold back a running validation's rows, and drop those of one that will run again."""
        if (trainer := self._trainer()) is None or not self._fitting:
            return rows
        rows, self._validation = [*self._validation, *rows], []
        if trainer.stage == "validate":
            self._validation = [row for row in rows if row["stage"] == "validate"]
        elif trainer.progress.unfinished in (None, "epoch_start"):
            return rows
        return [row for row in rows if row["stage"] != "validate"]

    def _ready(self, rows: Sequence[Row], *, everything: bool = False) -> list[Row]:
        """Return the rows to write now. `everything` adds those that still wait for metrics."""
        ready: list[Row] = []
        for row in self._settled(rows):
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
        return ready

    def _with_carried(self, row: Row) -> Row:
        """Add the values of rows that `every` left out, so that no metric is missing altogether."""
        carried, self._carried = self._carried, {}
        return {**row, "values": carried | row["values"]} if carried else row


def _endings(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return what tells each group's rate from the others: its name, or else its number."""
    if len(groups) == 1 and "name" not in groups[0]:
        return [""]
    names = [str(group.get("name", f"group{at}")) for at, group in enumerate(groups)]
    counts = collections.Counter(names)
    return [f"/{n}" if counts[n] == 1 else f"/{n}/group{at}" for at, n in enumerate(names)]


def writes(trainer: tb.Trainer) -> bool:
    """Return whether this process is the one that writes about the run."""
    return trainer.rank == 0 and not trainer.fast_dev_run


def flat(row: Row) -> dict[str, Any]:
    """Return the place and the values in one dict. A metric named like a place is renamed."""
    values: dict[str, Any] = row["values"]
    if not values.keys().isdisjoint(PLACE):
        values = {f"{k} (logged)" if k in PLACE else k: v for k, v in values.items()}
    return {name: row[name] for name in PLACE} | values
