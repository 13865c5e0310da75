"""The `trainbus plot` command."""

import argparse
import importlib
import io
import math
from collections.abc import Sequence
from typing import Any

import trainbus as tb
from trainbus.inspection import printable
from trainbus.storage import locate
from trainbus_report._reading import Curves, read_curves


def main(arguments: Sequence[str]) -> None:
    """Draw a run's curves to a PNG."""
    parser = argparse.ArgumentParser("trainbus plot", description=main.__doc__)
    parser.add_argument("run", help="a log's folder, or its .csv or .jsonl file")
    parser.add_argument("-o", "--output", help="default: metrics.png beside the log")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the metrics to draw")
    options = parser.parse_args(arguments)
    run = locate(options.run, "run")
    curves = read_curves(run)
    if not curves:
        raise tb.ConfigurationError(f"{run} has no values yet.")
    if unknown := [name for name in options.only or () if name not in curves]:
        raise tb.ConfigurationError(f"There is no {unknown[0]!r}. The metrics are: {list(curves)}.")
    beside = run.with_suffix(".png") if run.is_file() else run / "metrics.png"
    output, png = locate(options.output or beside, "output"), io.BytesIO()
    drawing = figure({name: curves[name] for name in options.only or curves})
    drawing.savefig(png, dpi=120, format="png")
    output.write_bytes(png.getvalue())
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
