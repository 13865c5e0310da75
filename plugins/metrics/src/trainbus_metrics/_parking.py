"""Keeping training's torchmetrics states out of whatever else uses the same objects."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trainbus_metrics import _objects


class Parking:
    """A parked object is reset, and its state waits here."""

    def __init__(self) -> None:
        self._parked: dict[int, tuple[Any, _objects.State]] = {}
        self._counts: dict[str, int] = {}
        self._ours: list[Any] = []

    def note(self, attached: Mapping[str, Any]) -> None:
        """Training takes over from here."""
        ours = {id(metric) for metric in self._ours}
        self._counts = {p: m.update_count for p, m in attached.items() if id(m) not in ours}

    def updated(self, attached: Mapping[str, Any]) -> list[Any]:
        """Return the objects that training has updated since, whether or not it has logged them."""
        self._ours = [
            m for p, m in attached.items() if m.update_count not in (0, self._counts.get(p))
        ]
        return self._ours

    def park(self, metrics: Iterable[Any]) -> None:
        new = {id(m): (m, _objects.snapshot(m)) for m in metrics if id(m) not in self._parked}
        self._parked |= new
        for metric, _ in new.values():  # only now, since one may be a part of another
            metric.reset()

    def give_back(self, *, unused_only: bool = False) -> None:
        for key, (metric, state) in list(self._parked.items()):
            if not (unused_only and any(part["count"] for part in _objects.snapshot(metric))):
                _objects.restore(metric, state)
                del self._parked[key]

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Have the states back in their objects, for the length of the block."""
        with _objects.preserved([metric for metric, _ in self._parked.values()]):
            for metric, state in self._parked.values():
                _objects.restore(metric, state)
            yield
