"""A sweep's curve, the rates it suggests, and its picture."""

import importlib
import math
import warnings
from typing import Any

import attrs

import trainbus as tb
from trainbus_lrfind._curve import doubts_of

_LEAST_POINTS = 3
_VALLEY_SHARE, _VALLEY_MARGIN = 0.4, 6  # chosen with benchmarks/lr_quality.py


@attrs.frozen
class _Points:
    """The points that a suggestion may use. `doubts` says how far each loss may be off."""

    lrs: list[float]
    xs: list[float]
    losses: list[float]
    doubts: list[float]

    def minimum(self) -> float:
        return self.lrs[self.losses.index(min(self.losses))] / 10

    def steepest(self) -> float:
        def slope(at: int) -> float:
            left, right = max(at - 1, 0), min(at + 1, len(self.xs) - 1)
            return (self.losses[right] - self.losses[left]) / (self.xs[right] - self.xs[left])

        return self.lrs[min(range(len(self.xs)), key=slope)]

    def valley(self) -> float:
        losses, doubts = self.losses, self.doubts
        # The first points average few batches, and may be the lowest or highest by chance.
        bottom = min(range(len(losses)), key=lambda at: losses[at] + doubts[at])
        top = losses[max(range(bottom + 1), key=lambda at: losses[at] - doubts[at])]
        if top - losses[bottom] <= doubts[bottom] / 3:
            warnings.warn(
                "The loss fell by no more than its noise, so the suggestion means little. Look "
                "at the plot, and sweep with more steps or larger batches.",
                stacklevel=3,
            )
            return self.lrs[bottom] / _VALLEY_MARGIN
        level = top - _VALLEY_SHARE * (top - losses[bottom])
        above = [at for at in range(bottom) if losses[at] > level]
        # Each guards the other. Adam's loss creeps on down long past its best rate, which
        # misleads the bottom. SGD's may drop just before it blows up, which misleads the level.
        return min(self.lrs[above[-1] + 1 if above else bottom], self.lrs[bottom] / _VALLEY_MARGIN)


METHODS = {"minimum": _Points.minimum, "steepest": _Points.steepest, "valley": _Points.valley}
DEFAULT_METHOD = "valley"


def check_method(method: str) -> None:
    if method not in tuple(METHODS):
        raise tb.ConfigurationError(f"method={method!r} is unknown. Use one of {list(METHODS)}.")


@attrs.frozen
class Sweep:
    """One point for each update: its rate, and the loss just before it.

    `ended` is "complete", "still falling", "diverged", "non-finite" or "stopped".
    """

    lrs: list[float] = attrs.field(repr=False)
    losses: list[float] = attrs.field(repr=False)
    raw_losses: list[float] = attrs.field(repr=False)
    mode: str = "exponential"
    ended: str = "complete"

    def suggestion(
        self, method: str = DEFAULT_METHOD, skip_begin: int = 10, skip_end: int = 1
    ) -> float:
        """Return a rate, from the finite points that the two counts leave.

        "minimum" is a tenth of the rate at the lowest loss. "steepest" is where the loss falls
        fastest. "valley" is where it is 40% of the way down to its bottom, but at most a
        sixth of the rate there.
        """
        check_method(method)
        if not all(isinstance(count, int) and count >= 0 for count in (skip_begin, skip_end)):
            raise tb.ConfigurationError("skip_begin and skip_end are counts. Give 0 or more.")
        span = range(skip_begin, len(self.lrs) - skip_end)
        points = [at for at in span if math.isfinite(self.losses[at])]
        if len(points) < _LEAST_POINTS:
            raise tb.ConfigurationError(
                f"Too few points for a suggestion: {len(points)} of {len(self.lrs)} are finite and "
                f"not skipped, and it takes {_LEAST_POINTS}. Raise `steps`, lower `min_lr`, or "
                "lower `skip_begin`."
            )
        lrs = [self.lrs[at] for at in points]
        xs = [math.log(lr) for lr in lrs] if self.mode == "exponential" else lrs
        losses = [self.losses[at] for at in points]
        doubts = doubts_of([self.raw_losses[at] for at in points], points)
        return METHODS[method](_Points(lrs, xs, losses, doubts))

    def plot(self, suggest: bool = True, show: bool = False) -> Any:
        """Return a matplotlib figure of the loss against the rate."""
        try:
            module = importlib.import_module("matplotlib.pyplot" if show else "matplotlib.figure")
        except ImportError as error:
            raise tb.ConfigurationError(
                "Plotting needs matplotlib. Install trainbus with its `plot` extra."
            ) from error
        figure = (module.figure if show else module.Figure)(figsize=(7, 4.2), layout="constrained")
        axes = figure.add_subplot()
        axes.plot(self.lrs, self.losses, label="smoothed loss", zorder=3)
        axes.plot(self.lrs, self.raw_losses, label="raw loss", color="0.7", linewidth=0.8)
        axes.set_xscale("log" if self.mode == "exponential" else "linear")
        axes.set(xlabel="learning rate", ylabel="loss", title=f"Learning-rate sweep ({self.ended})")
        self._frame(axes)
        if suggest:
            rate = self.suggestion()
            axes.axvline(rate, color="tab:red", linestyle="--", label=f"suggestion: {rate:.2g}")
        axes.grid(alpha=0.3)
        axes.legend()
        if show:
            module.show()
        return figure

    def _frame(self, axes: Any) -> None:
        """Keep a blow-up from flattening the descent."""
        finite = [at for at, loss in enumerate(self.losses) if math.isfinite(loss)]
        if finite:
            bottom = min(finite, key=self.losses.__getitem__)
            low = min(self.raw_losses[at] for at in finite)
            high = max(self.raw_losses[at] for at in finite if at <= bottom)
            if high > low:
                axes.set_ylim(low - (high - low) / 10, high + (high - low) / 2)
