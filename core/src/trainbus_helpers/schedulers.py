"""What torch's schedulers hold."""

from collections.abc import Iterable
from typing import Any


def with_inner_schedulers(schedulers: Iterable[Any]) -> list[Any]:
    """Return the schedulers, and those inside a `SequentialLR` or a `ChainedScheduler`."""
    found = list(schedulers)
    for each in found:
        found += getattr(each, "_schedulers", ())
    return found
