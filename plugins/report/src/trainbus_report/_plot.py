"""The `trainbus plot` command."""

import argparse
import importlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trainbus as tb
from trainbus.inspection import printable
from trainbus_report._reading import Curves, read_curves


def main(arguments: Sequence[str]) -> None:
    """Draw a run's curves to a PNG."""
    parser = argparse.ArgumentParser("trainbus plot", description=main.__doc__)
    parser.add_argument("run", type=Path, help="a log's folder, or its .csv or .jsonl file")
    parser.add_argument("-o", "--output", type=Path, help="default: metrics.png beside the log")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the metrics to draw")
    options = parser.parse_args(arguments)
    curves = read_curves(options.run)
    if not curves:
        raise tb.ConfigurationError(f"{options.run} has no values yet.")
    if unknown := [name for name in options.only or () if name not in curves]:
        raise tb.ConfigurationError(f"There is no {unknown[0]!r}. The metrics are: {list(curves)}.")
    beside = (
        options.run.with_suffix(".png") if options.run.is_file() else options.run / "metrics.png"
    )
    output = options.output or beside
    figure({name: curves[name] for name in options.only or curves}).savefig(
        output, dpi=120, format="png"
    )
    print(output)


def figure(curves: Curves) -> Any:
    """Return a panel for each metric. `NAME_step` and `NAME_epoch` share one."""
    try:
        module = importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise tb.ConfigurationError(
            "Plotting needs matplotlib. Install trainbus with its `plot` extra, or run "
            "`pip install matplotlib`."
        ) from error
    panels: dict[str, list[str]] = {}
    for name in curves:
        panels.setdefault(name.removesuffix("_step").removesuffix("_epoch"), []).append(name)
    columns = math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    drawing = module.Figure(figsize=(4.2 * columns, 2.9 * rows), layout="constrained")
    for number, (title, names) in enumerate(panels.items(), 1):
        axes = drawing.add_subplot(rows, columns, number)
        lines = [
            axes.plot(
                *zip(*curves[n], strict=True), marker="." if len(curves[n]) < 60 else "", lw=1
            )[0]
            for n in names
        ]
        axes.set_title(printable(title if len(names) > 1 else names[0]), parse_math=False)
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
        if len(names) > 1:
            axes.legend(lines, [name.removeprefix(title).lstrip("_") or "value" for name in names])
    return drawing
