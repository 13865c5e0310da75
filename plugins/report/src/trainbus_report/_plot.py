"""Drawing runs: `plot`, and the command of that name."""

import argparse
import functools
import importlib
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import trainbus as tb
from trainbus.files import replacing
from trainbus.inspection import printable
from trainbus.storage import locate
from trainbus_report._arrays import array_of
from trainbus_report._history import Run, history, place_of
from trainbus_report._reading import Curve, Curves, read_each

_DASHES = ("-", "--", ":", "-.")
_MOST_IN_LEGEND = 10 * len(_DASHES)  # More runs than this would share styles.
_MOST_PANELS = 64
_STAGE = re.compile(r"^(train(ing)?|val(id(ation)?)?|test|eval)[_/](?=.)|(?<=.)_(step|epoch)$")


def plot(*runs: Run, only: Sequence[str] | None = None) -> Any:
    """Return a matplotlib figure of a run, or of several over one another. A notebook shows it.

    Args:
        runs: Each is a trainer that has a log, or a log's folder or file.
        only: The metrics to draw. By default all are.
    """
    if not runs:
        raise tb.ConfigurationError('`plot` needs a run, as in plot("runs/a") or plot(trainer).')
    curves = {str(place_of(run)): history(run) for run in runs}
    drawing = _drawn(curves, [only] if isinstance(only, str) else only, several=len(runs) > 1)
    drawing._repr_png_ = functools.partial(_png, drawing)
    return drawing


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
    runs, several = read_each(options.runs, history), len(options.runs) > 1
    drawing, first = _drawn(runs, options.only, several=several), locate(options.runs[0], "run")
    usual: object = "runs.png"
    if not several:
        usual = first.with_suffix(".png") if first.is_file() else first / "metrics.png"
    output = locate(options.output or usual, "output")
    kind = output.suffix[1:].lower() or "png"
    if kind not in (kinds := drawing.canvas.get_supported_filetypes()):
        raise tb.ConfigurationError(
            f"There is no picture format {kind!r}. End the name in one of: {', '.join(kinds)}."
        )
    with replacing(output) as file:
        drawing.savefig(file, dpi=120, format=kind)
    print(printable(output))


def _png(drawing: Any) -> bytes:
    drawing.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _drawn(runs: Mapping[str, Curves], only: Sequence[str] | None, *, several: bool) -> Any:
    known = dict.fromkeys(name for curves in runs.values() for name in curves)
    arrays: dict[str, list[str]] = {}
    for name in known:
        arrays.setdefault(array_of(name, known)[0], []).append(name)
    if unknown := [name for name in only or () if name not in known and name not in arrays]:
        raise tb.ConfigurationError(f"There is no {unknown[0]!r}. The metrics are: {[*arrays]}.")
    if only:
        names = [name for wanted in only for name in arrays.get(wanted, [wanted])]
    else:  # Over one another, runs have no room for the elements of vectors.
        names = _loss_first(name for name in known if not (several and array_of(name, known)[1]))
    if several:
        return overlay(runs, names or list(known))
    (curves,) = runs.values()
    return figure({name: curves[name] for name in names})


def _loss_first(names: Iterable[str]) -> list[str]:
    def rank(name: str) -> tuple[bool, ...]:
        stem = _STAGE.sub("", name)
        return stem != "loss", "loss" not in stem, stem.split("/")[0] in ("lr", "steps_per_second")

    return sorted(names, key=rank)


def figure(curves: Curves) -> Any:
    """Return a panel for each metric. Its stages share one, and so do a vector's elements."""
    panels: dict[tuple[str, int], list[str]] = {}
    for name in curves:
        array, place = array_of(name, curves)
        title = array if place else "lr" if name.startswith("lr/") else _STAGE.sub("", name)
        panels.setdefault((title, len(place)), []).append(name)
    drawing = _panels([key[0] if len(names) > 1 else names[0] for key, names in panels.items()])
    for axes, ((title, ndim), names) in zip(drawing.axes[:], panels.items(), strict=True):
        if ndim == 2 and len(names) > 1:
            _matrix(axes, {array_of(name, curves)[1]: curves[name] for name in names})
            continue
        lines = [_line(axes, curves[name]) for name in names]
        if 1 < len(names) <= 10:
            labels = [name.removeprefix(f"{title}/") for name in names]
            few = sum(len(curves[name].steps) for name in names) < 20_000  # "best" reads them all.
            style = {"loc": "best" if few else "upper right", "ncols": 1 + len(lines) // 6}
            _label(axes.legend(lines, ["line"] * len(lines), fontsize="small", **style), labels)
    return drawing


def _matrix(axes: Any, cells: Mapping[tuple[int, ...], Curve]) -> None:
    """Draw the last values."""
    rows, columns = (sorted({place[axis] for place in cells}) for axis in (0, 1))
    last = {place: curve.values[-1] for place, curve in cells.items()}
    picture = axes.imshow([[last.get((r, c), math.nan) for c in columns] for r in rows])
    axes.figure.colorbar(picture, ax=axes)
    axes.set_xlabel(f"at step {max(curve.steps[-1] for curve in cells.values()):.0f}")
    axes.locator_params(integer=True)
    axes.grid(visible=False)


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
        _label(legend, lines)
        drawing.set_figwidth(drawing.get_figwidth() + 0.6 + 0.07 * max(map(len, lines)))
    return drawing


def _label(legend: Any, labels: Iterable[str]) -> None:
    """As a line's own label, `_a` would vanish and `$a$` change."""
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=printable(label), parse_math=False)


def _line(axes: Any, curve: Curve, **style: str) -> Any:
    marker = "." if len(curve.steps) < 60 else ""
    return axes.plot(*map(np.array, curve), marker=marker, lw=1, **style)[0]


def _panels(titles: Sequence[str]) -> Any:
    try:
        module = importlib.import_module("matplotlib.figure")
    except ImportError as error:
        raise tb.ConfigurationError(
            "Plotting needs matplotlib. Install trainbus with its `plot` extra, or run "
            "`pip install matplotlib`."
        ) from error
    if len(titles) > _MOST_PANELS:
        raise tb.ConfigurationError(
            f"That would be {len(titles):,} panels, and a picture has {_MOST_PANELS} at most. Name "
            "the metrics to draw with `--only`, or in Python with `only=`."
        )
    columns = math.ceil(math.sqrt(len(titles)))
    rows = math.ceil(len(titles) / columns)
    drawing = module.Figure(figsize=(4.2 * columns, 2.9 * rows), layout="constrained")
    for number, title in enumerate(titles, 1):
        axes = drawing.add_subplot(rows, columns, number)
        axes.set_title(printable(title), parse_math=False)
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    return drawing
