"""One checkpoint file: written whole or not at all, and checked when it is read."""

import contextlib
import os
import pickle
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

import trainbus as tb
from trainbus.storage import URL, Location, local_copy
from trainbus_checkpoint import _shard_folder

FORMAT, VERSION = "trainbus-checkpoint", 2


class DamagedError(tb.ConfigurationError):
    """The file's bytes are not the ones that were written."""


def write(path: Location, contents: Mapping[str, Any]) -> None:
    try:
        if isinstance(path, URL):
            _upload(path, contents)
        else:
            _write_and_rename(path, contents)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError.
        raise write_error(path, error) from error


def _write_and_rename(path: Path, contents: Mapping[str, Any]) -> None:
    scratch = path.with_name(f".{path.name}{_shard_folder.SCRATCH_SUFFIX}")
    try:
        with scratch.open("wb") as file:
            _save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
        _shard_folder.sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _upload(url: URL, contents: Mapping[str, Any]) -> None:
    """An object appears only when its upload is complete, so it needs no temporary name.

    It is built on disk, because a driver's own file would commit its half if torch failed.
    """
    with tempfile.TemporaryDirectory(prefix="trainbus-") as folder:
        with (built := Path(folder, url.name)).open("wb") as file:
            _save(contents, file)
        url.upload(built)


def _save(contents: Mapping[str, Any], file: IO[bytes]) -> None:
    checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)
        torch.save({"format": FORMAT, "version": VERSION, **contents}, file)
    finally:
        torch.serialization.set_crc32_options(checksums)


def write_error(path: Location, error: BaseException) -> OSError:
    cause = error if isinstance(error, OSError) else error.__context__ or error
    remedy = "Free some space or mend the folder's permissions"
    if isinstance(path, URL):
        remedy = "Check the store, its credentials and the space for temporary files"
    return OSError(
        getattr(cause, "errno", None),
        f"The checkpoint {path} could not be written ({cause}). The older ones are whole. "
        f"{remedy}, and resume.",
    )


def read(path: Location, *, lazy: bool = False, check_shards: bool = True) -> dict[str, Any]:
    """Return the file's contents, still encoded. With `lazy`, no tensor is read or checked.

    `check_shards=False` is for a rank that knows that another has checked the folder of shards.
    """
    if not path.is_file():
        raise tb.ConfigurationError(f"There is no checkpoint at {path}. Check the path.")
    contents = None
    if lazy and isinstance(path, URL):
        # A broken connection would look like damage here, so a download has the last word.
        with contextlib.suppress(DamagedError), path.reading() as remote:
            contents = _contents(path, remote, None, lazy=True)
    if contents is None:
        # The file is opened first, so that a denied read is not called damage.
        with local_copy(path) as local, local.open("rb") as file:
            contents = _contents(path, file, local, lazy=lazy)
    if not lazy and check_shards and (fault := _shard_folder.fault_in(path, contents)):
        raise _damaged(path, fault)
    return contents


def _contents(path: Location, file: IO[bytes], local: Path | None, *, lazy: bool) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(file) as archive:
            ours = any(name.endswith("/data.pkl") for name in archive.namelist())
            bad = None if lazy else archive.testzip() or _misflagged_entry(archive)
    except Exception as error:  # zipfile has many ways to fail on a changed byte.
        file.seek(0)
        if path.suffix == ".ckpt" or b"PK\x03\x04".startswith(file.read(4)):
            raise _damaged(path, "it is cut short, or was never a checkpoint") from error
        raise _foreign(path, "it is not a file of torch's") from error
    if bad is not None:
        raise _damaged(path, f"{bad} fails its checksum")
    if not ours:
        raise _foreign(path, "it is not a file of torch's")
    try:
        if local is None:
            file.seek(0)
            contents = torch.load(file, map_location="meta", weights_only=True)
        else:
            contents = torch.load(local, map_location="cpu", weights_only=True, mmap=lazy)
    except pickle.UnpicklingError as error:
        raise _foreign(path, "it holds pickled code") from error
    except Exception as error:
        raise _damaged(path, f"torch cannot read it ({error!s:.80})") from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise _foreign(path, "something else saved it")
    if contents["version"] > VERSION:
        raise tb.ConfigurationError(
            f"{path} has format version {contents['version']}, and this trainbus reads up to "
            f"{VERSION}. Upgrade trainbus."
        )
    return contents


def _misflagged_entry(archive: zipfile.ZipFile) -> str | None:
    """Find damage that the checksums miss: torch reads nothing from an entry marked a folder."""
    odd = (e for e in archive.infolist() if e.external_attr or e.compress_size != e.file_size)
    return next((entry.filename for entry in odd), None)


def _damaged(path: Location, why: str) -> DamagedError:
    return DamagedError(f"{path} is damaged: {why}. Use an earlier checkpoint.")


def _foreign(path: Location, why: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"{path} is not a trainbus checkpoint: {why}. To start from its weights, load them into "
        "the model yourself before `fit`."
    )
