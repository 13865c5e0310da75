"""A log at a URL. An object cannot be appended to, so the log is written on disk and uploaded."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from trainbus.storage import URL

_UPLOAD_SECONDS = 30.0


class Mirror:
    """A temporary folder that begins with those files of `remote` whose names `wanted` accepts."""

    def __init__(self, remote: URL, wanted: Callable[[str], object]) -> None:
        self._remote = remote
        self._scratch = tempfile.TemporaryDirectory(prefix="trainbus-")
        self.folder = Path(self._scratch.name)
        for name in filter(wanted, remote.files_within()):
            (remote / name).download(self.folder / name)
        self._uploaded = self._versions()
        self._pool = ThreadPoolExecutor(1, "trainbus-log")
        self._uploading: Future[None] | None = None
        self._due = time.monotonic() + _UPLOAD_SECONDS

    def upload(self, before: Callable[[], None], *, wait: bool) -> None:
        """Upload what has changed, after calling `before`. Without `wait`, only now and then."""
        if not wait and time.monotonic() < self._due:
            return
        if self._uploading is not None:
            if not (wait or self._uploading.done()):
                return
            uploading, self._uploading = self._uploading, None
            uploading.result()
        self._due, versions = time.monotonic() + _UPLOAD_SECONDS, self._versions()
        # The oldest go first, so that rows which were moved arrive before their source is replaced.
        names = sorted(versions, key=lambda name: versions[name])
        changed = [name for name in names if versions[name] != self._uploaded.get(name)]
        contents = {name: (self.folder / name).read_bytes() for name in changed}

        def send() -> None:
            before()
            for name, data in contents.items():
                (self._remote / name).write_bytes(data)
            for name in self._uploaded.keys() - versions.keys():
                (self._remote / name).unlink(missing_ok=True)
            self._uploaded = versions

        if wait and versions != self._uploaded:
            send()
        elif versions != self._uploaded:
            self._uploading = self._pool.submit(send)

    def close(self) -> None:
        self._pool.shutdown()
        self._scratch.cleanup()

    def _versions(self) -> dict[str, tuple[int, int, int]]:
        files = {file: file.stat() for file in self.folder.rglob("*") if file.is_file()}
        return {
            file.relative_to(self.folder).as_posix(): (stat.st_mtime_ns, stat.st_size, stat.st_ino)
            for file, stat in files.items()
        }
