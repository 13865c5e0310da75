"""A log with one JSON object a line."""

import json
import math
import os
from collections.abc import Sequence

from trainbus.files import sync
from trainbus_report._log import Log, cut_off, removed_rows_file
from trainbus_report._rows import Row, flat


class JSONLog(Log):
    """Writes `metrics.jsonl` in `directory`. JSON has no NaN, so it is the text "nan" or "inf".

    Args:
        directory: A folder, or the path or URL of a `.jsonl` file.
        every: Write the rows of every so many steps. Epoch rows are all written.
        name: The name under which the state is saved.
    """

    folder_rank = 3

    def __init__(
        self, directory: str | os.PathLike[str], *, every: int = 1, name: str = "json-log"
    ) -> None:
        super().__init__(directory, ".jsonl", every, name)

    def _open(self, mark: int | None) -> None:
        self._local.touch()
        with self._local.open("r+b") as file:
            whole = 0  # A process that was killed may have written only a part of its last line.
            for line in file:
                if not line.endswith(b"\n") or (mark is not None and whole >= mark):
                    break
                whole += len(line)
            cut_off(file, whole, removed_rows_file(self._local))

    def _identify(self) -> str | None:
        if not self._local.is_file():
            return None
        with self._local.open(encoding="utf-8", errors="replace") as file:
            return file.readline() or None

    def _append(self, rows: Sequence[Row]) -> None:
        with self._local.open("a", encoding="utf-8", newline="\n") as file:
            for row in rows:
                fields = {k: _valid(v) for k, v in flat(row).items()}
                file.write(json.dumps(fields, allow_nan=False) + "\n")

    def _sync_to_disk(self) -> int:
        sync(self._local)
        return self._local.stat().st_size


def _valid(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
