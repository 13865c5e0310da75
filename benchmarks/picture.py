"""The README's picture: the time of a fine-tune under each engine."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {
    "plain": "Plain PyTorch loop",
    "lightning": "Lightning",
    "transformers": "transformers' Trainer",
    "group_by_length": "the same, with group_by_length\n(trains on other batches)",
    "trainbus": "trainbus",
    "regroup": "trainbus with Regroup\n(the same updates)",
}


def draw(title: str, ratios: Mapping[str, float], file: Path) -> None:
    engines = [engine for engine in LABELS if engine in ratios]
    figure = Figure((7.5, 3.4), layout="constrained")
    axes = figure.add_subplot()
    colours = ["#1f6fb5" if engine in ("trainbus", "regroup") else "#b0b6bd" for engine in engines]
    bars = axes.barh([LABELS[e] for e in engines], [ratios[e] for e in engines], color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=4)
    axes.invert_yaxis()
    axes.set_xlabel("Time of an update, as a share of the plain loop's (lower is faster)")
    axes.set_title(title, loc="left", fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
