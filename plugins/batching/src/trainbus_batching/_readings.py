"""Comparing the losses and the gradients that two trials of a training step gave."""

import math
from collections.abc import Sequence

import attrs

from trainbus.shortcuts import gradients
from trainbus_batching._trial import ZERO, Trial, is_close

_SUSPECT = 1e-3  # A false alarm would end a run, and a router's tie can cause a smaller gap.

_Mean = tuple[float, list[gradients.Gradients]]


@attrs.frozen
class Reading:
    """One pass's loss, its weight, and some of the values of its gradient."""

    loss: float
    weight: float
    sampled: gradients.Gradients
    weighted: bool


def gap_of(whole: Trial, parts: Trial, zero: float = ZERO) -> str | None:
    """Describe how two trials' updates differ. It is "" if they agree, and None if unknown.

    With `zero=0`, the gradients get no allowance for the rounding of a loss that is near 0.
    """
    for expected, found in zip(_means(whole), _means(parts), strict=True):
        if not expected:
            return None
        if not found:
            return "no finite loss or gradient"
        if not is_close(expected[0], found[0], whole.tolerance):
            return f"the loss {found[0]:.6g} in place of {expected[0]:.6g}"
        slack = zero / max(abs(expected[0]), ZERO)  # Rounding grows as the loss nears 0.
        if gap := gradients.difference(expected[1], found[1], whole.tolerance, slack):
            return gap
    return ""


def is_suspect(whole: Trial, parts: Trial) -> bool:
    """Return whether the losses alone are clearly apart."""
    return any(
        expected and found and not is_close(expected[0], found[0], max(_SUSPECT, whole.tolerance))
        for expected, found in zip(_means(whole), _means(parts), strict=True)
    )


def _means(trial: Trial) -> list[_Mean | None]:
    """Return one for each optimizer."""
    return [_mean(readings) for readings in zip(*trial.results, strict=True)]


def _mean(readings: Sequence[Reading | None]) -> _Mean | None:
    """Return the weighted mean of the losses, and the terms of its gradient."""
    counted = [reading for reading in readings if reading and reading.weight]
    if not counted:
        return None
    total = sum(reading.weight for reading in counted)
    loss = sum(reading.loss * reading.weight for reading in counted) / total
    terms: list[gradients.Gradients] = [
        {name: values * (reading.weight / total) for name, values in reading.sampled.items()}
        for reading in counted
    ]
    size = sum(float(values.sum()) for term in terms for values in term.values())
    return (loss, terms) if math.isfinite(loss + size) else None
