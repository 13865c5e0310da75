"""The code behind `trainbus.locks`."""

import contextlib
import errno
import json
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from trainbus import ConfigurationError
from trainbus_helpers.files import parse_json, replacing
from trainbus_helpers.storage import Location

_RENEW_SECONDS, _EXPIRY_SECONDS = 5.0, 20.0

# A process can always take its own lock again, so it keeps a list. A forked child holds none.
_held: dict[tuple[int, str], "Lock"] = {}


class Lock:
    """Keeps other writers away from the moment that it is built, until `release`.

    If another trainer or process holds the lock, building it raises `ConfigurationError`.

    Args:
        file: The lock's own file, as `storage.locate` returns it. A missing folder is made.
        doing: What the holder does, such as "writing the log". The error reads "Another process is"
            and then these words.
    """

    def __init__(self, file: Location, doing: str) -> None:
        self._key = os.getpid(), str(file.resolve())
        self._kind: _FileLock | _Lease = _FileLock(file) if isinstance(file, Path) else _Lease(file)
        self._doing = doing
        if _held.setdefault(self._key, self) is not self:
            raise self._refusal("trainer")
        try:
            try:
                taken = self._kind.take()
            except NotImplementedError:
                self._kind = _Lease(file)
                taken = self._kind.take()
            if not taken:
                raise self._refusal("process")
        except BaseException:
            del _held[self._key]
            raise

    def check(self) -> None:
        """Call this before each write. It raises if another process has taken the lock over."""
        if not self._kind.is_held():
            raise self._refusal("process")

    def release(self) -> None:
        """Give the lock up. A second call does nothing."""
        if self._key[0] == os.getpid() and _held.get(self._key) is self:
            try:
                with contextlib.suppress(OSError):
                    self._kind.release()
            finally:
                del _held[self._key]

    def _refusal(self, who: str) -> ConfigurationError:
        return ConfigurationError(
            f"Another {who} is {self._doing}. Wait for it, or choose another folder."
        )


class _FileLock:
    def __init__(self, path: Path) -> None:
        self._path = path

    def take(self) -> bool:
        if sys.platform == "win32":
            raise NotImplementedError
        while True:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab")
            try:
                os.lockf(self._file.fileno(), os.F_TLOCK, 0)
            except OSError as error:
                self._file.close()
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                raise NotImplementedError from error  # The file system has no locks.
            if self._is_in_place():
                return True
            self._file.close()  # Its last holder has just removed it.

    def is_held(self) -> bool:
        """If someone has removed the file, take it again."""
        if self._is_in_place():
            return True
        self._file.close()
        return self.take()

    def release(self) -> None:
        with self._file:
            if self._is_in_place():
                self._path.unlink()

    def _is_in_place(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return not self._file.closed and os.path.samestat(
                os.fstat(self._file.fileno()), self._path.stat()
            )
        return False


class _Lease:
    def __init__(self, file: Location) -> None:
        self._file = file
        self._own = {"token": secrets.token_hex(8), "host": _host(), "pid": os.getpid()}
        self._released = threading.Event()
        self._renewing, self._writing = threading.Lock(), threading.Lock()

    def take(self) -> bool:
        first = holder = self._read()
        # The holder's clock may be ahead, so the wait has a limit by this one's.
        deadline = min(time.time(), first.get("time", 0)) + _EXPIRY_SECONDS
        while holder and not _has_ended(holder) and time.time() < deadline:
            time.sleep(_RENEW_SECONDS / 10)
            if (holder := self._read()) and holder != first:
                return False
        self._write(new=not holder)
        if not self.is_held():
            return False
        threading.Thread(target=self._renew, name="trainbus-lease", daemon=True).start()
        return True

    def is_held(self) -> bool:
        """If someone has removed the file, take it again."""
        if not (holder := self._read()):
            self._write(new=True)
            holder = self._read()
        return holder.get("token") == self._own["token"]

    def release(self) -> None:
        self._released.set()
        with self._renewing:
            if self._read().get("token") == self._own["token"]:
                self._file.unlink()

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            # If the store is away for good, the next real write says so.
            with self._renewing, contextlib.suppress(OSError):
                if self._released.is_set() or not self.is_held():
                    return
                self._write(new=False)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(parse_json(self._file.read_bytes()))
        except FileNotFoundError:
            return {}
        except (TypeError, ValueError):
            return {"time": 0}  # A damaged lease has expired.

    def _write(self, *, new: bool) -> None:
        """Write the lease. Whoever then reads their own token from it holds it.

        Where a store cannot create a file conditionally, two that start together may both seem to.
        The check before each write then refuses the one whose lease was replaced.
        """
        lease = json.dumps(self._own | {"time": time.time()}).encode()
        if isinstance(self._file, Path):
            with self._writing, replacing(self._file, durable=False) as file:
                file.write(lease)
            return
        try:
            self._file.write_bytes(lease, exclusive=new)
        except FileExistsError:
            pass
        except OSError:
            if not new:
                raise
            if not self._read():
                self._file.write_bytes(lease)


def _host() -> str:
    """Name the space in which this process's id counts. Containers may share a host name."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _has_ended(holder: dict[str, Any]) -> bool:
    """Return whether the holder ran on this machine, and is known to be gone."""
    if holder.get("host") != _host() or os.name != "posix":
        return False
    try:
        os.kill(holder["pid"], 0)  # The signal 0 only asks whether the process exists.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return bool(holder["pid"] == os.getpid())  # It was not released, since the store was away.
