"""When a save by the clock is due."""

import time

import trainbus as tb

_LONGEST_GAP = 50


class Timer:
    """Rank 0's clock decides. Ranks ask it only now and then, not in every window."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._saved = self._asked = time.monotonic()
        self._gap = self._left = 1

    def restart(self) -> None:
        self._saved = time.monotonic()

    def is_due(self, trainer: tb.Trainer) -> bool:
        now = time.monotonic()
        remaining = self._saved + self._seconds - now
        if trainer.world_size == 1:
            return remaining <= 0
        self._left -= 1
        if self._left:
            return False
        window = max(now - self._asked, 1e-9) / self._gap
        gap = max(1, int(min(remaining / window / 2, _LONGEST_GAP)))
        due, self._gap = trainer.broadcast((remaining <= 0, gap))
        self._left, self._asked = self._gap, now
        return bool(due)
