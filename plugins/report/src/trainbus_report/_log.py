"""What the three logs share: claiming their files, and keeping them right across a resume."""

import abc
import contextlib
import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import trainbus as tb
from trainbus.files import write_error
from trainbus.locks import Lock
from trainbus.storage import Location, locate, unused_name
from trainbus_report._mirror import Mirror
from trainbus_report._rows import PLACE, Row, RowWriter, writes

_MOST_UNSAFE_ROWS = 10_000


class Log(RowWriter):
    """Writes the rows to files."""

    folder_rank: int

    def __init__(
        self, directory: str | os.PathLike[str], suffix: str | None, every: int, name: str
    ) -> None:
        """`suffix` is that of the log's file, or None if the log is a whole folder."""
        super().__init__(every, name)
        path = locate(directory, "directory", of=type(self).__name__).absolute()
        self.path: Location = path if suffix in (None, path.suffix) else path / f"metrics{suffix}"
        self.directory: Location = path if suffix is None else self.path.parent
        self._is_folder: bool = suffix is None
        self._local: Path = Path()  # While the log is open, this is `path` or its mirror on disk.
        self._mirror: Mirror | None = None
        self._lock: Lock | None = None
        self._held: contextlib.ExitStack = contextlib.ExitStack()
        self._is_open: bool = False
        self._has_rows: bool = False
        self._is_ours: bool = False  # It is true if this object created the file.
        self._mark: Any = None  # This much of the file belongs to this run, and is safely stored.
        self._unsafe: list[Row] = []  # These rows follow the mark. A saved state takes them along.
        self._torn: bool = False  # A write has failed, so what follows the mark is in doubt.
        self._identity: str | None = None

    @abc.abstractmethod
    def _open(self, mark: Any) -> None:
        """Get ready to append, after cutting off what follows `mark`, unless that is None."""

    @abc.abstractmethod
    def _append(self, rows: Sequence[Row]) -> None:
        """Write the rows, and hand them to the operating system."""

    @abc.abstractmethod
    def _sync_to_disk(self) -> Any:
        """Put everything on disk, and return a mark of how much there is."""

    @abc.abstractmethod
    def _identify(self) -> str | None:
        """Return something from the log's beginning that tells it from another run's."""

    def _close(self) -> None:
        """Close any files that the log holds open."""

    def _set_aside(self) -> Path | None:
        """Move an earlier run's log out of the way, and return where it went."""
        if not self._local.exists():
            return None
        return self._local.rename(unused_name(self._local))

    def _belongs(self, name: str) -> bool:
        """Return whether a file of the folder is this log, an earlier one, or rows cut off it."""
        stem, suffix = re.escape(self.path.stem), re.escape(self.path.suffix)
        return re.fullmatch(rf"{stem}(\.\d+|\.cut)?{suffix}", name) is not None

    def _is_missing(self) -> bool:
        """Return whether someone has removed or emptied the open log."""
        return not self._local.exists() or (self._has_rows and not self._local.stat().st_size)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def start_over(self) -> None:
        self._mark, self._identity, self._is_ours, self._carried = None, None, False, {}
        self._unsafe = []

    def state_dict(self) -> dict[str, Any]:
        if self._is_open:
            with self._saving_before_failure():
                self._write([], everything=True)
                self._secure()
        state = {"mark": self._mark, "identity": self._identity, "carried": dict(self._carried)}
        return state | ({"rows": list(map(_plain, self._unsafe))} if self._unsafe else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._mark, self._identity = state["mark"], state["identity"]
        self._carried, self._unsafe = dict(state["carried"]), list(state.get("rows", ()))
        if self._is_open:
            self._close()
            self._begin(self._mark)

    def setup(self, trainer: tb.Trainer) -> None:
        super().setup(trainer)
        self._has_rows &= self._is_open
        for name, other in trainer.plugins.items():
            if other is not self and type(other) is type(self) and other.path == self.path:
                raise tb.ConfigurationError(
                    f"{self.name!r} and {name!r} both write {self.path}. Keep one."
                )

    def fit_start(self, trainer: tb.Trainer) -> None:
        super().fit_start(trainer)
        if not self._writing:
            return
        if self._is_open:
            self.teardown()
        self._claim()
        resumed = trainer.progress.step or trainer.progress.epoch
        try:
            if resumed:
                foreign = self._identity is not None and self._identity != self._identify()
            else:
                foreign = not self._is_ours
            if not foreign:
                self._begin(self._mark)
                return
        except (ValueError, csv.Error, IsADirectoryError):
            pass  # The log is damaged, which must not stop the run from resuming.
        self._mark = None
        if moved := self._set_aside():
            whose = "Another run's log, or a damaged one," if resumed else "Another run's log"
            trainer.notify(f"{whose} is now {self.directory / moved.name}.")
            if not resumed and (media := self.directory / "media").is_dir():
                media.rename(unused_name(media))  # type: ignore[arg-type]
        self._begin(None)

    def metrics_ready(self, trainer: tb.Trainer, rows: Sequence[Row]) -> None:
        if writes(trainer):
            with self._opened(trainer):
                self._write(rows)

    def output_locations(self) -> dict[str, Location]:
        return {self.name: self.path} if self._has_rows else {}

    def teardown(self) -> None:
        with self._held:
            if self._is_open:
                try:
                    self.state_dict()
                    if not self._unsafe:
                        self._upload(wait=True, whole=True)
                finally:
                    self._is_open = False
                    self._close()

    @contextlib.contextmanager
    def _opened(self, trainer: tb.Trainer) -> Iterator[None]:
        """Open the log for appending if no fit has. Between runs, close it again."""
        try:
            if not self._is_open:
                self._claim()
                self._begin(self._mark if self._unsafe else None)
            yield
        finally:
            if trainer.stage is None:
                self.teardown()

    def _claim(self) -> None:
        """Lock the log, and fetch it if it is at a URL."""
        self._held.close()
        folder = self.directory
        name = "events" if self._is_folder else self.path.name
        self._lock = Lock(folder / f".{name}.lock", f"writing the log {self.path}")
        self._held.callback(self._lock.release)
        if not isinstance(folder, Path):
            self._mirror = Mirror(folder, self._belongs)
            self._held.callback(setattr, self, "_mirror", None)
            self._held.callback(self._mirror.close)
            folder = self._mirror.folder
        self._local = folder if self._is_folder else folder / self.path.name

    def _begin(self, mark: Any) -> None:
        self._is_ours |= not (self._identify() if self._is_folder else self._local.exists())
        self._torn = True
        self._open(mark)
        self._is_open, self._has_rows = True, bool(self._unsafe)
        self._mark, self._identity = self._sync_to_disk(), self._identify()
        if self._unsafe:
            self._append(self._unsafe)
        self._torn = False

    @contextlib.contextmanager
    def _changing(self) -> Iterator[bool]:
        """Surround a write, after making sure that the log is this run's own, and whole.

        A log that was removed, or torn by a failed write, is opened again with all the rows that
        follow the mark. The block is told whether that has happened.
        """
        torn, self._torn = self._torn, True
        if self._mirror is None and self._lock is not None:
            self._lock.check()
        if missing := not torn and self._is_missing():
            self._mark = None
            if trainer := self._trainer():
                trainer.notify(f"The log {self.path} was removed, so it starts again.")
        if missing or torn:
            with contextlib.suppress(OSError):
                self._close()
            self._begin(self._mark)
        self._torn = True
        try:
            yield missing or torn
        except OSError as error:
            raise write_error(self.path, error) from error
        self._torn = False

    def _secure(self) -> None:
        """Store everything safely, and move the mark to the end."""
        with self._changing():
            mark, identity = self._sync_to_disk(), self._identify()
        self._upload(wait=True)
        self._mark, self._identity, self._unsafe = mark, identity, []

    def _upload(self, *, wait: bool, whole: bool = False) -> None:
        if self._mirror is not None and self._lock is not None:
            self._mirror.upload(self._lock.check, wait=wait, whole=whole)

    @contextlib.contextmanager
    def _saving_before_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (trainer := self._trainer()) is None:
                raise
            trainer.interrupt(error)

    def _flush(self) -> None:
        with self._saving_before_failure():
            self._write([], everything=True)

    def _write(self, rows: Sequence[Row], *, everything: bool = False) -> None:
        if ready := self._ready(rows, everything=everything):
            self._unsafe += ready
            with self._changing() as written:
                if not written:
                    self._append(ready)
            self._has_rows = True
            self._upload(wait=False)
            if len(self._unsafe) > _MOST_UNSAFE_ROWS:
                self._secure()


def _plain(row: Row) -> Row:
    return {name: row[name] for name in PLACE} | {"values": dict(row["values"])}


def removed_rows_file(path: Path) -> Path:
    """Return where the rows go that a resume takes off the log."""
    return path.with_name(f"{path.stem}.cut{path.suffix}")


def cut_off(file: IO[bytes], size: int, removed: Path, header: bytes = b"") -> None:
    """Shorten a log to `size` bytes, after adding the whole lines that follow to `removed`."""
    file.seek(size)
    if rest := file.read():
        if tail := rest.rpartition(b"\n")[0]:
            with removed.open("ab") as cut:
                cut.write(header + tail + b"\n")
        file.truncate(size)
