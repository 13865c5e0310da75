"""The file `run.json`, and reading it back."""

import json
from typing import Any

import trainbus as tb
from trainbus.storage import Location

FILE = "run.json"
FORMAT = 1

_TYPES = {
    "id": str, "status": str, "hyperparameters": dict, "limits": dict, "plugins": dict, "seed": int,
    "step": int, "final": dict, "best": dict, "outputs": dict, "starts": list,
}  # fmt: skip


def read_record(file: Location) -> dict[str, Any]:
    try:
        record = json.loads(file.read_bytes())
    except ValueError as error:
        raise tb.ConfigurationError(f"{file} is not JSON: {error}.") from error
    version = record.get("format") if isinstance(record, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise tb.ConfigurationError(f"{file} is from a newer trainbus. Upgrade this one.")
    if version != FORMAT or not all(isinstance(record.get(k), t) for k, t in _TYPES.items()):
        raise tb.ConfigurationError(f"{file} is not a record that RunRecord wrote.")
    return dict(record)
