"""The benchmarks' pictures."""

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
JOBS = {
    "few-shot": "Few-shot examples",
    "grpo": "GRPO's update",
    "dpo": "DPO",
    "system": "A long system prompt",
    "chat": "Chat",
    "dense": "Nothing to share",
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


def draw_jobs(jobs: Mapping[str, Mapping[str, float]], file: Path) -> None:
    """Draw trainbus beside the fastest of TRL's and transformers' settings, for each job."""
    peers = [
        min(v for k, v in job.items() if k.startswith(("trl", "trainer"))) for job in jobs.values()
    ]
    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.add_subplot()
    for shift, label, colour, ratios in (
        (-0.2, "Best of TRL and Trainer", "#b0b6bd", peers),
        (0.2, "trainbus", "#1f6fb5", [job["trainbus"] for job in jobs.values()]),
    ):
        places = [at + shift for at in range(len(jobs))]
        axes.bar_label(
            axes.barh(places, ratios, 0.4, color=colour, label=label), fmt="%.2f", padding=4
        )
    axes.set_yticks(range(len(jobs)), [JOBS.get(name, name) for name in jobs])
    axes.invert_yaxis()
    axes.legend(loc="upper right", frameon=False)
    axes.set_xlim(0, 1.45)
    axes.set_xlabel("CPU time of an update, as a share of the plain loop's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)
