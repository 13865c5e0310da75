"""The file `run.json`, and reading it back."""

from collections.abc import Mapping
from typing import Any

import trainbus as tb
from trainbus.files import parse_json
from trainbus.storage import Location

FILE = "run.json"
FORMAT = 1

_TYPES = {
    "id": str, "status": str, "hyperparameters": dict, "limits": dict, "plugins": dict, "seed": int,
    "step": int, "final": dict, "best": dict, "outputs": dict, "starts": list,
}  # fmt: skip
_START_TYPES = {"stage": str, "status": str, "first_step": int}
_BEST_TYPES = {"value": (int, float), "mode": str}


def read_record(file: Location) -> dict[str, Any]:
    try:
        record = parse_json(file.read_bytes())
    except ValueError as error:
        raise tb.ConfigurationError(f"{file} cannot be read as JSON: {error}.") from error
    version = record.get("format") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise tb.ConfigurationError(f"{file} is from a newer trainbus. Upgrade this one.")
    if not (
        version == FORMAT
        and _has(record, _TYPES)
        and all(_has(start, _START_TYPES) for start in record["starts"])
        and all(_has(best, _BEST_TYPES) for best in record["best"].values())
    ):
        raise tb.ConfigurationError(f"{file} is not a record that RunRecord wrote.")
    return dict(record)


def _has(entry: object, types: Mapping[str, Any]) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(k), t) for k, t in types.items())
