"""Stopping when a metric no longer improves."""

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import attrs

import trainbus as tb
from trainbus import options
from trainbus.inspection import is_at_limit, trains_by_steps


@attrs.define(eq=False)
class EarlyStopping:
    """Stops the fit after `patience` checks in a row without improvement.

    A check is each new epoch value of `monitor`, from a validation or a training epoch. A value
    that is only logged on steps is checked at each epoch's end. After a stop, a further fit begins
    afresh if it has other optimizers or other training data.

    Args:
        monitor: The metric's name.
        mode: Whether "min" or "max" is better. By default the metric's `higher_is_better` or its
            name says, and if neither does, that is an error.
        patience: The number of checks.
        min_delta: How much better than the best a value must be to count.
        name: The name under which the state is saved.
    """

    monitor: str = attrs.field(validator=options.text())
    mode: str | None = attrs.field(default=None, validator=options.choice("min", "max", None))
    patience: int = attrs.field(default=3, validator=options.count())
    min_delta: float = attrs.field(default=0.0, validator=options.number(least=0))
    name: str = attrs.field(
        default="early-stopping", kw_only=True, validator=options.text(optional=True)
    )

    best: float | None = attrs.field(default=None, init=False)
    _direction: str | None = attrs.field(default=None, init=False, repr=False)  # It is `best`'s.
    _waited: int = attrs.field(default=0, init=False, repr=False)
    _checked: bool = attrs.field(default=False, init=False, repr=False)
    _validated: bool = attrs.field(default=False, init=False, repr=False)
    _on_step: float | None = attrs.field(default=None, init=False, repr=False)
    _just_validated: bool = attrs.field(default=False, init=False, repr=False)
    _fitting: bool = attrs.field(default=False, init=False, repr=False)
    _earlier: list[object] | None = attrs.field(default=None, init=False, repr=False)
    """As a further fit begins, what the last one trained with. None in a fit that is resumed."""

    def __attrs_post_init__(self) -> None:
        options.warn_if_backwards(self.monitor, self.mode, of="EarlyStopping")

    def fork(self) -> None:
        """Take no part in trial runs."""

    def start_over(self) -> None:
        self.best, self._waited, self._checked, self._validated = None, 0, False, False
        self._on_step, self._direction, self._earlier = None, None, None

    def state_dict(self) -> dict[str, Any]:
        names = ("monitor", "best", "_waited", "_checked", "_validated", "_on_step")
        mode = self.mode or self._direction
        return {name.lstrip("_"): getattr(self, name) for name in names} | {"mode": mode}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.start_over()
        if state["monitor"] == self.monitor and self.mode in (None, state["mode"]):
            self.best, self._waited, self._direction = state["best"], state["waited"], state["mode"]
            self._checked, self._validated = state["checked"], state["validated"]
            self._on_step = state["on_step"]

    def setup(self, trainer: tb.Trainer) -> None:
        self._earlier = _trains_with(trainer)

    @tb.hookimpl(wrapper=True, optionalhook=True)
    def load_stage(self) -> Generator[None, Any, Any]:
        earlier = self._earlier
        result = yield
        self._earlier = earlier  # This state is the last fit's, and not this one's.
        return result

    def tune(self, trainer: tb.Trainer) -> None:
        earlier, self._earlier = self._earlier, None
        is_new = earlier is not None and [*map(id, earlier)] != [*map(id, _trains_with(trainer))]
        if is_new and self._is_out_of_patience():
            self.start_over()
        self._stop_if_due(trainer)  # A resume must know before `fit_start` that the run is over.

    def fit_start(self) -> None:
        self._fitting = True

    def teardown(self) -> None:
        self._fitting, self._earlier = False, None

    def metrics_ready(self, trainer: tb.Trainer, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            if not self._fitting or self.monitor not in row["values"]:
                continue
            declared = row.get("higher_is_better", {}).get(self.monitor)
            mode = self.mode or options.required_mode(self.monitor, declared, of="EarlyStopping")
            if mode != self._direction:
                self.best, self._waited, self._direction = None, 0, mode
            if row["scope"] == "epoch":
                self._checked = True
                self._check(trainer, row["values"][self.monitor])
            elif row["scope"] == "step":
                self._on_step = row["values"][self.monitor]

    def evaluation_end(self) -> None:
        self._validated |= self._fitting
        self._just_validated = self._fitting

    def step_done(self, trainer: tb.Trainer, epoch_done: bool) -> None:
        """At the very end of an epoch, or of a step that stands for one, look for a step value."""
        if self._checked or not (epoch_done or (self._just_validated and trains_by_steps(trainer))):
            return
        self._just_validated = False
        value, self._direction = trainer.broadcast((self._on_step, self._direction))
        if value is not None:
            self._check(trainer, value)
        elif (self._validated or not trainer.loaders.get("validate")) and not trainer.interrupted:
            raise options.not_logged(self.monitor, trainer.metrics, of="EarlyStopping")

    def fit_end(self, trainer: tb.Trainer) -> None:
        ran_out = is_at_limit(trainer) and trainer.progress.step
        if ran_out and not trainer.broadcast(self.monitor in trainer.metrics):
            raise options.not_logged(self.monitor, trainer.metrics, of="EarlyStopping")

    def _check(self, trainer: tb.Trainer, value: float) -> None:
        sign = 1 if self._direction == "min" else -1
        if math.isfinite(value) and (
            self.best is None or sign * (self.best - value) > self.min_delta
        ):
            self.best, self._waited = value, 0
        else:
            self._waited += 1
            self._stop_if_due(trainer)

    def _is_out_of_patience(self) -> bool:
        return self._waited >= max(self.patience, 1)

    def _stop_if_due(self, trainer: tb.Trainer) -> None:
        if self._is_out_of_patience():
            best = self.best if self.best is None else f"{self.best:.6g}"
            trainer.notify(
                f"Stopping early: {self.monitor!r} has not improved on {best} in "
                f"{self._waited} checks."
            )
            trainer.stop()


def _trains_with(trainer: tb.Trainer) -> list[object]:
    return [trainer.run_state.training.cursor.source, *trainer.optimizers]
