"""Saving training's torchmetrics states while an evaluation or another run uses the objects."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trainbus_metrics import _torchmetrics


class TrainingStates:
    """Holds the states that training had reached in objects that have since been reset."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, _torchmetrics.State]] = {}
        self._counts: dict[str, int] = {}
        self._ours: list[Any] = []

    def note(self, attached: Mapping[str, Any]) -> None:
        """Note the update counts as training starts or goes on, for `updated` to compare with."""
        ours = {id(metric) for metric in self._ours}
        self._counts = {p: m.update_count for p, m in attached.items() if id(m) not in ours}

    def updated(self, attached: Mapping[str, Any]) -> list[Any]:
        """Return the objects that training has updated since `note`, logged or not."""
        self._ours = [
            m for p, m in attached.items() if m.update_count not in (0, self._counts.get(p))
        ]
        return self._ours

    def save_and_reset(self, metrics: Iterable[Any]) -> None:
        new = {id(m): (m, _torchmetrics.snapshot(m)) for m in metrics if id(m) not in self._saved}
        self._saved |= new
        for metric, _ in new.values():  # Reset last, because one metric may be a part of another.
            metric.reset()

    def restore(self, *, unused_only: bool = False) -> None:
        for key, (metric, state) in list(self._saved.items()):
            if not (unused_only and any(part["count"] for part in _torchmetrics.snapshot(metric))):
                _torchmetrics.restore(metric, state)
                del self._saved[key]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put the states back in their objects for the length of the block."""
        with _torchmetrics.preserved([metric for metric, _ in self._saved.values()]):
            for metric, state in self._saved.values():
                _torchmetrics.restore(metric, state)
            yield
