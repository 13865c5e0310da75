"""The logged series, and a buffer from which their values are read off the device in bulk."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

import trainbus as tb
from trainbus_metrics import _torchmetrics
from trainbus_metrics._host_copy import HostCopy
from trainbus_metrics._series import (
    Series,
    combine,
    element_names,
    elements,
    metric_error,
    scalar,
    scalars,
)

Row = dict[str, Any]
Address = tuple[str, str | None, str]
"""A scope, the hook that logs, and a name."""
Entry = tuple[Series, float]
"""A series, and the weight of a value that was logged to it."""
Place = tuple[str | None, int, int]
"""A stage, an epoch and a step."""
_SLOTS = 32  # So few slots stay in the processor's cache.
_MOST_ARRAYS = 200


class SeriesStore:
    """The series, and the values that have not been added to them yet.

    Values are added one at a time in the order logged, so when they are read changes no bit.
    """

    def __init__(self, shared_names: bool = False) -> None:
        self._shared_names = shared_names
        self.series: dict[Address, Series] = {}
        self._reported_as: dict[str, Series] = {}
        self.shapes: dict[Address, tuple[int, ...]] = {}
        """The shapes of the vectors and matrices."""
        self._elements: dict[tuple[Any, ...], list[Series]] = {}
        self.waiting_arrays: dict[int, tuple[Sequence[Series], list[tuple[Tensor, float]]]] = {}
        self.entries: list[Entry] = []
        """What the current step has logged so far."""
        self.steps: list[tuple[list[Entry], Place]] = []
        """What each finished step has logged, and which step it was."""
        self.values: list[float | Tensor | None] = []
        """The values of all those entries, in order. None stands for the next filled slot."""
        self.device: torch.device | None = None
        self.free: list[Callable[[Any], object]] = []
        """Each function copies a value into a free slot on `device`. `pop` gives the next one."""
        self._slots: list[Callable[[Tensor], object]] = []
        self._buffer = torch.empty(0)
        self._blocks: list[Tensor] = []
        self.under_way: tuple[HostCopy, int, int] | None = None
        """A copy of the first block, and how many of the steps and values it covers."""
        self.rows: list[Row] = []
        self.step_values: dict[Series, tuple[float, float]] = {}
        """Each series' value and weight in the current step."""
        self.logged_metrics: dict[str, dict[int, Any]] = {}
        """By scope, the torchmetrics objects to reset."""
        self.higher_is_better: dict[str, bool] = {}
        """What those objects say of the names that their values are reported under."""

    def find(self, wanted: Series) -> Series:
        """Return the series that `wanted` describes, adding it if it is new."""
        address = (wanted.scope, wanted.source, wanted.name)
        if known := self.series.get(address):
            if known.options != wanted.options:
                changed = [k for k, v in known.options.items() if v != wanted.options[k]]
                old, new = (
                    ", ".join(f"{k}={s.options[k]}" for k in changed) for s in (known, wanted)
                )
                raise metric_error(
                    wanted.name,
                    f"was logged with {old} and now with {new}. Keep them the same, or use "
                    "another name.",
                )
            return known
        if address in self.shapes:
            raise _reshaped(wanted.name, self.shapes[address], ())
        for key in () if self._shared_names else wanted.keys:
            if other := self._reported_as.get(key):
                raise tb.ConfigurationError(
                    f"Two series would both be reported as {key!r}: {_origin(other)} and "
                    f"{_origin(wanted)}. Rename one, as in 'val_{wanted.name}'."
                )
        self.insert(wanted)
        return wanted

    def insert(self, series: Series) -> None:
        self.series[series.scope, series.source, series.name] = series
        self._reported_as.update(dict.fromkeys(series.keys, series))

    def forget_series(self) -> None:
        self.series, self._reported_as, self.shapes, self._elements = {}, {}, {}, {}

    def find_elements(self, wanted: Series, shape: torch.Size) -> list[Series]:
        """Return a series like `wanted` for each element of a vector or a matrix."""
        address = wanted.scope, wanted.source, wanted.name
        known = () if address in self.series else self.shapes.setdefault(address, tuple(shape))
        if shape != known:
            raise _reshaped(wanted.name, known, tuple(shape))
        if (key := (*address, *wanted.options.values())) not in self._elements:
            names = element_names(wanted.name, shape)
            self._elements[key] = [self.find(attrs.evolve(wanted, name=name)) for name in names]
        return self._elements[key]

    def add_elements(self, parts: Sequence[Series], array: Tensor, weight: float) -> None:
        if parts[0].on_step or not parts[0].needs_size:
            self.values += elements(array)
            self.entries += zip(parts, itertools.repeat(weight))
        elif weight:  # An epoch's mean needs no Python for each element.
            waiting = self.waiting_arrays.setdefault(id(parts), (parts, []))[1]
            waiting.append((array.flatten().clone(), weight))
            if len(waiting) >= _MOST_ARRAYS:
                self._add_arrays()

    def _add_arrays(self) -> None:
        """Do `_add_step`'s arithmetic for all elements at once."""
        for parts, waiting in self.waiting_arrays.values():
            totals, weights = np.array([part.total for part in parts]), parts[0].weight
            rows = torch.stack([array.to(waiting[0][0].device) for array, _ in waiting])
            with np.errstate(all="ignore"):
                for row, (_, weight) in zip(rows.cpu().double().numpy(), waiting, strict=True):
                    totals += row * weight
                    weights += weight
            for part, total, last in zip(parts, totals.tolist(), row.tolist(), strict=True):
                part.total, part.weight, part.last = total, weights, last
        self.waiting_arrays = {}

    def add(self, series: Series, value: Any, weight: float) -> None:
        if not series.is_metric:
            self._enqueue(series, scalar(series.name, value), weight)
            return
        if series.metric is None and series.set_aside is not None:
            # A state was loaded before this object was known. Merge it with the new batch.
            states = [series.set_aside, _torchmetrics.snapshot(value)]
            _torchmetrics.restore(value, _torchmetrics.merged(value, states))
            series.set_aside = series.computed = None
        series.metric = self.logged_metrics.setdefault(series.scope, {})[id(value)] = value
        if series.on_step:
            self._add_batch_value(series, _torchmetrics.batch_value(value), weight)

    def _add_batch_value(self, series: Series, value: Any, weight: float) -> None:
        if value is None:
            raise metric_error(
                series.name,
                "has no value for this step. Call it, as in `metric(preds, target)`, in place of "
                "`update`; or log it with `on_step=False, on_epoch=True`.",
            )
        for key, item in scalars(series.step_key, value):
            part = series
            if key != series.step_key:
                part = Series(
                    series.scope, series.source, key, True, False, series.reduce_fx, series.prog_bar
                )
                part = self.find(part)
            self._enqueue(part, item, weight)
            if series.metric.higher_is_better is not None:
                self.higher_is_better[key] = series.metric.higher_is_better

    def _enqueue(self, series: Series, value: float | Tensor, weight: float) -> None:
        if slotted := isinstance(value, Tensor) and value.device == self.device:
            if not self.free:
                self.empty_slots()
            self.free.pop()(value)
        self.entries.append((series, weight))
        self.values.append(None if slotted else value)

    def allocate_slots(self, device: torch.device) -> None:
        """Allocate the slots on an accelerator, unless they exist already on any."""
        if self.device is None and device.type != "cpu":
            widest = torch.float32 if device.type == "mps" else torch.float64
            with torch.inference_mode(False):
                self._buffer = torch.empty(_SLOTS, dtype=widest, device=device)
            self._slots = [slot.copy_ for slot in reversed(self._buffer.unbind())]
            self.device, self.free = self._buffer.device, self._slots[:]

    def empty_slots(self) -> None:
        """Move the filled slots' values aside, still on the device."""
        count = len(self._slots) - len(self.free)
        self._blocks.append((self._buffer if count == _SLOTS else self._buffer[:count]).clone())
        self.free = self._slots[:]

    def read_pending(self, *, every_row: bool = True, all_arrays: bool = True) -> None:
        """Add the waiting values to their series. This waits for the device.

        Without `every_row`, a step may get no row if the next step logs the same names.
        """
        self._join_blocks()
        if all_arrays:
            self._add_arrays()
        slots = self._blocks.pop().tolist() if self._blocks else []
        values, steps, last = _numbers(self.values, slots), self.steps, self.entries
        self.values, self.steps, self.entries, self.under_way = [], [], [], None
        self._add_step(last, values[self._add_steps(steps, values, every_row) :])

    def read_without_waiting(self, *, every_row: bool) -> bool:
        """Send for the finished steps' values, or add those that have arrived.

        Call it between steps. It returns False while the values are under way.
        """
        if self.under_way is None:
            self._join_blocks()
            if not self._blocks:
                self.read_pending(every_row=every_row, all_arrays=False)
                return True
            self.under_way = HostCopy(self._blocks[0]), len(self.steps), len(self.values)
        copy, steps, values = self.under_way
        if (slots := copy.numbers()) is None:
            return False
        self._add_steps(self.steps[:steps], _numbers(self.values[:values], slots), every_row)
        del self.steps[:steps], self.values[:values], self._blocks[0]
        self.under_way = None
        return True

    def _join_blocks(self) -> None:
        if len(self.free) < len(self._slots):
            self.empty_slots()
        if len(self._blocks) > 1:
            self._blocks = [torch.cat(self._blocks)]

    def _add_steps(
        self, steps: Sequence[tuple[list[Entry], Place]], values: list[float], every_row: bool
    ) -> int:
        """Add finished steps, and return how many of the values were theirs."""
        at = 0
        for entries, run in itertools.groupby(steps, operator.itemgetter(0)):
            places, width = [place for _, place in run], len(entries)
            if len(places) > 1 and not self.step_values and _are_plain_means(entries):
                wanted = places if every_row else places[-1:]
                self._add_alike(entries, wanted, values[at : at + width * len(places)])
                at += width * len(places)
                continue
            for place in places:
                self._add_step(entries, values[at : at + width])
                self._end_step(place)
                at += width
        return at

    def _add_step(self, entries: Sequence[Entry], values: Sequence[float]) -> None:
        step = self.step_values
        for (series, weight), value in zip(entries, values, strict=True):
            series.last = value
            mean = series.reduce_fx == "mean"
            if mean and not weight:
                continue  # The mean of no samples is NaN, and must not count.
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

    def _add_alike(
        self, entries: Sequence[Entry], places: Sequence[Place], values: list[float]
    ) -> None:
        """Do `_add_step`'s arithmetic for several steps that logged alike, a series at a time.

        Only the last steps get rows, and `places` says which steps those are.
        """
        keys, columns = [], []
        for at, (series, weight) in enumerate(entries):
            column = values[at :: len(entries)]
            series.last = column[-1]
            if series.on_epoch:
                total, weights = series.total, series.weight
                for value in column:
                    total += value * weight
                    weights += weight
                series.total, series.weight = total, weights
            if series.on_step:
                keys.append(series.step_key)
                columns.append(column[-len(places) :])
        shown = [series.step_key for series, _ in entries if series.on_step and series.prog_bar]
        self.rows += [
            row_at(place, "step", dict(zip(keys, step)), shown)  # noqa: B905 (`strict` is slow)
            for place, step in zip(places, zip(*columns, strict=True), strict=False)
        ]

    def _end_step(self, place: Place) -> None:
        if self.step_values:
            values = {series.step_key: value for series, (value, _) in self.step_values.items()}
            shown = [series.step_key for series in self.step_values if series.prog_bar]
            self.rows.append(row_at(place, "step", values, shown))
            self.step_values.clear()

    def of(self, scope: str | None) -> list[Series]:
        return [series for series in self.series.values() if scope in (None, series.scope)]

    def reset(self, scope: str | None = None) -> None:
        self.read_pending()
        for series in self.of(scope):
            series.clear()
        for name in list(self.logged_metrics) if scope is None else [scope]:
            for metric in self.logged_metrics.pop(name, {}).values():
                metric.reset()


def row_at(place: Place, scope: str, values: dict[str, float], shown: list[str]) -> Row:
    stage, epoch, step = place
    return {
        "stage": stage or "script",
        "scope": scope,
        "epoch": epoch,
        "step": step,
        "values": values,
        "prog_bar": shown,
    }


def _are_plain_means(entries: Sequence[Entry]) -> bool:
    return len(entries) == len({s for s, weight in entries if weight and s.needs_size})


def _joined(
    series: Series, first: float, first_weight: float, second: float, weight: float
) -> tuple[float, float]:
    total = first_weight + weight
    if series.reduce_fx == "mean":
        return (first * first_weight + second * weight) / total, total
    return combine(series.reduce_fx, first, second), total


def _numbers(logged: Sequence[float | Tensor | None], slots: list[float]) -> list[float]:
    if len(slots) == len(logged):
        return slots
    if not slots and set(map(type, logged)) == {float}:
        return logged  # type: ignore[return-value]
    numbers, filled = _read([v for v in logged if isinstance(v, Tensor)]), iter(slots)
    return [
        v if type(v) is float else next(filled) if v is None else float(numbers[id(v)])
        for v in logged
    ]


def _read(tensors: Iterable[Tensor]) -> dict[int, float]:
    """Return each tensor's value by its `id`, with one copy for each device and type."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    numbers: dict[int, float] = {}
    for group in groups.values():
        numbers.update(zip(map(id, group), torch.stack(group).tolist(), strict=True))
    return numbers


def _reshaped(name: str, old: tuple[int, ...], new: tuple[int, ...]) -> tb.ConfigurationError:
    return metric_error(
        name,
        f"had the shape {old}, and now has {new}. If it has a value for each sample, reduce it "
        "first, for example with `.mean()`.",
    )


def _origin(series: Series) -> str:
    return f"{series.name!r} from `{series.source or 'the script'}` ({series.scope})"
