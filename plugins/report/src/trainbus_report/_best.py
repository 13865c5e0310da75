"""The best value that each metric has had."""

import math
from collections.abc import Mapping
from typing import Any

import trainbus as tb
from trainbus.options import usual_mode
from trainbus_report._rows import Row


def monitored_modes(trainer: tb.Trainer) -> dict[str, str]:
    """Return "min" or "max" for each metric that a plugin monitors, as `Checkpoint` does."""
    pairs = (
        (getattr(plugin, "monitor", None), getattr(plugin, "mode", None))
        for plugin in trainer.plugins.values()
    )
    return {name: mode for name, mode in pairs if isinstance(name, str) and mode in ("min", "max")}


def update_best(best: dict[str, dict[str, Any]], row: Row, modes: Mapping[str, str]) -> None:
    """Take in an epoch's row. A metric whose better direction is unknown has no best."""
    for name, value in row["values"].items():
        mode = modes.get(name) or usual_mode(name, row.get("higher_is_better", {}).get(name))
        if mode is None or not math.isfinite(value):
            continue
        old = best.get(name)
        sign = 1 if mode == "min" else -1
        if old is None or old["mode"] != mode or sign * value < sign * old["value"]:
            best[name] = {"value": value, "mode": mode, "step": row["step"], "epoch": row["epoch"]}
