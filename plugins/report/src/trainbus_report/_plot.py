"""The `trainbus plot` command."""

import argparse
import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import trainbus as tb
from trainbus.files import replacing
from trainbus.inspection import printable
from trainbus.storage import Location, locate
from trainbus_report._reading import Curves, read_curves, read_each

_DASHES = ("-", "--", ":", "-.")
_MOST_IN_LEGEND = 10 * len(_DASHES)  # More runs than this would share styles.


def main(arguments: Sequence[str]) -> None:
    """Draw the curves of a run, or of several over one another, to a picture."""
    parser = argparse.ArgumentParser("trainbus plot", description=main.__doc__)
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a log's folder, or its .csv or .jsonl file"
    )
    parser.add_argument(
        "-o",
        "--output",
        help="a .png, .svg or .pdf file; default: metrics.png beside the log, or runs.png",
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the metrics to draw")
    options = parser.parse_args(arguments)
    runs = read_each(options.runs, _curves_of)
    known = list(dict.fromkeys(name for curves in runs.values() for name in curves))
    if unknown := [name for name in options.only or () if name not in known]:
        raise tb.ConfigurationError(f"There is no {unknown[0]!r}. The metrics are: {known}.")
    names = options.only or known
    if len(options.runs) == 1:
        run, (curves,) = locate(options.runs[0], "run"), runs.values()
        usual: object = run.with_suffix(".png") if run.is_file() else run / "metrics.png"
        drawing = figure({name: curves[name] for name in names})
    else:
        usual, drawing = "runs.png", overlay(runs, names)
    output = locate(options.output or usual, "output")
    kind = output.suffix[1:].lower() or "png"
    if kind not in (kinds := drawing.canvas.get_supported_filetypes()):
        raise tb.ConfigurationError(
            f"There is no picture format {kind!r}. End the name in one of: {', '.join(kinds)}."
        )
    with replacing(output) as file:
        drawing.savefig(file, dpi=120, format=kind)
    print(printable(output))


def _curves_of(run: Location) -> Curves:
    if not (curves := read_curves(run)):
        raise tb.ConfigurationError(f"{run} has no values yet.")
    return {name: _in_order(points) for name, points in curves.items()}


def _in_order(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Leave out what a new trainer evaluated after the fit, which it logged as step 0."""
    trained = next((at for at, (step, _) in enumerate(points) if step), len(points))
    return points[:trained] + sorted((p for p in points[trained:] if p[0]), key=lambda p: p[0])


def figure(curves: Curves) -> Any:
    """Return a panel for each metric. `NAME_step` and `NAME_epoch` share one."""
    panels: dict[str, list[str]] = {}
    for name in curves:
        panels.setdefault(name.removesuffix("_step").removesuffix("_epoch"), []).append(name)
    drawing = _panels([title if len(names) > 1 else names[0] for title, names in panels.items()])
    for axes, (title, names) in zip(drawing.axes, panels.items(), strict=True):
        lines = [_line(axes, curves[name]) for name in names]
        if len(names) > 1:
            axes.legend(lines, [name.removeprefix(title).lstrip("_") or "value" for name in names])
    return drawing


def overlay(runs: Mapping[str, Curves], names: Sequence[str]) -> Any:
    """Return a panel for each metric, with a line for each run in the same style throughout."""
    drawing, lines = _panels(names), {}
    for number, (run, curves) in enumerate(runs.items()):
        style = {
            "color": f"C{number % 10}",
            "linestyle": _DASHES[(number + number // 10 * 3) % len(_DASHES)],
        }
        for axes, name in zip(drawing.axes, names, strict=True):
            if name in curves:
                lines[printable(run)] = _line(axes, curves[name], **style)
    if len(lines) <= _MOST_IN_LEGEND:
        legend = drawing.legend(
            lines.values(), ["run"] * len(lines), loc="outside right upper", fontsize="small"
        )
        for text, run in zip(legend.get_texts(), lines, strict=True):
            text.set(text=run, parse_math=False)  # As a label, `_a` would vanish and `$a$` change.
        drawing.set_figwidth(drawing.get_figwidth() + 0.6 + 0.07 * max(map(len, lines)))
    return drawing


def _line(axes: Any, points: Sequence[tuple[float, float]], **style: str) -> Any:
    marker = "." if len(points) < 60 else ""
    return axes.plot(*zip(*points, strict=True), marker=marker, lw=1, **style)[0]


def _panels(titles: Sequence[str]) -> Any:
    try:
        module = importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise tb.ConfigurationError(
            "Plotting needs matplotlib. Install trainbus with its `plot` extra, or run "
            "`pip install matplotlib`."
        ) from error
    columns = math.ceil(math.sqrt(len(titles)))
    rows = math.ceil(len(titles) / columns)
    drawing = module.Figure(figsize=(4.2 * columns, 2.9 * rows), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = drawing.add_subplot(rows, columns, number)
        axes.set_title(printable(title), parse_math=False)
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    return drawing
