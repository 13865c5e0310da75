"""How many updates the whole training will make."""

from collections.abc import Callable

from trainbus._bus.bus import Bus
from trainbus._state.run_state import RunState

_ASKED_ONE_BY_ONE = 2048  # After so many epochs, a window size is taken to change only seldom.


def total_steps(state: RunState, bus: Bus) -> int | None:
    """Return the number of updates if none is skipped, or None if it cannot be known."""
    if not state.known_total:
        limits = state.limits
        totals = [] if limits.max_steps is None else [limits.max_steps]
        epochs = 1 if limits.fast_dev_run else limits.max_epochs
        batches = state.longest_epoch
        if epochs is not None and batches is not None:
            batches = min(batches, limits.batches("train") or batches)
            # Each epoch makes a step at least, so later ones than `max_steps` cannot matter.
            epochs = int(min(epochs, *totals, 2**62))
            steps = epochs * batches
            if size := bus.active.window_size:
                steps = _summed(lambda epoch: -(-batches // size(epoch)), epochs)
            totals += [] if steps is None else [steps]
        state.known_total = (min(totals, default=None),)
    return state.known_total[0]


def _summed(steps_in: Callable[[int], int], epochs: int) -> int | None:
    """Add up the epochs' steps. Long stretches that look constant are not asked about in full."""
    first = min(epochs, _ASKED_ONE_BY_ONE)
    total = sum(map(steps_in, range(first)))
    stretches = [(first, epochs)] if first < epochs else []
    for _ in range(4 * _ASKED_ONE_BY_ONE):
        if not stretches:
            return total
        start, end = stretches.pop()
        middle = (start + end) // 2
        probes = {start, min(start + 1, end - 1), middle, end - 1}
        if len(found := set(map(steps_in, probes))) == 1:
            total += found.pop() * (end - start)
        else:
            stretches += [(start, middle), (middle, end)]
    return None
