"""Logged values wait here, and are read from the device in bulk."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import trainbus as tb
from trainbus_metrics import _objects
from trainbus_metrics._series import Series, combine, leaves, refusal, scalar

Row = dict[str, Any]
_SLOTS = 1024


class Ledger:
    """The series, and the values that have not been added to them yet.

    Values are added one at a time in the order logged, so when they are read changes no bit.
    """

    def __init__(self, *, shared_names: bool = False) -> None:
        self._shared_names = shared_names
        self.series: dict[tuple[str, str | None, str], Series] = {}
        self.pending: list[tuple[Series | None, Any, float]] = []
        """Each is a series, a value and its weight; or None and the row that ends a step.

        The value None stands for the next filled slot.
        """
        self.device: torch.device | None = None
        self.slots: Sequence[Tensor] = ()
        """Views of one buffer on `device`. Copying into one is cheaper than making a tensor."""
        self.filled = 0
        self._buffer = torch.empty(0)
        self.rows: list[Row] = []
        self.open: dict[Series, tuple[float, float]] = {}
        """The value and weight of the step that has not ended."""
        self.logged_metrics: dict[str, dict[int, Any]] = {}
        """By scope, the torchmetrics objects to reset."""

    def find(self, wanted: Series) -> Series:
        """Return the series that `wanted` describes, adding it if it is new."""
        address = (wanted.scope, wanted.source, wanted.name)
        if known := self.series.get(address):
            if known.options != wanted.options:
                changed = [k for k, v in known.options.items() if v != wanted.options[k]]
                old, new = (
                    ", ".join(f"{k}={s.options[k]}" for k in changed) for s in (known, wanted)
                )
                raise refusal(
                    wanted.name,
                    f"was logged with {old} and now with {new}. Keep them the same, or use "
                    "another name.",
                )
            return known
        for other in () if self._shared_names else self.series.values():
            if shared := set(other.keys) & set(wanted.keys):
                raise tb.ConfigurationError(
                    f"Two series would both be reported as {shared.pop()!r}: {_origin(other)} and "
                    f"{_origin(wanted)}. Rename one, as in 'val_{wanted.name}'."
                )
        self.series[address] = wanted
        return wanted

    def add(self, series: Series, value: Any, weight: float) -> None:
        if not series.is_metric:
            self.pending.append((series, scalar(series.name, value), weight))
            return
        if series.metric is None and series.set_aside is not None:
            # A loaded state has waited for this object, which has seen a batch meanwhile.
            states = [series.set_aside, _objects.snapshot(value)]
            _objects.restore(value, _objects.merged(value, states))
            series.set_aside = series.computed = None
        series.metric = self.logged_metrics.setdefault(series.scope, {})[id(value)] = value
        if series.on_step:
            self._add_batch_value(series, _objects.batch_value(value), weight)

    def _add_batch_value(self, series: Series, value: Any, weight: float) -> None:
        if value is None:
            raise refusal(
                series.name,
                "has no value for this step. Call it, as in `metric(preds, target)`, in place of "
                "`update`; or log it with `on_step=False, on_epoch=True`.",
            )
        for key, item in leaves(series.step_key, value):
            part = series
            if key != series.step_key:
                part = Series(
                    series.scope, series.source, key, True, False, "mean", series.prog_bar
                )
                part = self.find(part)
            self.pending.append((part, scalar(key, item), weight))

    def make_room(self, device: torch.device) -> None:
        """Have free slots, on `device` unless there are some elsewhere already."""
        if self.device is None:
            widest = torch.float32 if device.type == "mps" else torch.float64
            with torch.inference_mode(False):
                self._buffer = torch.empty(_SLOTS, dtype=widest, device=device)
            self.device, self.slots = device, self._buffer.unbind()
        elif self.filled == _SLOTS:
            self.settle()

    def settle(self) -> None:
        """Add the pending values to their series. This is the one place that waits for a device."""
        pending, step = self.pending[:], self.open
        self.pending.clear()
        slots, self.filled = iter(self._buffer[: self.filled].tolist()), 0
        tensors = [v for s, v, _ in pending if v is not None and type(v) is not float and s]
        numbers = _read(tensors)
        for series, logged, weight in pending:
            if series is None:
                self._end_step(logged)
                continue
            value = next(slots) if logged is None else float(numbers.get(id(logged), logged))
            series.last = value
            mean = series.reduce_fx == "mean"
            if mean and not weight:
                continue  # the mean of no samples is NaN, and counts for nothing
            if series.on_step:
                step[series] = (
                    _joined(series, *step[series], value, weight)
                    if series in step
                    else (value, weight)
                )
            if series.on_epoch and not series.is_metric:
                if mean:
                    series.total += value * weight
                    series.weight += weight
                else:
                    series.total = (
                        combine(series.reduce_fx, series.total, value) if series.weight else value
                    )
                    series.weight += 1

    def _end_step(self, row: Row) -> None:
        if self.open:
            row["values"] = {series.step_key: value for series, (value, _) in self.open.items()}
            row["prog_bar"] = [series.step_key for series in self.open if series.prog_bar]
            self.rows.append(row)
            self.open.clear()

    def of(self, scope: str | None) -> list[Series]:
        return [series for series in self.series.values() if scope in (None, series.scope)]

    def reset(self, scope: str | None = None) -> None:
        self.settle()
        for series in self.of(scope):
            series.clear()
        for name in list(self.logged_metrics) if scope is None else [scope]:
            for metric in self.logged_metrics.pop(name, {}).values():
                metric.reset()


def _joined(
    series: Series, first: float, first_weight: float, second: float, weight: float
) -> tuple[float, float]:
    total = first_weight + weight
    if series.reduce_fx == "mean":
        return (first * first_weight + second * weight) / total, total
    return combine(series.reduce_fx, first, second), total


def _read(tensors: Iterable[Tensor]) -> dict[int, float]:
    """Return each tensor's value by its `id`, with one copy for each device and type."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    numbers: dict[int, float] = {}
    for group in groups.values():
        numbers.update(zip(map(id, group), torch.stack(group).tolist(), strict=True))
    return numbers


def _origin(series: Series) -> str:
    return f"{series.name!r} from `{series.source or 'the script'}` ({series.scope})"
