"""Epoch values: what the series add up to, over one process or over all ranks."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from trainbus_metrics import _torchmetrics
from trainbus_metrics._series import Series, combine, metric_error, scalars

Gather = Callable[[Any], list[Any]]


def epoch_values(
    everything: Sequence[Series],
    gather: Gather | None = None,
    higher_is_better: dict[str, bool] | None = None,
) -> dict[str, float]:
    """Reduce the series. With `gather`, they are matched by name with every other rank's.

    What torchmetrics objects say of their values is written to `higher_is_better`.
    """
    mine = {series.epoch_key: series for series in everything if series.on_epoch}
    values: dict[str, float] = {}
    directions = {} if higher_is_better is None else higher_is_better

    def add(series: Series, numbers: Mapping[str, float]) -> None:
        values.update(numbers)
        if (higher := getattr(series.metric, "higher_is_better", None)) is not None:
            directions.update(dict.fromkeys(numbers, higher))

    if gather is None:
        for series in mine.values():
            add(series, _local(series))
        return values
    ranks = gather({key: share for key, series in mine.items() if (share := _share(series))})
    uneven = False
    for key in dict.fromkeys(key for rank in ranks for key in rank):
        shares = [rank[key] for rank in ranks if key in rank]
        if len({share[0] for share in shares}) > 1:
            raise metric_error(
                key, "is reduced differently on different ranks. Log it the same way."
            )
        if shares[0][0] != "metric":
            values[key] = _reduced(shares)
            continue
        uneven |= len(shares) < len(ranks)
        if key in mine and mine[key].metric is not None:
            result = _torchmetrics.compute(mine[key].metric, [share[1] for share in shares])
            add(mine[key], dict(_numbers(key, result)))
    if uneven:  # A rank that lacks the object cannot compute its value, and gets it from another.
        ranks = gather((values, directions))
        values = {key: value for theirs, _ in ranks for key, value in theirs.items()}
        directions.update({key: value for _, theirs in ranks for key, value in theirs.items()})
    return values


def _local(series: Series) -> Mapping[str, float]:
    if series.metric is not None:
        result = (
            series.metric.compute()
            if series.set_aside is None and not _in_a_group()
            else _torchmetrics.compute(series.metric, [metric_state(series)])
        )
        return dict(_numbers(series.epoch_key, result))
    if series.weight:
        return {series.epoch_key: _reduced([(series.reduce_fx, series.total, series.weight)])}
    return series.computed or {}


def _in_a_group() -> bool:
    """Return whether a metric's own `compute` would wait for other processes."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def metric_state(series: Series) -> _torchmetrics.State:
    return series.set_aside or _torchmetrics.snapshot(series.metric)


def _share(series: Series) -> tuple[Any, ...] | None:
    if series.metric is not None:
        return "metric", _torchmetrics.on_host(metric_state(series))
    return (series.reduce_fx, series.total, series.weight) if series.weight else None


def _reduced(shares: Sequence[tuple[str, float, float]]) -> float:
    reduce_fx = shares[0][0]
    total = functools.reduce(functools.partial(combine, reduce_fx), (s[1] for s in shares))
    return total / sum(share[2] for share in shares) if reduce_fx == "mean" else total


def _numbers(key: str, result: object) -> Iterator[tuple[str, float]]:
    on_host = result.cpu() if isinstance(result, torch.Tensor) else result  # That is one wait.
    return ((name, float(value)) for name, value in scalars(key, on_host))
