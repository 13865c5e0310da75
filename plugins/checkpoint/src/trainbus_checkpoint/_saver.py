"""Writing one run's checkpoints, in order, and removing those no longer needed."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trainbus.locks import Lock
from trainbus.storage import Location
from trainbus_checkpoint import _files, _shard_folder


class Saver:
    """In the background, one write runs at a time, and its error is raised by `finish`."""

    def __init__(self, *, background: bool) -> None:
        self.background = background
        self.lock: Lock | None = None
        self._pool = ThreadPoolExecutor(1, "trainbus-checkpoint") if background else None
        self._writing: Future[None] | None = None

    def save(
        self,
        path: Location,
        contents: Mapping[str, Any],
        obsolete: Sequence[Location],
        copies: Mapping[Location, Location],
    ) -> None:
        """Copy each key of `copies` to its value, write `path`, and then remove `obsolete`."""
        self.finish()
        if self._pool is None:
            self._replace(path, contents, obsolete, copies)
        else:
            self._writing = self._pool.submit(self._replace, path, contents, obsolete, copies)

    def finish(self, *, wait: bool = True) -> None:
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        try:
            self.finish()
        finally:
            if self._pool is not None:
                self._pool.shutdown()

    def _replace(
        self,
        path: Location,
        contents: Mapping[str, Any],
        obsolete: Sequence[Location],
        copies: Mapping[Location, Location],
    ) -> None:
        try:
            if self.lock is not None:
                self.lock.check()
            for source, target in copies.items():
                _files.copy(source, target)
            _files.write(path, contents)
        except OSError as error:
            raise _files.write_error(path, error) from error
        _shard_folder.remove(path, but=_shard_folder.folder_of(path, contents))
        for old in obsolete:
            if old != path and old not in copies.values():
                old.unlink(missing_ok=True)
                _shard_folder.remove(old)
