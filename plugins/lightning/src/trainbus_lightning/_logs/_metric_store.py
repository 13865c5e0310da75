"""Logged values under Lightning's names. The `metrics` plugin adds up the epochs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import trainbus as tb
from trainbus_lightning._errors import refusal


@attrs.frozen
class Label:
    """Says what a value is called and where it goes. `key` adds any `_step` or `_epoch`."""

    name: str
    key: str
    logger: bool = True
    prog_bar: bool = False
    loader: int | None = None
    dtype: torch.dtype = torch.float32


@attrs.define(eq=False)
class Series:
    """Tracks one name that one hook logs. Without `on_step` or `on_epoch`, that label is None."""

    hook: str
    name: str
    step: Label | None
    epoch: Label | None
    reduce_fx: str = "mean"
    prog_bar: bool = False
    sync: bool = False
    metric: Any = None
    needs_batch_size: bool = False
    latest: float | Tensor | None = None
    unreduced: bool = False
    """If true, it was logged outside a batch, and the `metrics` plugin has yet to report it."""

    def name_for(self, side: str) -> str:
        return self.name + side if self.step and self.epoch else self.name


@attrs.define(eq=False)
class Scope:
    """Holds what one training epoch or one evaluation has logged."""

    training: bool
    in_batches: bool = False
    series: dict[tuple[str, str, int | None], Series] = attrs.Factory(dict)
    labels: dict[str, Label] = attrs.Factory(dict)
    """These are the epoch values' labels, by the `metrics` plugin's keys."""
    totals: dict[Label, float] = attrs.Factory(dict)


@attrs.define(eq=False)
class MetricDicts:
    """These are the trainer's `callback_metrics`, `logged_metrics` and `progress_bar_metrics`."""

    callback: dict[str, Tensor] = attrs.Factory(dict)
    logged: dict[str, Tensor] = attrs.Factory(dict)
    bar: dict[str, float] = attrs.Factory(dict)


class MetricStore:
    """Keeps logged values as numbers, and makes tensors of them only when they are read."""

    def __init__(self, device: torch.device) -> None:
        self.scope: Scope | None = None
        self.loader: int | None = None
        """This is the running loader's index, if an evaluation has several."""
        self.checked_calls: dict[tuple[Any, ...], Series] = {}
        """This maps arguments of `log` that Lightning has checked to their series."""
        self.sent: dict[tuple[str, str], Series] = {}
        """This finds a series again by its hook and name, when its value has come round."""
        self.last_checked: Series | None = None
        self.batch: Any = None
        self.batch_size: int | None = None
        self.cut = False
        """Whether the step has a pass, and not the whole batch."""
        self._passes: dict[Series, tuple[Any, float]] = {}
        self._device, self._dicts = device, MetricDicts()

    def begin_batch(self, batch: Any) -> None:
        assert self.scope is not None
        self.scope.in_batches, self.batch, self.batch_size, self.cut = True, batch, None, False
        self._passes.clear()

    def begin_step(self, batch: Any, *, cut: bool) -> None:
        if batch is not self.batch:
            self.batch, self.batch_size = batch, None
        self.cut = cut

    def with_other_passes(self, series: Series, value: Any, size: float, window: Any) -> Any:
        """Return the value of the window's last batch, from those of the passes with its rows."""
        share = 1.0
        if window is not None and window.passes:
            shares = window.passes[window.evaluating].shares
            share = shares.get(max(max(one.shares) for one in window.passes), 0) / sum(
                shares.values()
            )
        so_far, weight = self._passes.get(series, (None, 0))
        if not share * size:
            return series.latest
        if series.reduce_fx == "mean":
            value = (value * share * size + (so_far * weight if weight else 0)) / (
                weight + share * size
            )
        elif series.reduce_fx == "sum":
            value = value * share + (so_far if weight else 0)
        elif weight:
            value = (min if series.reduce_fx == "min" else max)(value, so_far)
        self._passes[series] = value, weight + share * size
        return value

    def state_dict(self) -> dict[str, Any]:
        """A callback may ask for a value that was logged before a resume."""
        labels = {} if self.scope is None else self.scope.labels
        own = {key: attrs.astuple(label) for key, label in labels.items()}
        return {"dicts": attrs.asdict(self.read()), "labels": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._dicts = MetricDicts(**state["dicts"])
        labels = {key: Label(*fields) for key, fields in state["labels"].items()}
        self.scope = Scope(training=True, labels=labels)

    def enter(self, scope: Scope | None) -> None:
        """Make `scope` the one that is logged to, after saving the last scope's values."""
        self.read()
        self.scope, self.loader = scope, None
        self.checked_calls.clear()

    def switch_loader(self, index: int) -> None:
        if index != self.loader:
            self.read()
            self.loader = index
            self.checked_calls.clear()

    def end_batches(self, *, already_read: bool = False) -> None:
        """Save the last step's values unless they were read already, and turn to epoch values."""
        assert self.scope is not None
        if not already_read:
            self.read()
        self.scope.in_batches, self.loader, self.batch = False, None, None
        self.checked_calls.clear()

    def restart_scope(self) -> None:
        assert self.scope is not None
        for series in self.scope.series.values():
            if series.metric is not None and series.epoch is None:
                series.metric.reset()  # The `metrics` plugin resets the others.
        self.enter(Scope(self.scope.training))

    def add_epoch_values(self, rows: Sequence[Mapping[str, Any]], engine: tb.Trainer) -> None:
        """Keep the epoch values that the `metrics` plugin reports."""
        scope = self.scope
        for row in rows:
            if row["scope"] == "step" or scope is None:
                continue
            if engine.world_size > 1:  # A rank may have had no batch in which to log a name.
                for labels in engine.all_gather(scope.labels):
                    scope.labels = labels | scope.labels
            for key, value in row["values"].items():
                scope.totals[scope.labels.get(key) or Label(key, key)] = value
            for series in scope.series.values():
                series.unreduced = False

    def read(self) -> MetricDicts:
        dicts, scope = self._dicts, self.scope
        for label, value in self.values().items():
            tensor = self._tensor(label, value)
            if scope is not None and (scope.training or not scope.in_batches):
                dicts.callback[label.name] = dicts.callback[label.key] = tensor
            if label.logger:
                dicts.logged[label.key] = tensor
            if label.prog_bar:
                dicts.bar[label.key] = tensor.item()
        return dicts

    def values(self) -> dict[Label, float | Tensor]:
        """Return the step values while batches run, and otherwise the epoch values."""
        if (scope := self.scope) is None:
            return {}
        if scope.in_batches:
            return {
                s.step: s.latest
                for s in scope.series.values()
                if s.step and s.latest is not None and s.step.loader == self.loader
            }
        values: dict[Label, Any] = dict(scope.totals)
        for series in scope.series.values():
            if series.unreduced and series.epoch:
                metric = series.metric
                values[series.epoch] = series.latest if metric is None else metric.compute()
        return values

    def row(self, labels: Iterable[Label] | None = None) -> dict[str, float]:
        """Return the present values that are meant for loggers, rounded as Lightning holds them."""
        values = self.values()
        chosen = [label for label in (values if labels is None else labels) if label.logger]
        return {label.key: self._tensor(label, values[label]).item() for label in chosen}

    def _tensor(self, label: Label, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(label.dtype)
        if not isinstance(value, (int, float)):
            raise refusal(
                f"The metric {label.name!r} gives {value!r:.80}. It must give one number."
            )
        return torch.tensor(value, dtype=label.dtype, device=self._device)
