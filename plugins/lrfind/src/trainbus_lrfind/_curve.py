"""Smoothing the loss, and telling when it has diverged."""

import itertools
import math
import statistics
from collections.abc import Sequence

_BETA = 0.98
_SETTLING = 10  # It takes this many points to estimate the noise.


def error_margins(raw: Sequence[float], places: Sequence[int]) -> list[float]:
    """Return three standard errors of the moving average at each place."""
    noise = statistics.median(abs(b - a) for a, b in itertools.pairwise(raw))
    decays = (_BETA ** (place + 1) for place in places)
    return [3 * noise * math.sqrt((1 - _BETA) / (1 + _BETA) * (1 + f) / (1 - f)) for f in decays]


class Curve:
    """A bias-corrected moving average, in which a non-finite point is a gap."""

    def __init__(self) -> None:
        self.raw: list[float] = []
        self.smoothed: list[float] = []
        self._finite: list[tuple[float, float]] = []  # Each is a smoothed loss and its raw loss.

    def add(self, loss: float) -> None:
        self.raw.append(loss)
        if not math.isfinite(loss):
            self.smoothed.append(loss)
            return
        mean = self._finite[-1][0] if self._finite else loss
        mean += (loss - mean) * (1 - _BETA) / (1 - _BETA ** (len(self._finite) + 1))
        self.smoothed.append(mean)
        self._finite.append((mean, loss))

    def has_diverged(self, threshold: float) -> bool:
        """Return whether the loss is above its best by `threshold` times its descent, or its noise.

        Both are differences, so the loss's sign and offset do not matter.
        """
        if len(self._finite) <= _SETTLING:
            return False
        means = [mean for mean, _ in self._finite[_SETTLING - 1 :]]
        best = min(means)
        until_best = [loss for _, loss in self._finite[: _SETTLING + means.index(best)]]
        noise = statistics.fmean(abs(b - a) for a, b in itertools.pairwise(until_best))
        rounding = 1e-6 * abs(best)
        return means[-1] - best > threshold * max(means[0] - best, noise, rounding)

    def is_falling(self) -> bool:
        """Return whether the curve ends on its lowest point, and the raw loss has not turned up."""
        if len(self._finite) < len(self.raw) or len(self.raw) < 2:
            return False
        recent = self.raw[-_SETTLING:]
        early, late = recent[: len(recent) // 2], recent[len(recent) // 2 :]
        lowest = self.smoothed[-1] < min(self.smoothed[:-1])
        return lowest and statistics.fmean(late) < statistics.fmean(early)
