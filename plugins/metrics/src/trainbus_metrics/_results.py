"""Metric collection without a trainer."""

from collections.abc import Mapping
from typing import Any

from trainbus_metrics import _objects, _storage
from trainbus_metrics._ledger import Ledger
from trainbus_metrics._series import Series, leaves
from trainbus_metrics._sizes import checked_size
from trainbus_metrics._totals import epoch_values

_SETTLE_AT = 1024


class Results:
    """Collects values as `log` does under a trainer. Reading them is what waits for the device."""

    def __init__(self) -> None:
        self._ledger = Ledger()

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
        ledger, weight = self._ledger, checked_size(name, batch_size)
        for key, item in leaves(name, value):
            is_metric = _objects.is_metric(item)
            series = Series(scope, None, key, on_step, on_epoch, reduce_fx, False, is_metric)
            ledger.add(ledger.find(series), item, weight)
        if len(ledger.values) >= _SETTLE_AT:
            ledger.settle()

    def step_values(self, scope: str | None = None) -> dict[str, float]:
        """Return the latest value of each series that is logged `on_step`."""
        self._ledger.settle()
        series = self._ledger.of(scope)
        return {s.step_key: s.last for s in series if s.on_step and s.last is not None}

    def epoch_values(self, scope: str | None = None) -> dict[str, float]:
        """Return what each `on_epoch` series adds up to since the last reset."""
        self._ledger.settle()
        return epoch_values(self._ledger.of(scope))

    def reset(self, scope: str | None = None) -> None:
        """Start a new epoch, for the torchmetrics objects too."""
        self._ledger.reset(scope)

    def state_dict(self) -> dict[str, Any]:
        """Return plain data and CPU tensors, which `torch.load(weights_only=True)` accepts."""
        return {"series": _storage.dump(self._ledger, {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state. A torchmetrics object gets its share now, or when it is next logged."""
        _storage.load(self._ledger, state["series"], {})

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._ledger = Ledger()
        self.load_state_dict(state)

    def __eq__(self, other: object) -> bool:
        return self._summary() == other._summary() if isinstance(other, Results) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Results(step={self.step_values()}, epoch={self.epoch_values()})"

    def _summary(self) -> dict[object, str]:
        # As text, so that NaN equals NaN.
        return {
            (entry["scope"], entry["name"]): repr({**entry, "set_aside": None})
            for entry in _storage.dump(self._ledger, {})
        }
