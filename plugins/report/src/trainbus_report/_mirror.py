"""A log at a URL. An object cannot be appended to, so the log is written on disk and uploaded.

A large file is uploaded whole only when it has grown by an eighth, and when the log is closed. In
between, what was appended goes up as parts. A part's name holds the size and the checksum of all
that precedes it, so no part can be joined to other contents.
"""

import tempfile
import time
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import attrs

from trainbus.storage import URL

_UPLOAD_SECONDS = 30.0
_LARGE = 2**20


@attrs.frozen
class _Stored:
    """What the store holds of one file, parts included."""

    size: int
    checksum: int
    in_one: int
    """How many of the bytes are in the file itself."""
    parts: tuple[str, ...] = ()

    def next_part(self, name: str) -> str:
        return f".parts/{zlib.crc32(name.encode()):08x}-{self.size}-{self.checksum:08x}"

    def with_part(self, name: str, data: bytes) -> "_Stored":
        size, checksum = self.size + len(data), zlib.crc32(data, self.checksum)
        return _Stored(size, checksum, self.in_one, (*self.parts, self.next_part(name)))


def fetch(remote: URL, name: str, present: Collection[str]) -> tuple[bytes, _Stored]:
    """Return a file's contents with its parts. `present` holds the names within `remote`."""
    pieces = [(remote / name).read_bytes()]
    stored = _in_one(pieces[0])
    while (part := stored.next_part(name)) in present:
        pieces.append((remote / part).read_bytes())
        stored = stored.with_part(name, pieces[-1])
    return b"".join(pieces), stored


class Mirror:
    """A temporary folder that begins with those files of `remote` whose names `wanted` accepts."""

    def __init__(self, remote: URL, wanted: Callable[[str], object]) -> None:
        self._remote = remote
        self._scratch = tempfile.TemporaryDirectory(prefix="trainbus-")
        self.folder = Path(self._scratch.name)
        self._stored: dict[str, _Stored] = {}
        for name in filter(wanted, present := dict.fromkeys(remote.files_within())):
            data, self._stored[name] = fetch(remote, name, present)
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)
        self._uploaded = self._versions()
        self._pool = ThreadPoolExecutor(1, "trainbus-log")
        self._uploading: Future[None] | None = None
        self._due = time.monotonic() + _UPLOAD_SECONDS

    def upload(self, before: Callable[[], None], *, wait: bool, whole: bool) -> None:
        """Upload what has changed, after calling `before`. Without `wait`, only now and then.

        With `whole`, no part is left.
        """
        if not wait and time.monotonic() < self._due:
            return
        if self._uploading is not None:
            if not (wait or self._uploading.done()):
                return
            uploading, self._uploading = self._uploading, None
            uploading.result()
        self._due, versions = time.monotonic() + _UPLOAD_SECONDS, self._versions()
        in_parts = {name for name, stored in self._stored.items() if whole and stored.parts}
        # The oldest go first, so that rows which were moved arrive before their source is replaced.
        names = sorted(versions, key=lambda name: versions[name])
        changed = [n for n in names if versions[n] != self._uploaded.get(n) or n in in_parts]
        contents = {name: (self.folder / name).read_bytes() for name in changed}

        def send() -> None:
            before()
            for name, data in contents.items():
                self._send(name, data, whole=whole)
            for name in self._uploaded.keys() - versions.keys():
                (self._remote / name).unlink(missing_ok=True)
                self._remove_parts(self._stored.pop(name, None))
            self._uploaded = versions

        if contents or versions != self._uploaded:
            if wait:
                send()
            else:
                self._uploading = self._pool.submit(send)

    def close(self) -> None:
        self._pool.shutdown()
        self._scratch.cleanup()

    def _send(self, name: str, data: bytes, *, whole: bool) -> None:
        old = self._stored.get(name)
        little = old and not whole and _LARGE < old.size < len(data) < old.in_one * 9 / 8
        if old and little and zlib.crc32(memoryview(data)[: old.size]) == old.checksum:
            (self._remote / old.next_part(name)).write_bytes(data[old.size :])
            self._stored[name] = old.with_part(name, data[old.size :])
        else:
            self._stored.pop(name, None)  # If this fails, what the store holds is in doubt.
            (self._remote / name).write_bytes(data)
            self._stored[name] = _in_one(data)
            self._remove_parts(old)

    def _remove_parts(self, stored: _Stored | None) -> None:
        for part in stored.parts if stored else ():
            (self._remote / part).unlink(missing_ok=True)

    def _versions(self) -> dict[str, tuple[int, int, int]]:
        files = {file: file.stat() for file in self.folder.rglob("*") if file.is_file()}
        return {
            file.relative_to(self.folder).as_posix(): (stat.st_mtime_ns, stat.st_size, stat.st_ino)
            for file, stat in files.items()
        }


def _in_one(data: bytes) -> _Stored:
    return _Stored(len(data), zlib.crc32(data), len(data))
