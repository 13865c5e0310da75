"""The code behind `trainbus.files`."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trainbus_helpers.storage import URL, Location

_DEEPEST_JSON = 100
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EACCES)


@contextlib.contextmanager
def replacing(file: Location, *, durable: bool = True, locked: bool = False) -> Iterator[IO[bytes]]:
    """Yield an open file, which takes the place of `file` if the block ends without an error.

    A missing folder is made. A failure is an `OSError` from `write_error`.

    Args:
        file: The file to write, as `storage.locate` returns it.
        durable: Whether to wait until the file would survive a power cut.
        locked: Whether a `Lock` keeps other writers away. The temporary file then has a fixed
            name, so that killed processes do not leave one each.
    """
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(file, URL):  # A driver's own file would commit its half after an error.
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainbus-"))
                scratch = Path(folder, file.name)
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                writer = "" if locked else f".{os.getpid()}"
                scratch = file.with_name(f".{file.name}{writer}.partial")
                stack.callback(scratch.unlink, missing_ok=True)
            with scratch.open("wb") as opened:
                yield opened
            if isinstance(file, URL):
                file.upload(scratch)
                return
            if durable:
                sync(scratch)
            scratch.replace(file)
            if durable:
                sync(file.parent)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError.
            raise write_error(file, error) from error


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk, unless the mount has no such step."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise


def write_error(place: Location, error: BaseException) -> OSError:
    """Return an error that says why `place` was not written, whichever library's `error` it is."""
    cause: BaseException | None = error
    while cause is not None and not getattr(cause, "errno", None):
        cause = cause.__cause__ or cause.__context__
    number = getattr(cause, "errno", None)
    if found := re.search(r"\(os error (\d+)\)", str(error)):  # Libraries in Rust say it this way.
        number = int(found[1])
    elif number is None and isinstance(place, Path):  # torch's own file writer does not say it.
        folder = next(parent for parent in place.absolute().parents if parent.exists())
        number = errno.ENOSPC if shutil.disk_usage(folder).free < 2**20 else None
    reason = f"{error if number is None or isinstance(place, URL) else os.strerror(number)}"
    if number in _FULL:
        disk = "the disk for temporary files" if isinstance(place, URL) else "the disk"
        reason = f"{disk} is full, or a quota is used up ({reason}). Free some space"
    elif isinstance(place, URL):
        reason += ". Check the store and its credentials"
    else:
        reason += ". Check the folder and its permissions"
    text = f"{place} could not be written: {reason}."
    if number is not None:
        return OSError(number, text)
    return PermissionError(text) if isinstance(error, PermissionError) else OSError(text)


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Return `json.loads(text, **options)`. More than 100 levels of nesting are a `ValueError`."""
    with contextlib.suppress(RecursionError):
        level = [value := json.loads(text, **options)]
        if isinstance(text, str) and text.count("{") + text.count("[") <= _DEEPEST_JSON:
            return value
        for _ in range(_DEEPEST_JSON + 1):
            if not (nested := [item for item in level if isinstance(item, (dict, list))]):
                return value
            level = [x for item in nested for x in (item.values() if type(item) is dict else item)]
    raise ValueError(f"it is nested more than {_DEEPEST_JSON} levels deep")
