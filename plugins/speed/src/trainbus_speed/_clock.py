"""Dividing a run's time among its hook calls, so that no time is counted twice."""

import collections
import time
from collections.abc import Callable

Key = tuple[str, str]
"""A plugin and a hook."""

DATA, LOOP = ("data", "waiting for batches"), ("core", "the loop")

# Batches are fetched just before these hooks, and in an evaluation also before `transfer_batch`.
_AFTER_FETCH = frozenset({"window_size", "should_run_window", "eval_loader_end"})
_LOOPS = frozenset({"validate_in_fit"})  # Such a hook runs a loop, which fetches batches.


class Clock:
    """Time goes to the innermost running call, or between calls to the loop or the data."""

    def __init__(self, wait: Callable[[], None] | None = None) -> None:
        self.seconds: dict[Key, float] = collections.defaultdict(float)
        self.calls: dict[Key, int] = collections.defaultdict(int)
        self._wait = wait
        self._running: list[Key] = []
        self._since = time.perf_counter()

    def enter(self, key: Key, *, evaluating: bool, counts: bool = True) -> None:
        fetched = key[1] in _AFTER_FETCH or (evaluating and key[1] == "transfer_batch")
        in_a_call = self._running and self._running[-1][1] not in _LOOPS
        self._add_elapsed(self._running[-1] if in_a_call else DATA if fetched else LOOP)
        self._running.append(key)
        self.calls[key] += counts

    def leave(self) -> None:
        if self._running:
            self._add_elapsed(self._running.pop())

    def _add_elapsed(self, key: Key) -> None:
        if self._wait is not None:
            self._wait()
        now = time.perf_counter()
        self.seconds[key] += now - self._since
        self._since = now
