"""A sweep's curve, the rates it suggests, and its picture."""

import importlib
import math
import warnings
from typing import Any

import attrs

import trainbus as tb
from trainbus import options
from trainbus_lrfind._curve import error_margins

_LEAST_POINTS = 3
_VALLEY_SHARE, _VALLEY_MARGIN = 0.4, 6  # These were chosen with benchmarks/lr_quality.py.


@attrs.frozen
class _Points:
    """The points that a suggestion may use. `margins` says how far each loss may be off."""

    lrs: list[float]
    xs: list[float]
    losses: list[float]
    margins: list[float]

    def minimum(self) -> float:
        return self.lrs[self.losses.index(min(self.losses))] / 10

    def steepest(self) -> float:
        def slope(at: int) -> float:
            left, right = max(at - 1, 0), min(at + 1, len(self.xs) - 1)
            return (self.losses[right] - self.losses[left]) / (self.xs[right] - self.xs[left])

        return self.lrs[min(range(len(self.xs)), key=slope)]

    def valley(self) -> float:
        losses, margins = self.losses, self.margins
        # The first points average few batches, and may be the lowest or highest by chance.
        bottom = min(range(len(losses)), key=lambda at: losses[at] + margins[at])
        top = losses[max(range(bottom + 1), key=lambda at: losses[at] - margins[at])]
        if top - losses[bottom] <= margins[bottom] / 3:
            warnings.warn(
                "The loss fell by no more than its noise, so the suggestion means little. Look "
                "at the plot, and sweep with more steps or larger batches.",
                stacklevel=3,
            )
            return self.lrs[bottom] / _VALLEY_MARGIN
        level = top - _VALLEY_SHARE * (top - losses[bottom])
        above = [at for at in range(bottom) if losses[at] > level]
        # Either rule alone can give too high a rate. Adam's loss keeps falling long past its best
        # rate, which misleads the bottom. SGD's may drop as it diverges, which misleads the level.
        return min(self.lrs[above[-1] + 1 if above else bottom], self.lrs[bottom] / _VALLEY_MARGIN)


METHODS = {"minimum": _Points.minimum, "steepest": _Points.steepest, "valley": _Points.valley}
DEFAULT_METHOD = "valley"
METHOD = options.choice(*METHODS)
MODE = options.choice("exponential", "linear")


@attrs.frozen
class Sweep:
    """The curve that `lr_find` measured, with one point for each update.

    Args:
        lrs: Each update's rate.
        losses: The smoothed loss just before each update.
        raw_losses: The same losses as they were measured.
        mode: How the rates are spaced: "exponential" or "linear".
        ended: Why the sweep ended: "complete", "still falling", "diverged", "non-finite" or
            "stopped".
    """

    lrs: list[float] = attrs.field(repr=False)
    losses: list[float] = attrs.field(repr=False)
    raw_losses: list[float] = attrs.field(repr=False)
    mode: str = attrs.field(default="exponential", validator=MODE)
    ended: str = attrs.field(default="complete", validator=options.text())

    def suggestion(
        self, method: str = DEFAULT_METHOD, skip_begin: int = 10, skip_end: int = 1
    ) -> float:
        """Return a learning rate, chosen among the points whose loss is finite.

        Args:
            method: "minimum" is a tenth of the rate at the lowest loss. "steepest" is where the
                loss falls fastest. "valley" is where it is 40% of the way down to its bottom, but
                at most a sixth of the rate there.
            skip_begin: How many of the first points to leave out.
            skip_end: How many of the last points to leave out.
        """
        METHOD.check(method, "method", of="suggestion")
        options.count().check(skip_begin, "skip_begin", of="suggestion")
        options.count().check(skip_end, "skip_end", of="suggestion")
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
        margins = error_margins([self.raw_losses[at] for at in points], points)
        return METHODS[method](_Points(lrs, xs, losses, margins))

    def plot(self, suggest: bool = True, show: bool = False) -> Any:
        """Return a matplotlib figure of the loss against the rate.

        Args:
            suggest: Whether to mark the suggested rate.
            show: Whether to show the figure through pyplot too.
        """
        options.flag().check(suggest, "suggest", of="plot")
        options.flag().check(show, "show", of="plot")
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
        self._limit_y_axis(axes)
        if suggest:
            rate = self.suggestion()
            axes.axvline(rate, color="tab:red", linestyle="--", label=f"suggestion: {rate:.2g}")
        axes.grid(alpha=0.3)
        axes.legend()
        if show:
            module.show()
        return figure

    def _limit_y_axis(self, axes: Any) -> None:
        """Limit the y axis, so that a diverged loss does not flatten the rest of the curve."""
        finite = [at for at, loss in enumerate(self.losses) if math.isfinite(loss)]
        if finite:
            bottom = min(finite, key=self.losses.__getitem__)
            low = min(self.raw_losses[at] for at in finite)
            high = max(self.raw_losses[at] for at in finite if at <= bottom)
            if high > low:
                axes.set_ylim(low - (high - low) / 10, high + (high - low) / 2)
