"""The `trainbus compare` command."""

import argparse
import csv
import difflib
import json
import sys
from collections.abc import Sequence
from typing import Any

import trainbus as tb
from trainbus.inspection import printable
from trainbus.options import usual_mode
from trainbus.storage import Location
from trainbus_report._csv import text_cell
from trainbus_report._reading import read_each
from trainbus_report._record_file import FILE, read_record
from trainbus_report._settings import flat_settings
from trainbus_report._table import table

Run = dict[str, Any]

# These options say where a run is kept, which always differs.
_PLACES = (".directory", ".resume", ".overwrite", ".run_name")


def main(arguments: Sequence[str]) -> None:
    """Print the settings in which runs differ, and their final and best metrics."""
    parser = argparse.ArgumentParser("trainbus compare", description=main.__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a folder that holds a run.json")
    parser.add_argument("--sort", metavar="METRIC", help="by its best value, or else its final one")
    parser.add_argument(
        "--mode", choices=("min", "max"), help="default: as recorded, or by its name"
    )
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the metrics to show")
    parser.add_argument("--format", choices=("table", "csv", "json"), default="table")
    options = parser.parse_args(arguments)
    records = read_each(options.runs, _record_in)
    runs = _summaries(records)
    metrics = list(dict.fromkeys(name for run in runs for name in (*run["final"], *run["best"])))
    for name in filter(None, [options.sort, *(options.only or ())]):
        if name not in metrics:
            close = difflib.get_close_matches(name, metrics, 8, 0)
            raise tb.ConfigurationError(
                f"No run has the metric {name!r}. The closest are: {close}."
            )
    if options.sort:
        mode = options.mode or _recorded_mode(records, options.sort)
        runs.sort(key=lambda run: _rank(records[run["run"]], options.sort, mode))
    for run in runs if options.only else ():
        for part in ("final", "best"):
            run[part] = {name: run[part][name] for name in options.only if name in run[part]}
    if options.format == "json":
        print(json.dumps(runs, indent=1))
    elif options.format == "csv":
        cells = (
            [text_cell(printable(cell)) if isinstance(cell, str) else cell for cell in row]
            for row in _rows(runs)
        )
        csv.writer(sys.stdout, lineterminator="\n").writerows(cells)
    else:
        print("\n".join(table(_rows(runs))))


def _record_in(run: Location) -> Run:
    file = run if run.suffix == ".json" and run.is_file() else run / FILE
    if not file.is_file():
        raise tb.ConfigurationError(
            f"{run} holds no {FILE}. Give the folders that RunRecord wrote to, as in runs/*."
        )
    return read_record(file)


def _summaries(records: dict[str, Run]) -> list[Run]:
    settings = [_settings_through_resumes(record) for record in records.values()]
    differing = [
        name
        for name in dict.fromkeys(name for each in settings for name in each)
        if not (name.startswith("plugins.") and name.endswith(_PLACES))
        if any(each.get(name) != settings[0].get(name) for each in settings)
    ]
    return [
        {
            "run": name,
            "status": record["status"],
            "step": record["step"],
            "hyperparameters": {key: own[key] for key in differing if key in own},
            "final": record["final"],
            "best": {key: best["value"] for key, best in record["best"].items()},
        }
        for (name, record), own in zip(records.items(), settings, strict=True)
    ]


def _settings_through_resumes(record: Run) -> dict[str, Any]:
    """Show a setting that a resume changed as "0.01 -> 0.5", since neither value made the run.

    A limit is the exception, because a run that was extended has simply reached the later one.
    """
    values: dict[str, list[Any]] = {}
    for start in record["starts"]:
        for name, (before, after) in start.get("changed", {}).items():
            if start["first_step"] and not name.startswith("trainer.max_"):
                values.setdefault(name, [before]).append(after)
    return flat_settings(record) | {k: " -> ".join(map(str, v)) for k, v in values.items()}


def _recorded_mode(records: dict[str, Run], metric: str) -> str:
    modes = {r["best"][metric]["mode"] for r in records.values() if metric in r["best"]}
    if len(modes) > 1:
        raise tb.ConfigurationError(f"The runs disagree on which {metric} is better. Give --mode.")
    if mode := next(iter(modes), None) or usual_mode(metric):
        return str(mode)
    raise tb.ConfigurationError(
        f"Neither the records nor its name say whether a higher or a lower {metric!r} is better. "
        "Give --mode max or --mode min."
    )


def _rank(record: Run, metric: str, mode: str) -> tuple[bool, float]:
    """Put the best first, and the runs without a finite value last."""
    best = record["best"].get(metric, {})
    value = best["value"] if best.get("mode") == mode else record["final"].get(metric)
    if not isinstance(value, (int, float)):
        return True, 0.0
    return False, value if mode == "min" else -value


def _rows(runs: list[Run]) -> list[list[Any]]:
    """Return the header, and a row for each run. A metric's best stands beside its final value."""

    def names(part: str) -> dict[str, None]:
        return dict.fromkeys(name for run in runs for name in run[part])

    columns = [("hyperparameters", name) for name in names("hyperparameters")]
    final, best = names("final"), names("best")
    for name in final | best:
        columns += [("final", name)] * (name in final) + [("best", name)] * (name in best)
    header = [f"best {name}" if part == "best" else name for part, name in columns]
    rows = [["run", "status", "step", *header]]
    for run in runs:
        cells = (run[part].get(name) for part, name in columns)
        simple = (json.dumps(c) if isinstance(c, (list, dict)) else c for c in cells)
        rows.append([run["run"], run["status"], run["step"], *simple])
    return rows
