"""A sweep's curve, the rates it suggests, and its picture."""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

import trainbus as tb

_LEAST_POINTS = 3
_VALLEY = 0.4  # chosen with benchmarks/lr_quality.py


def _minimum(lrs: Sequence[float], _xs: Sequence[float], losses: Sequence[float]) -> float:
    return lrs[losses.index(min(losses))] / 10


def _steepest(lrs: Sequence[float], xs: Sequence[float], losses: Sequence[float]) -> float:
    def slope(at: int) -> float:
        left, right = max(at - 1, 0), min(at + 1, len(xs) - 1)
        return (losses[right] - losses[left]) / (xs[right] - xs[left])

    return lrs[min(range(len(xs)), key=slope)]


def _valley(lrs: Sequence[float], xs: Sequence[float], losses: Sequence[float]) -> float:
    # Each half guards the other. Adam's loss creeps on down long past its best rate, which
    # misleads the minimum; SGD's may drop only just before it blows up, which misleads the share.
    bottom = losses.index(min(losses))
    top = max(losses[: bottom + 1])
    above = [at for at in range(bottom) if losses[at] > top - _VALLEY * (top - losses[bottom])]
    return min(lrs[above[-1] + 1 if above else bottom], _minimum(lrs, xs, losses))


METHODS: dict[str, Callable[[Sequence[float], Sequence[float], Sequence[float]], float]] = {
    "minimum": _minimum,
    "steepest": _steepest,
    "valley": _valley,
}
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
        fastest. "valley" is where it has come 40% of the way down, or "minimum" if that is less.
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
        return METHODS[method](lrs, xs, [self.losses[at] for at in points])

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
