"""The best value that each metric has had."""

import math
import re
from collections.abc import Mapping
from typing import Any

import trainbus as tb
from trainbus_report._rows import Row

_MODES_BY_WORD = {
    "min": {"loss", "error", "perplexity", "ppl", "mse", "mae", "rmse", "nll", "wer", "cer"},
    "max": {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "iou", "dice", "bleu"},
}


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
        mode = modes.get(name) or _mode_by_name(name)
        if mode is None or not math.isfinite(value):
            continue
        old = best.get(name)
        sign = 1 if mode == "min" else -1
        if old is None or old["mode"] != mode or sign * value < sign * old["value"]:
            best[name] = {"value": value, "mode": mode, "step": row["step"], "epoch": row["epoch"]}


def _mode_by_name(name: str) -> str | None:
    words = set(re.findall("[a-z0-9]+", name.lower()))
    modes = [mode for mode, known in _MODES_BY_WORD.items() if words & known]
    return modes[0] if modes else None
