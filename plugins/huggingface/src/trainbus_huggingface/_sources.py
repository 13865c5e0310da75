"""Reading the rows of files or of a data set, each with the words that name its place."""

import csv
import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import trainbus as tb
from trainbus.files import parse_json

Rows = Iterator[tuple[str, Any]]

_LONGEST_LINE, _LARGEST_ARRAY = 2**24, 2**28
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (".jsonl", ".ndjson", ".json", *_SEPARATORS, ".txt", ".parquet")


def rows_in(source: Any, name: str) -> Rows:
    """`source` is a path, a list of paths, or an iterable of rows that the user calls `name`."""
    if isinstance(source, (str, os.PathLike)):
        rows = _in_file(Path(source).expanduser())
        try:
            yield next(rows)
            yield from rows
        except StopIteration:
            raise bad_row(str(source), "it has no row") from None
        except UnicodeError as error:
            raise bad_row(str(source), f"it is cut short or damaged ({error})") from None
        return
    if hasattr(source, "iloc"):
        raise bad_row(f"`{name}`", 'it is a DataFrame. Give `frame.to_dict("records")`')
    is_table = "Json(" not in str(getattr(source, "features", "Json("))
    for at, row in enumerate(source):
        if isinstance(source, (list, tuple)) and isinstance(row, (str, os.PathLike)):
            yield from rows_in(row, name)
        else:
            yield f"row {at} of `{name}`", _without_nulls(row) if is_table else row


def _without_nulls(value: Any) -> Any:
    """A table gives each object, such as a call's arguments, the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def bad_row(place: str, reason: object) -> tb.ConfigurationError:
    return tb.ConfigurationError(f"Chats cannot use {place}: {reason}.")


def _in_file(path: Path) -> Rows:
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix  # Notepad may have added that.
    suffix = suffix if suffix in _SUFFIXES else path.suffix.lower()
    if not os.path.isfile(path):  # noqa: PTH113 (it also takes a name that is too long)
        raise tb.ConfigurationError(
            f"Chats finds no file {path!s:.200} from {Path.cwd()}. Give a text as "
            '{"text": ...}, and a data set on the hub as `load_dataset(name, split=...)`.'
        )
    if suffix not in _SUFFIXES:
        raise bad_row(str(path), f"it reads files whose names end in {', '.join(_SUFFIXES)}")
    if suffix == ".parquet":
        from pyarrow import parquet  # noqa: PLC0415 (it comes with `datasets`, an extra)

        try:
            parts = parquet.ParquetFile(path, buffer_size=2**20).iter_batches(1024)
            rows = (_without_nulls(row) for part in parts for row in part.to_pylist())
            yield from ((f"row {at} of {path}", row) for at, row in enumerate(rows))
        except (OSError, ValueError) as error:
            raise bad_row(str(path), error) from error
        return
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # It knows the marks of UTF-8, 16 and 32.
    with path.open(encoding=encoding, errors="surrogateescape") as text:
        lines = _lines(text, path)
        if suffix in _SEPARATORS:
            yield from _in_table(lines, path, _SEPARATORS[suffix])
        elif suffix == ".txt":
            numbered = ((n, line.rstrip("\n")) for n, line in enumerate(lines, 1) if line.strip())
            yield from ((f"line {n} of {path}", {"text": line}) for n, line in numbered)
        else:
            yield from _in_json(text, path)


def _lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(text.readline, _LONGEST_LINE), ""), 1):
        if len(line) == _LONGEST_LINE:
            raise bad_row(f"line {number} of {path}", "a line must have under 16 Mi characters")
        yield line


def _in_json(text: IO[str], path: Path) -> Rows:
    is_array = text.read(4096).lstrip().startswith("[")
    text.seek(0)
    if not is_array:
        for number, line in enumerate(_lines(text, path), 1):
            if line.strip():
                yield f"line {number} of {path}", _parsed(line.rstrip(), path, number)
        return
    if path.stat().st_size > _LARGEST_ARRAY:
        raise bad_row(str(path), "a JSON array may have 256 MiB. Write one object on each line")
    for number, row in enumerate(_parsed(text.read(), path, 1), 1):
        yield f"item {number} of {path}", row


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return parse_json(text, object_pairs_hook=_object)
    except ValueError as error:
        reason = str(error)
        if isinstance(error, json.JSONDecodeError):
            line, reason = line + error.lineno - 1, f"{error.msg}, at column {error.colno}"
        raise bad_row(
            f"line {line} of {path}",
            f"it is not valid JSON ({reason}). Write one object on each line, or one array of them",
        ) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has a key twice, in {[key for key, _ in pairs]!r:.100}")
    return found


def _in_table(lines: Iterator[str], path: Path, separator: str) -> Rows:
    """Each cell stays text, also "007" and "NA"."""
    first, start, names = next(lines, ""), 1, None
    reader = csv.reader(
        itertools.chain([first], lines), delimiter=separator, strict=True,
        skipinitialspace=f"{separator} " in first,
    )  # fmt: skip
    earlier = csv.field_size_limit(_LONGEST_LINE)
    try:
        for cells in reader:
            place, start = f"line {start} of {path}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            headings = [cell.strip().lower() for cell in cells]
            while not headings[-1]:
                headings.pop()
            if names is None:
                _check_names(names := headings, place, separator)
            elif headings == names:
                raise bad_row(place, "it repeats the headings")
            elif any(cells[len(names) :]) or len(cells) < len(names):
                raise bad_row(place, f"it has {len(cells)} cells under {len(names)} headings")
            else:
                yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise bad_row(f"line {start} of {path}", f"its quotes do not match ({error})") from None
    finally:
        csv.field_size_limit(earlier)


def _check_names(names: list[str], place: str, separator: str) -> None:
    counts: Mapping[str, int] = {key: names.count(key) for key in ("prompt", "completion", "text")}
    if max(counts.values()) > 1 or not (counts["text"] or counts["prompt"] * counts["completion"]):
        raise bad_row(
            place,
            f"the headings are {names!r:.200}. The first line must have `prompt` and `completion`, "
            f"or `text`, once each, with {separator!r} between the cells",
        )
