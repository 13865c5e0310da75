"""Metric collection without a trainer."""

from collections.abc import Mapping
from typing import Any

from trainbus import options
from trainbus_metrics import _serialization, _torchmetrics
from trainbus_metrics._batch_size import checked_size
from trainbus_metrics._series import Series, array_in, leaves
from trainbus_metrics._series_store import SeriesStore
from trainbus_metrics._totals import epoch_values

_MOST_PENDING = 1024
_FLAG = options.flag()


class Results:
    """Collects values as `log` does under a trainer. Reading them is what waits for the device."""

    def __init__(self) -> None:
        self._store = SeriesStore()

    def log(
        self,
        name: str,
        value: Any,
        *,
        on_step: bool = False,
        on_epoch: bool = True,
        reduce_fx: str = "mean",
        batch_size: int = 1,
        scope: str = "train",
    ) -> None:
        """Add a value. Each `scope` has its own series, and is reset by itself."""
        on_step = bool(_FLAG.check(on_step, "on_step", of="log"))
        on_epoch = bool(_FLAG.check(on_epoch, "on_epoch", of="log"))
        store, weight = self._store, checked_size(name, batch_size)
        for key, item in leaves(name, value):
            is_metric = _torchmetrics.is_metric(item)
            series = Series(scope, None, key, on_step, on_epoch, reduce_fx, False, is_metric)
            if (array := array_in(key, item)) is None:
                store.add(store.find(series), item, weight)
            else:
                store.add_elements(store.find_elements(series, array.shape), array, weight)
        if len(store.values) >= _MOST_PENDING:
            store.read_pending()

    def step_values(self, scope: str | None = None) -> dict[str, float]:
        """Return the latest value of each series that is logged `on_step`."""
        self._store.read_pending()
        series = self._store.of(scope)
        return {s.step_key: s.last for s in series if s.on_step and s.last is not None}

    def epoch_values(self, scope: str | None = None) -> dict[str, float]:
        """Return what each `on_epoch` series adds up to since the last reset."""
        self._store.read_pending()
        return epoch_values(self._store.of(scope))

    def reset(self, scope: str | None = None) -> None:
        """Start a new epoch, for the torchmetrics objects too."""
        self._store.reset(scope)

    def state_dict(self) -> dict[str, Any]:
        """Return plain data and CPU tensors, which `torch.load(weights_only=True)` accepts."""
        return {"series": _serialization.dump(self._store, {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state. A torchmetrics object gets its share now, or when it is next logged."""
        _serialization.load(self._store, state["series"], {})

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._store = SeriesStore()
        self.load_state_dict(state)

    def __eq__(self, other: object) -> bool:
        return self._summary() == other._summary() if isinstance(other, Results) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Results(step={self.step_values()}, epoch={self.epoch_values()})"

    def _summary(self) -> dict[object, str]:
        # The entries are compared as text, so that NaN equals NaN.
        return {
            (entry["scope"], entry["name"]): repr({**entry, "set_aside": None})
            for entry in _serialization.dump(self._store, {})
        }
