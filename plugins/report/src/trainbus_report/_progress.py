"""The `progress` plugin."""

import collections
import math
import os
import re
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs
from torch import nn

import trainbus as tb
from trainbus import options
from trainbus.inspection import printable
from trainbus_report import hookspecs
from trainbus_report._arrays import array_of
from trainbus_report._display import Bar, can_redraw, fitted, say, width
from trainbus_report._table import table
from trainbus_report._waiting import DataWait

_MOST_ELEMENTS = 12  # A larger vector or matrix gets one line of the last table.


@attrs.define(eq=False, kw_only=True, on_setattr=attrs.setters.NO_OP)  # Each batch sets a field.
class Progress:
    """Shows a run on standard error, from rank 0. The clock decides when to draw, not the step.

    Args:
        refresh_seconds: The time between redraws in a terminal or notebook.
        line_seconds: The time between plain lines, when output goes anywhere else.
    """

    name: ClassVar[str] = "progress"
    hookspecs: ClassVar[object] = hookspecs
    traits = tb.Traits(latest_metrics_only=True)

    refresh_seconds: float = attrs.field(default=0.2, validator=options.number(least=0))
    line_seconds: float = attrs.field(default=30.0, validator=options.number(least=0))

    _training: Bar | None = attrs.field(default=None, init=False, repr=False)
    _evaluation: Bar | None = attrs.field(default=None, init=False, repr=False)
    _shown: dict[str, float] = attrs.field(factory=dict, init=False, repr=False)
    _loss_name: str | None = attrs.field(default=None, init=False, repr=False)  # Steps log it.
    _loss: float | None = attrs.field(default=None, init=False, repr=False)
    _validation: dict[str, float] = attrs.field(factory=dict, init=False, repr=False)
    _reported: dict[str, float] = attrs.field(factory=dict, init=False, repr=False)
    _redraw: float = attrs.field(default=0.0, init=False, repr=False)
    _due: float = attrs.field(default=0.0, init=False, repr=False)  # A redraw or `_wait` is due.
    _wait: DataWait | None = attrs.field(default=None, init=False, repr=False)
    _began: dict[str, float] = attrs.field(factory=dict, init=False, repr=False)
    _evaluated: int = attrs.field(default=0, init=False, repr=False)

    def fork(self) -> "Progress":
        return attrs.evolve(self)

    def setup(self, trainer: tb.Trainer) -> None:
        self._shown, self._reported, self._loss, self._loss_name = {}, {}, None, None
        self._schedule_redraw(trainer)
        self._due = self._redraw

    def notice(self, trainer: tb.Trainer, message: str) -> None:
        if trainer.rank == 0:
            say(_shortened(message))

    def fit_start(self, trainer: tb.Trainer, model: nn.Module) -> None:
        if trainer.rank == 0:
            if not trainer.is_fork:
                say(_summary(trainer, model))
            if trainer.fast_dev_run and not trainer.is_fork:
                say("fast_dev_run is on, so this is one short epoch, and nothing is saved.")
            self._began["train"] = time.monotonic()
            step, total = trainer.progress.step, trainer.total_steps
            self._training = Bar(total, step, "step", keep=not trainer.is_fork)
            self._wait, self._due = DataWait(trainer), 0.0

    def step_done(self, trainer: tb.Trainer) -> None:
        if (now := time.monotonic()) >= self._due:
            if self._wait is not None and now >= self._wait.due:
                self._wait.check(trainer, now)
            if now >= self._redraw:
                self._draw(trainer)
            self._due = min(self._redraw, self._wait.due if self._wait else math.inf)

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def validate_in_fit(self, trainer: tb.Trainer) -> Generator[None, Any, Any]:
        self._validation = {}
        result = yield
        if (
            self._training
            and self._validation
            and trainer.progress.validated
            and not trainer.is_fork
        ):
            values = self._validation
            own = [name for name in values if name in self._shown or not array_of(name, values)[1]]
            own.sort(key=lambda name: (name not in self._shown, "loss" not in name))
            first = self._step_loss(trainer, values)
            label = f"{_epoch(trainer, over=False)}, step {trainer.progress.step}: "
            shown = _formatted(first | {name: values[name] for name in own})
            say(label + fitted(shown, width() - 1 - len(label)))
        return result

    def fit_end(self, trainer: tb.Trainer) -> None:
        self._note_loss(trainer)

    @tb.hookimpl(optionalhook=True)
    def replay_progress(self, trainer: tb.Trainer, done: int, total: int) -> None:
        if done == 1:
            self.evaluation_start()
        self._draw_side_bar(trainer, "finding the place in the data", done, total)
        if done == total:
            self.evaluation_end()

    def evaluation_start(self) -> None:
        self._evaluated, self._began["evaluation"] = 0, time.monotonic()

    def eval_batch_end(self, trainer: tb.Trainer) -> None:
        self._evaluated += 1
        if time.monotonic() >= self._redraw:
            self._draw_side_bar(trainer, trainer.stage or "", self._evaluated, None)

    def _draw_side_bar(self, trainer: tb.Trainer, label: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        elapsed = now - self._began["evaluation"]
        # Very short work gets no bar, because the bar would only flicker.
        if now >= self._redraw and elapsed >= self.refresh_seconds:
            if self._evaluation is None:
                self._evaluation = Bar(total or trainer.batches(label), 0, "batch", keep=False)
            self._evaluation.draw(label, done, (), elapsed)
            self._schedule_redraw(trainer)

    def evaluation_end(self) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    def metrics_ready(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            values = row["values"]
            self._reported.update(values)
            of_a_step = row["stage"] == "train" and row["scope"] == "step"
            for name in (*["loss"] * (of_a_step and "loss" in values), *row["prog_bar"]):
                self._shown[name] = values[name]
                if of_a_step and self._loss_name is None and "loss" in name:
                    self._loss_name = name
            if row["stage"] == "validate" and row["scope"] == "epoch":
                self._validation |= values

    @tb.hookimpl(wrapper=True, tryfirst=True)
    def teardown(
        self, trainer: tb.Trainer, error: BaseException | None
    ) -> Generator[None, Any, Any]:
        """End last, by when the other plugins know where their results are."""
        try:
            return (yield)
        finally:
            if trainer.rank == 0 and not trainer.is_fork:
                self._show_results(trainer, self._reported if error is None else {})

    @tb.hookimpl(specname="teardown")
    def close_bars(self, trainer: tb.Trainer) -> None:
        self.evaluation_end()
        if self._training is not None:
            try:
                self._draw(trainer, over=True)
            finally:
                self._training.close()
                self._training = self._wait = None

    def _show_results(self, trainer: tb.Trainer, values: Mapping[str, float]) -> None:
        places = [
            (f"{label}:", _shortened(place))
            for locations in hookspecs.of(trainer).output_locations()
            for label, place in locations.items()
        ]
        for line in (
            *table([("metric", "value"), *_rows(values)] if values else []),
            *table(places),
        ):
            say(line)

    def _draw(self, trainer: tb.Trainer, *, over: bool = False) -> None:
        if self._training is not None:
            # Reading the metrics would wait for an accelerator. They are reported once a second.
            latest = trainer.metrics if over or trainer.device.type == "cpu" else {}
            self._shown |= {name: latest[name] for name in self._shown if name in latest}
            label = "trial run" if trainer.is_fork else _epoch(trainer, over=over)
            values = self._step_loss(trainer, self._shown) | self._shown
            elapsed = time.monotonic() - self._began["train"]
            self._training.draw(label, trainer.progress.step, _formatted(values), elapsed)
        self._schedule_redraw(trainer)

    def _step_loss(self, trainer: tb.Trainer, beside: Mapping[str, float]) -> dict[str, float]:
        """Return the loss that the steps log and show, or else the one that they return."""
        if self._loss_name is not None:
            return {self._loss_name: self._shown[self._loss_name]}
        self._note_loss(trainer)
        name = "step loss" if "loss" in beside else "loss"
        return {} if self._loss is None else {name: self._loss}

    def _note_loss(self, trainer: tb.Trainer) -> None:
        if (
            hasattr(trainer.hook, "latest_loss")
            and (loss := trainer.hook.latest_loss()) is not None
        ):
            self._loss = loss

    def _schedule_redraw(self, trainer: tb.Trainer) -> None:
        pause = self.refresh_seconds if can_redraw() else self.line_seconds
        self._redraw = time.monotonic() + pause if trainer.rank == 0 else math.inf


def _epoch(trainer: tb.Trainer, *, over: bool) -> str:
    epoch = trainer.progress.epoch + (not over or trainer.progress.batch_idx > 0)
    last = None if trainer.fast_dev_run else trainer.max_epochs
    return f"epoch {epoch}/{last}" if last else f"epoch {epoch}"


def _formatted(values: Mapping[str, float]) -> list[str]:
    return [f"{printable(name)}={value:.4g}" for name, value in values.items()]


def _rows(values: Mapping[str, float]) -> list[tuple[str, object]]:
    arrays = {name: array_of(name, values)[0] for name in values}
    sizes = collections.Counter(arrays.values())
    rows: dict[str, object] = {}
    for name, array in arrays.items():
        large = sizes[array] > _MOST_ELEMENTS
        rows[array if large else name] = f"{sizes[array]:,} values" if large else values[name]
    return list(rows.items())


def _shortened(text: object) -> str:
    """Leave the working directory out of the paths in `text`."""
    try:
        folder = f"{Path.cwd()}{os.sep}"
    except OSError:  # It has been removed.
        return str(text)
    return re.sub(rf"(?<!\S){re.escape(folder)}", "", str(text))


def _summary(trainer: tb.Trainer, model: nn.Module) -> str:
    parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    total = sum(p.numel() for p in parameters)
    trainable = sum(p.numel() for p in parameters if p.requires_grad)
    parts = [f"{total:,} parameters" + (f" ({trainable:,} trainable)" if trainable < total else "")]
    if in_eval_mode := sum(not module.training for module in model.modules()):
        parts.append(f"{in_eval_mode} submodules in eval mode")
    ranks = f" x {trainer.world_size} ranks" if trainer.world_size > 1 else ""
    listed = (name for name, each in trainer.plugins.items() if not tb.Traits.of(each).essential)
    return (
        f"{type(model).__name__}: {', '.join(parts)}, on {trainer.device}{ranks}. "
        f"Plugins: {', '.join(listed)}."
    )
