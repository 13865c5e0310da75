"""All that is known here about torchmetrics objects, without importing torchmetrics.

torchmetrics has no public name for a metric's batch value, update count, cached result or
reductions, so this file, and only this one, uses the private ones.
"""

# ruff: noqa: SLF001

import contextlib
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainbus.inspection import modules_of

State = list[dict[str, Any]]
"""The states of a metric and of each metric inside it."""
Lists = dict[int, list[Any]]
"""Copies of metrics' lists, by the lists' ids. A copy is only ever appended to."""


def is_metric(value: object) -> bool:
    return _is(value, "Metric")


def is_collection(value: object) -> bool:
    return _is(value, "MetricCollection")


def _is(value: object, kind: str) -> bool:
    module = sys.modules.get("torchmetrics")
    return module is not None and isinstance(value, getattr(module, kind))


def metrics_in(model: nn.Module) -> dict[str, Any]:
    if "torchmetrics" not in sys.modules:
        return {}
    return {path: module for path, module in modules_of(model) if is_metric(module)}


def resize_trackers(model: nn.Module, saved: Collection[str]) -> None:
    """Give each `MetricTracker` the rounds that it had when the metrics of `saved` were there."""
    trackers: list[Any] = [item for item in model.named_modules() if _is(item[1], "MetricTracker")]
    for path, tracker in trackers:
        rounds = getattr(tracker, "_metrics", tracker)
        prefix = f"{path}." if rounds is tracker else f"{path}._metrics."
        names = (name[len(prefix) :].partition(".")[0] for name in saved if name.startswith(prefix))
        wanted = max((int(name) + 1 for name in names if name.isdigit()), default=0)
        while len(rounds) < wanted:
            tracker.increment()
        while len(rounds) > wanted:
            del rounds[len(rounds) - 1]


def batch_value(metric: Any) -> Any:
    """Return what the metric's latest call returned; None if it was only updated."""
    return metric._forward_cache


def forget_results(metrics: Iterable[Any]) -> None:
    for metric in metrics:
        metric._computed = None


def snapshot(metric: Any) -> State:
    return [
        {"count": part.update_count, "values": _copied(part.metric_state, None)}
        for part in _parts(metric)
    ]


def restore(metric: Any, state: State) -> None:
    for part, saved in zip(_parts(metric), state, strict=True):
        for name, value in _copied(saved["values"], part.device).items():
            setattr(part, name, value)
        part._update_count, part._computed = saved["count"], None


def remember(metrics: Sequence[Any], lists: Lists | None = None) -> Callable[[], None]:
    """Return a function that puts the metrics back as they are now.

    `lists` carries over from the last call, so that only a list's new items are copied.
    """
    lists = {} if lists is None else lists
    earlier = lists.copy()
    lists.clear()

    def kept(value: Any) -> Any:
        if not isinstance(value, list):
            return _copied(value, None)
        copy = earlier.get(id(value), [])
        grown = 0 < len(copy) <= len(value) and copy[-1] is value[len(copy) - 1]
        if not (grown and isinstance(copy[-1], Tensor)):
            copy = []
        copy += value[len(copy) :]
        lists[id(value)] = copy
        return itertools.islice(copy, len(copy))

    saved = [
        (part, part.update_count, {name: kept(value) for name, value in part.metric_state.items()})
        for metric in metrics
        for part in _parts(metric)
    ]
    latest = [(metric, metric._forward_cache) for metric in metrics]

    def undo() -> None:
        for part, count, values in saved:
            for name, value in values.items():
                values[name] = list(value) if isinstance(value, itertools.islice) else value
                setattr(part, name, _copied(values[name], part.device))
            part._update_count, part._computed = count, None
        for metric, cached in latest:
            metric._forward_cache = cached

    return undo


@contextlib.contextmanager
def preserved(metrics: Sequence[Any]) -> Iterator[None]:
    """Undo whatever the block does to the metrics."""
    undo = remember(metrics)
    try:
        yield
    finally:
        undo()


def compute(metric: Any, states: Sequence[State]) -> Any:
    """Return the metric over these states together, with no exchange between ranks."""
    with preserved([metric]), local(_parts(metric)):
        restore(metric, merged(metric, states))
        return metric.compute()


@contextlib.contextmanager
def local(metrics: Sequence[Any]) -> Iterator[None]:
    """Keep the metrics' own `compute` from waiting for other ranks."""
    with contextlib.ExitStack() as stack:
        for metric in metrics:
            stack.callback(
                setattr, metric, "distributed_available_fn", metric.distributed_available_fn
            )
            metric.distributed_available_fn = bool  # `bool()` is False, and `bool` can be pickled.
        yield


@contextlib.contextmanager
def exchanging(gather: Callable[[list[Any]], list[list[Any]]]) -> Iterator[None]:
    """Have every metric's `compute` get the other ranks' states from `gather`.

    torchmetrics' own exchange makes one collective for each item of a list, so it hangs or mixes
    up the states if the ranks have had different numbers of batches.
    """
    if (module := sys.modules.get("torchmetrics")) is None:
        yield
        return
    original, usual = module.Metric._sync_dist, module.metric.gather_all_tensors

    def sync(metric: Any, dist_sync_fn: Any = usual, process_group: Any = None) -> None:
        if dist_sync_fn is not usual or process_group or metric.process_group:
            original(metric, dist_sync_fn, process_group)
            return
        own = on_host([{"count": metric.update_count, "values": metric.metric_state}])
        shares = [share for rank in gather(own) for share in rank]
        shares = [share["values"] for share in shares if share["count"]] or [own[0]["values"]]
        for name, reduction in metric._reductions.items():
            value = _reduced([_copied(share[name], metric.device) for share in shares], reduction)
            if isinstance(value, list) and not all(isinstance(item, Tensor) for item in value):
                continue  # torchmetrics leaves such a list to the metric's own class.
            reduces = isinstance(value, list) and value and reduction is not None
            setattr(metric, name, reduction(value) if reduces else value)

    module.Metric._sync_dist = sync
    try:
        yield
    finally:
        module.Metric._sync_dist = original


def merged(metric: Any, states: Sequence[State]) -> State:
    """Combine states by the metric's own reductions, as its exchange between ranks would."""
    used = [state for state in states if any(part["count"] for part in state)]
    if len(used) < 2:
        return (used or states)[0]
    return [
        {
            "count": sum(share["count"] for share in shares),
            "values": {
                name: _reduced([_copied(s["values"][name], part.device) for s in shares], reduction)
                for name, reduction in part._reductions.items()
            },
        }
        for part, *shares in zip(_parts(metric), *used, strict=True)
    ]


def _reduced(shares: Sequence[Any], reduction: Any) -> Any:
    if isinstance(shares[0], list):
        return [item for share in shares for item in share]
    if getattr(reduction, "__name__", "") == "dim_zero_cat":
        return torch.cat([torch.atleast_1d(share) for share in shares])
    stacked = torch.stack(list(shares))
    return stacked if reduction is None else reduction(stacked)


def on_host(state: State) -> State:
    return [{**part, "values": _copied(part["values"], torch.device("cpu"))} for part in state]


def _parts(metric: Any) -> list[Any]:
    return [module for _, module in modules_of(metric) if is_metric(module)]


def _copied(value: Any, device: torch.device | None) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item, device) for key, item in value.items()}
    if isinstance(value, list):  # Metrics append to their lists, and never change the items.
        return [item.to(device) if device and isinstance(item, Tensor) else item for item in value]
    return (
        value.detach().to(device or value.device, copy=True) if isinstance(value, Tensor) else value
    )
