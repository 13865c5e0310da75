"""A run's curves, for a script or a notebook."""

import os

import trainbus as tb
from trainbus.storage import Location, locate
from trainbus_report._log import Log
from trainbus_report._reading import Curve, Curves, read_curves

Run = tb.Trainer | str | os.PathLike[str] | Location


def history(run: Run) -> dict[str, Curve]:
    """Return each metric's `steps` and `values`, in the order of the steps.

    Args:
        run: A trainer that has a `CSVLog`, a `JSONLog` or `TensorBoard`, or the folder or the file
            of such a log.
    """
    place = place_of(run)
    curves: Curves = read_curves(place)
    if not curves:
        raise tb.ConfigurationError(f"{place} has no values yet.")
    return {name: _in_order(curve) for name, curve in curves.items()}


def place_of(run: Run) -> Location:
    if not isinstance(run, tb.Trainer):
        return locate(run, "run")
    logs = [plugin for plugin in run.plugins.values() if isinstance(plugin, Log)]
    if not logs:
        raise tb.ConfigurationError(
            'This trainer keeps no history. Add a log to its plugins, as in CSVLog("runs/a").'
        )
    return min(logs, key=lambda log: log.folder_rank).path


def _in_order(curve: Curve) -> Curve:
    """Leave out what a new trainer evaluated after the fit, which it logged as step 0."""
    steps, values = curve
    if steps == sorted(steps):
        return curve
    trained = next(at for at, step in enumerate(steps) if step)
    later = sorted((at for at in range(trained, len(steps)) if steps[at]), key=steps.__getitem__)
    kept = [*range(trained), *later]
    return Curve([steps[at] for at in kept], [values[at] for at in kept])
