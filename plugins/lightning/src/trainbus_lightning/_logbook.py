"""Logged values under Lightning's names. The `metrics` plugin adds up the epochs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

import trainbus as tb

if TYPE_CHECKING:
    from trainbus_lightning._session import Session


@attrs.frozen
class Label:
    """What a value is called, and where it goes. `key` is `name` with any `_step` or `_epoch`."""

    name: str
    key: str
    logger: bool = True
    prog_bar: bool = False
    loader: int | None = None
    dtype: torch.dtype = torch.float32


@attrs.define(eq=False)
class Series:
    """One name, as one hook logs it for one loader. A label is None if that side is off."""

    hook: str
    name: str
    step: Label | None
    epoch: Label | None
    reduce_fx: str
    prog_bar: bool
    sync: bool
    metric: Any = None
    weighs: bool = False
    """Whether it is a mean over samples, and so needs each batch's size."""
    latest: float | Tensor | None = None
    unreduced: bool = False
    """Whether it was logged outside a batch, and the `metrics` plugin has yet to report it."""


@attrs.define(eq=False)
class Scope:
    """A training epoch or an evaluation."""

    training: bool
    in_batches: bool = False
    series: dict[tuple[str, str, int | None], Series] = attrs.Factory(dict)
    labels: dict[str, Label] = attrs.Factory(dict)
    """The epoch values' labels, by the `metrics` plugin's keys."""
    totals: dict[Label, float] = attrs.Factory(dict)


@attrs.define(eq=False)
class Views:
    """`callback_metrics`, `logged_metrics` and `progress_bar_metrics`."""

    callback: dict[str, Tensor] = attrs.Factory(dict)
    logged: dict[str, Tensor] = attrs.Factory(dict)
    bar: dict[str, float] = attrs.Factory(dict)


class Logbook:
    """Tensors are made of the values only when somebody reads them."""

    def __init__(self, session: "Session") -> None:
        self.scope: Scope | None = None
        self.loader: int | None = None
        """The running loader's index, if an evaluation has several."""
        self.known: dict[tuple[Any, ...], Series] = {}
        """The series by the arguments of `log`, once Lightning has checked those."""
        self.batch: Any = None
        self.batch_size: int | None = None
        self._session, self._views = session, Views()

    def clear(self) -> None:
        self._views = Views()

    def enter(self, scope: Scope | None) -> None:
        """Make `scope` the one that is logged to, and keep what the last one shows."""
        self.read()
        self.scope, self.loader = scope, None
        self.known.clear()

    def switch_loader(self, index: int) -> None:
        if index != self.loader:
            self.read()
            self.loader = index
            self.known.clear()

    def end_batches(self, *, seen: bool = False) -> None:
        """Turn to epoch values. `seen`: the step values have been read since the last batch."""
        assert self.scope is not None
        if not seen:
            self.read()
        self.scope.in_batches, self.loader, self.batch = False, None, None
        self.known.clear()

    def start_afresh(self) -> None:
        """End the scope, and begin another like it."""
        assert self.scope is not None
        for series in self.scope.series.values():
            if series.metric is not None and series.epoch is None:
                series.metric.reset()  # the `metrics` plugin resets the others
        self.enter(Scope(self.scope.training))

    def take(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Keep the epoch values that the `metrics` plugin reports."""
        scope, engine = self.scope, self._session.engine
        for row in rows:
            if row["scope"] == "step" or scope is None:
                continue
            if engine.world_size > 1:  # a rank may have had no batch in which to log a name
                for labels in engine.all_gather(scope.labels):
                    scope.labels = labels | scope.labels
            for key, value in row["values"].items():
                scope.totals[scope.labels.get(key) or Label(key, key)] = value
            for series in scope.series.values():
                series.unreduced = False

    def read(self) -> Views:
        views, scope = self._views, self.scope
        for label, value in self.values().items():
            tensor = self._tensor(label, value)
            if scope is not None and (scope.training or not scope.in_batches):
                views.callback[label.name] = views.callback[label.key] = tensor
            if label.logger:
                views.logged[label.key] = tensor
            if label.prog_bar:
                views.bar[label.key] = tensor.item()
        return views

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

    def write(self, metrics: Mapping[str, Any] | None = None, step: int | None = None) -> None:
        """Hand `metrics`, by default the present values, to the loggers."""
        loggers, counters = self._session.trainer.loggers, self._session.counters
        if not loggers or not (row := self.row() if metrics is None else dict(metrics)):
            return
        if step is None and "step" in row:
            step = int(row.pop("step"))
        elif step is None:
            step = counters.windows
            row.setdefault("epoch", counters.epoch)
        for logger in loggers:
            logger.log_metrics(metrics=row, step=step)
            logger.save()

    def _tensor(self, label: Label, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(label.dtype)
        if not isinstance(value, (int, float)):
            raise tb.ConfigurationError(
                f"The metric {label.name!r} gives {value!r:.80}. It must give one number."
            )
        return torch.tensor(value, dtype=label.dtype, device=self._session.engine.device)
