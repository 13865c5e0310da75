"""How many updates the whole training will make."""

import warnings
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
            steps: int | None = epochs * batches
            if "window_full" in bus.provided:
                steps = None
            elif bus.active.window_size:
                steps = _steps_in_windows(state, bus, epochs, batches)
            if steps is not None:
                totals.append(steps)
            elif not (totals and totals[0] <= epochs):
                totals = []  # Either limit may come first.
        state.known_total = (min(totals, default=None),)
    return state.known_total[0]


def check_planned_size(state: RunState, size: int) -> None:
    """Withdraw the total if a window's size is not the one that it was worked out from."""
    if state.planned_windows.get(state.progress.epoch, size) == size:
        return
    (total,), state.planned_windows = state.known_total or (None,), {}
    if total is not None and state.limits.max_epochs is not None:
        state.known_total = (None,)
        if state.schedulers:
            warnings.warn(
                f"`window_size` has changed within an epoch, so `total_steps` was wrong to say "
                f"{total}, and is None from now on. Have the provider ask for `trainer`, and size "
                "your schedule by `max_steps`.",
                stacklevel=2,
            )


def _steps_in_windows(state: RunState, bus: Bus, epochs: int, batches: int) -> int | None:
    """Return the updates of so many epochs, or None if a size depends on more than the epoch."""
    provider = bus.provider("window_size")
    if provider and set(provider.arguments) - {"epoch"} and not provider.traits.window_by_epoch:
        return None
    planned = state.planned_windows = {}

    def steps_in(epoch: int) -> int:
        planned[epoch] = bus.hook.window_size(epoch)
        return -(-batches // planned[epoch])

    return _summed(steps_in, epochs)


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
