"""Reading a run's curves back from any of the three logs."""

import csv
import importlib
import io
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import trainbus as tb
from trainbus.files import parse_json
from trainbus.inspection import printable
from trainbus.storage import Location, locate
from trainbus_report._rows import PLACE

T = TypeVar("T")

_SCOPES = ("step", "epoch", "partial")

Curves = dict[str, list[tuple[float, float]]]
"""Each metric's steps and values."""


def read_each(names: Sequence[str], read: Callable[[Location], T]) -> dict[str, T]:
    """Return what `read` gives for each run. What is no run is named, and passed over."""
    found = {}
    for name in names:
        try:
            run = locate(name, "run")
            found[str(run)] = read(run)
        except (tb.ConfigurationError, OSError) as error:
            if len(names) == 1:
                raise
            print(printable(f"Passed over: {error}"), file=sys.stderr)
    if not found:
        raise tb.ConfigurationError("None of these is a run.")
    return found


def read_curves(run: Location) -> Curves:
    files = [run] if run.is_file() else [run / "metrics.csv", run / "metrics.jsonl"]
    for file in files:
        if file.is_file():
            return _from_records(file)
    inside: list[Location] = [*run.iterdir()] if run.is_dir() else []
    if events := [file for file in inside if file.name.startswith("events.out.tfevents.")]:
        if isinstance(run, Path):
            return _from_events(run)
        with tempfile.TemporaryDirectory(prefix="trainbus-") as folder:
            for file in events:
                (run / file.name).download(Path(folder, file.name))
            return _from_events(Path(folder))
    raise tb.ConfigurationError(
        f"{run} holds no metrics.csv, metrics.jsonl or TensorBoard events. Give the folder that "
        "CSVLog, JSONLog or TensorBoard wrote to."
    )


def _from_records(file: Location) -> Curves:
    raw = file.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")  # A spreadsheet has saved it again.
    curves: Curves = {}
    faults: dict[str, ValueError] = {}
    records = _json_records if text.lstrip().startswith("{") else _csv_records
    try:
        for line, record in records(text):
            if record.get("scope", "step") not in _SCOPES:
                continue  # Someone added this row, perhaps as a total.
            for name, value in record.items():
                if name in PLACE or value in ("", None):
                    continue
                step = _number(record.get("step"), line)
                try:
                    point = step, _number(value, line)
                except ValueError as fault:
                    faults.setdefault(name, fault)
                else:
                    curves.setdefault(name, []).append(point)
        for name, first in faults.items():
            if name in curves or not curves:  # A column without any number holds notes.
                raise first
    except (ValueError, csv.Error) as error:
        raise tb.ConfigurationError(f"{file} is not a log of metrics: {error}.") from error
    return curves


def _json_records(text: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, dict(parse_json(line))
        except (ValueError, TypeError) as error:
            if number < len(lines):  # The run may still be writing the last line.
                raise ValueError(f"line {number} is not a JSON object: {error}") from error


def _csv_records(text: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        headers = (row for row in reader if "step" in (cell.strip().lower() for cell in row))
        if header := next(headers, None):
            break
    else:
        raise ValueError("it has no `step` column")
    names = [cell.strip() for cell in header]
    for place in PLACE:  # Only one column is the place. Another spelling of it is a metric.
        spellings = [at for at, name in enumerate(names) if name.lower() == place]
        if spellings and place not in names:
            names[spellings[0]] = place
    names = [name.removeprefix("'") for name in names]
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells[len(names) :]):
            raise ValueError(f"line {reader.line_num} has more cells than the header")
        if delimiter != ",":  # A comma is then the decimal sign.
            cells = [re.sub(r"^(-?\d+),(\d+([eE][-+]?\d+)?)$", r"\1.\2", cell) for cell in cells]
        yield reader.line_num, {n: cell for n, cell in zip(names, cells, strict=False) if n}


def _number(value: Any, line: int) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"line {line} has {value!r} where a number belongs") from None


def _from_events(run: Path) -> Curves:
    try:
        module = importlib.import_module("tensorboard.backend.event_processing.event_accumulator")
    except ImportError as error:
        raise tb.ConfigurationError("Reading events needs the `tensorboard` extra.") from error
    events = module.EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
