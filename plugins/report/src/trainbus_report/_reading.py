"""Reading a run's curves back from any of the three logs."""

import csv
import importlib
import io
import itertools
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import trainbus as tb
from trainbus.files import parse_json
from trainbus.inspection import printable
from trainbus.storage import Location, locate
from trainbus_report._mirror import fetch
from trainbus_report._rows import PLACE

T = TypeVar("T")

_SCOPES = ("step", "epoch", "partial")
_BLOCK = 500  # So many rows are turned into columns at a time.
_DECIMAL_COMMA = re.compile(r"^\s*(-?\d+),(\d+([eE][-+]?\d+)?)\s*$")

_Block = tuple[Sequence[int], Mapping[str, Sequence[Any]]]
"""Some rows' line numbers, and their cells by column."""


class Curve(NamedTuple):
    """One metric's values in a run.

    Args:
        steps: How many updates had been made at each value.
        values: The values.
    """

    steps: list[float]
    values: list[float]


Curves = dict[str, Curve]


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
                Path(folder, file.name).write_bytes(_contents(file))
            return _from_events(Path(folder))
    raise tb.ConfigurationError(
        f"{run} holds no metrics.csv, metrics.jsonl or TensorBoard events. Give the folder that "
        "CSVLog, JSONLog or TensorBoard wrote to."
    )


def _contents(file: Location) -> bytes:
    if isinstance(file, Path):
        return file.read_bytes()
    parts = {f".parts/{part.name}" for part in (file.parent / ".parts").iterdir()}
    return fetch(file.parent, file.name, parts)[0]


def _from_records(file: Location) -> Curves:
    raw = _contents(file)
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")  # A spreadsheet has saved it again.
    curves: Curves = {}
    faults: dict[str, ValueError] = {}
    blocks = _json_blocks if re.match(r"\s*\{", text) else _csv_blocks
    try:
        for lines, columns in blocks(text):
            _add(lines, columns, curves, faults)
        for name, first in faults.items():
            if name in curves or not curves:  # A column without any number holds notes.
                raise first
    except (ValueError, csv.Error) as error:
        raise tb.ConfigurationError(f"{file} is not a log of metrics: {error}.") from error
    return curves


def _add(
    lines: Sequence[int],
    columns: Mapping[str, Sequence[Any]],
    curves: Curves,
    faults: dict[str, ValueError],
) -> None:
    rows: Sequence[int] = range(len(lines))
    if not all(scope in _SCOPES for scope in columns.get("scope", ())):
        # Someone has added rows, perhaps as totals.
        scopes = (s.strip() if isinstance(s, str) else s for s in columns["scope"])
        rows = [at for at, scope in enumerate(scopes) if scope in (*_SCOPES, None)]
    places = columns.get("step") or [None] * len(lines)
    steps = _numbers(places) if len(rows) == len(lines) else None
    for name, cells in columns.items():
        if name in PLACE:
            continue
        if steps and (values := _numbers(cells)):
            own = steps
        else:
            own, values = [], []
            for at in [at for at in rows if cells[at] not in ("", None)]:
                if not str(cells[at]).isspace():
                    step = steps[at] if steps else _number(places[at], lines[at])
                    try:
                        values.append(_number(cells[at], lines[at]))
                        own.append(step)
                    except ValueError as fault:
                        faults.setdefault(name, fault)
        if values:
            curve = curves.setdefault(name, Curve([], []))
            curve.steps.extend(own)
            curve.values.extend(values)


def _in_blocks(rows: Iterator[tuple[int, T]]) -> Iterator[tuple[Sequence[int], Sequence[T]]]:
    while block := list(itertools.islice(rows, _BLOCK)):
        lines, records = zip(*block, strict=True)
        yield lines, records


def _json_blocks(text: str) -> Iterator[_Block]:
    for lines, records in _in_blocks(_json_records(text)):
        names = dict.fromkeys(itertools.chain(*records))
        yield lines, {name: [record.get(name) for record in records] for name in names}


def _json_records(text: str) -> Iterator[tuple[int, Mapping[str, Any]]]:
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, dict(parse_json(line))
        except (ValueError, TypeError) as error:
            if number < len(lines):  # The run may still be writing the last line.
                raise ValueError(f"line {number} is not a JSON object: {error}") from error


def _csv_blocks(text: str) -> Iterator[_Block]:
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
    for lines, rows in _in_blocks((reader.line_num, row) for row in reader):
        columns: list[Sequence[Any]] = list(itertools.zip_longest(*rows))
        for extra in columns[len(names) :]:
            for line in (line for line, c in zip(lines, extra, strict=True) if c and c.strip()):
                raise ValueError(f"line {line} has more cells than the header")
        if delimiter != ",":  # A comma is then the decimal sign.
            columns = [[c and _DECIMAL_COMMA.sub(r"\1.\2", c) for c in cells] for cells in columns]
        yield lines, {name: cells for name, cells in zip(names, columns, strict=False) if name}


def _numbers(cells: Iterable[Any]) -> list[float] | None:
    try:
        return list(map(float, cells))
    except (TypeError, ValueError):
        return None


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
    scalars = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    return {k: Curve([e.step for e in v], [e.value for e in v]) for k, v in scalars.items()}
