"""A log that spreadsheets open."""

import csv
import io
import itertools
import os
import re
from collections.abc import Sequence

import trainbus as tb
from trainbus.files import replacing, sync
from trainbus_report._log import Log, cut_off, removed_rows_file
from trainbus_report._rows import PLACE, Row, flat

# A spreadsheet would take such a name for a formula, a number, a truth value or a date.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s/.-]*\d",
    re.IGNORECASE,
)
_OF_OUR_ROWS = b"0123456789abcdefghijklmnopqrstuvwxyz,.+-\r\n"


def text_cell(text: str) -> str:
    """Return a cell that a spreadsheet shows as this text."""
    return f"'{text}" if _NOT_TEXT.match(text) else text


class CSVLog(Log):
    """Writes `metrics.csv` in `directory`, and rewrites it when a new column appears.

    Args:
        directory: A folder, or the path or URL of a `.csv` file.
        every: Write the rows of every so many steps. Epoch rows are all written.
        name: The name under which the state is saved.
    """

    folder_rank = 2

    def __init__(
        self, directory: str | os.PathLike[str], *, every: int = 1, name: str = "csv-log"
    ) -> None:
        super().__init__(directory, ".csv", every, name)
        self._columns: list[str] = []
        self._rows = 0

    def _open(self, mark: int | None) -> None:
        self._columns = list(PLACE)
        if self._local.exists() and self._local.stat().st_size:
            with self._local.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                self._columns = [cell.removeprefix("'") for cell in next(csv.reader(file))]
            if tuple(self._columns[: len(PLACE)]) != PLACE:
                raise tb.ConfigurationError(
                    f"{self.path} does not begin with the columns {', '.join(PLACE)}, so rows "
                    "cannot be added to it. Move it away, or log to another folder."
                )
        if not (self._local.exists() and self._cut(mark)):
            self._rewrite(mark)

    def _cut(self, keep: int | None) -> bool:
        """Keep the first `keep` rows in place, or return False if another program has saved it."""
        csv.writer(text := io.StringIO()).writerow(map(text_cell, self._columns))
        header = text.getvalue().encode()
        with self._local.open("r+b") as file:
            if file.read(end := len(header)) != header:
                return False
            self._rows = 0
            while lines := file.readlines(2**20):
                if b"".join(lines).translate(None, _OF_OUR_ROWS):
                    return False
                # A process that was killed may have written only a part of its last line.
                whole = lines if lines[-1].endswith(b"\n") else lines[:-1]
                kept = whole[: None if keep is None else keep - self._rows]
                end, self._rows = end + sum(map(len, kept)), self._rows + len(kept)
            cut_off(file, end, removed_rows_file(self._local), header)
        return True

    def _append(self, rows: Sequence[Row]) -> None:
        records = [flat(row) for row in rows]
        names = dict.fromkeys(itertools.chain(self._columns, *records))
        if len(names) > len(self._columns):
            self._columns = list(names)
            self._rewrite(None)
        with self._local.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([record.get(n, "") for n in names] for record in records)
        self._rows += len(records)

    def _identify(self) -> str | None:
        if not self._local.is_file():
            return None
        with self._local.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            first = next(itertools.islice(csv.reader(file), 1, None), ())
        return ",".join(first).rstrip(",") or None

    def _sync_to_disk(self) -> int:
        sync(self._local)
        return self._rows

    def _rewrite(self, keep: int | None) -> None:
        """Replace the file, in one step, by one with all columns and its first `keep` rows."""
        self._local.touch()
        self._rows = 0
        with (
            replacing(self._local, locked=True) as scratch,
            io.TextIOWrapper(scratch, encoding="utf-8", newline="") as new,
            self._local.open(encoding="utf-8-sig", newline="") as old,
        ):
            writer = csv.writer(new)
            header = list(map(text_cell, self._columns))
            writer.writerow(header)
            # A process that was killed may have written only a part of its last line.
            whole = (line for line in old if line.endswith(("\n", "\r")))
            rows = itertools.islice(csv.reader(whole), 1, None)
            for cells in itertools.islice(rows, keep):
                writer.writerow(cells + [""] * (len(header) - len(cells)))
                self._rows += 1
            if tail := list(rows):
                with removed_rows_file(self._local).open("a", encoding="utf-8", newline="") as cut:
                    csv.writer(cut).writerows([header, *tail])
