"""Turning the logged series into plain data, and back."""

from collections.abc import Mapping
from typing import Any

from trainbus_metrics import _torchmetrics
from trainbus_metrics._series import Series
from trainbus_metrics._series_store import SeriesStore
from trainbus_metrics._totals import epoch_values, metric_state

_PLAIN = ("scope", "source", "name", "last", "total", "weight")


def dump(store: SeriesStore, attached: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the series. A metric in `attached` is saved as its path there, and nothing more."""
    store.read_pending()
    paths = {id(metric): path for path, metric in attached.items()}
    entries = []
    for series in store.series.values():
        entry = {name: getattr(series, name) for name in _PLAIN} | series.options
        if id(series.metric) in paths:
            entry["path"] = paths[id(series.metric)]
        elif series.metric is not None or series.set_aside is not None:
            entry["set_aside"] = _torchmetrics.on_host(metric_state(series))
            entry["computed"] = epoch_values([series])
        entries.append(entry)
    return entries


def load(store: SeriesStore, entries: list[dict[str, Any]], attached: Mapping[str, Any]) -> None:
    """Undo `dump`. Metric objects that the store holds already are kept, and get the state."""
    live = {address: series.metric for address, series in store.series.items()}
    store.reset()
    store.forget_series()
    store.step_values.clear()
    store.rows.clear()
    for entry in entries:
        series = Series(**{name: value for name, value in entry.items() if name != "path"})
        address = (series.scope, series.source, series.name)
        store.insert(series)
        if "path" in entry:
            series.metric = attached.get(entry["path"])
        elif series.set_aside is not None and live.get(address) is not None:
            series.metric = live[address]
            _torchmetrics.restore(series.metric, series.set_aside)
            series.set_aside = series.computed = None
        if series.metric is not None:
            store.logged_metrics.setdefault(series.scope, {})[id(series.metric)] = series.metric
