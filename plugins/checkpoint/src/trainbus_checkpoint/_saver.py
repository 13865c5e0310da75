"""Writing one run's checkpoints, in order, and removing those no longer needed."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trainbus_checkpoint import _files, _shard_folder


class Saver:
    """In the background, one write runs at a time, and its error is raised by `finish`."""

    def __init__(self, *, background: bool) -> None:
        self.background = background
        self._pool = ThreadPoolExecutor(1, "trainbus-checkpoint") if background else None
        self._writing: Future[None] | None = None

    def save(self, path: Path, contents: Mapping[str, Any], obsolete: Sequence[Path]) -> None:
        self.finish()
        if self._pool is None:
            _replace(path, contents, obsolete)
        else:
            self._writing = self._pool.submit(_replace, path, contents, obsolete)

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


def _replace(path: Path, contents: Mapping[str, Any], obsolete: Sequence[Path]) -> None:
    _files.write(path, contents)
    _shard_folder.remove(path, but=_shard_folder.folder_of(path, contents))
    for old in obsolete:
        if old != path:
            old.unlink(missing_ok=True)
            _shard_folder.remove(old)
