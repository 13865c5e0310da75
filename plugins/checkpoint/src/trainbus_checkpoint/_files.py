"""One checkpoint file: written whole or not at all, and checked when it is read."""

import contextlib
import pickle
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

import trainbus as tb
from trainbus import files
from trainbus.storage import URL, Location, local_copy
from trainbus_checkpoint import _shard_folder

FORMAT, VERSION = "trainbus-checkpoint", 3


class DamagedError(tb.ConfigurationError):
    """The file's bytes are not the ones that were written."""


def write(path: Location, contents: Mapping[str, Any]) -> None:
    checksums = torch.serialization.get_crc32_options()
    try:
        torch.serialization.set_crc32_options(True)
        with files.replacing(path, locked=True) as file:
            torch.save({"format": FORMAT, "version": VERSION, **contents}, file)
    finally:
        torch.serialization.set_crc32_options(checksums)


def copy(source: Location, target: Location) -> None:
    """Copy a checkpoint. Its shards go first, since the file's arrival commits them."""
    contents = read(source, lazy=True)
    parts = [_shard_folder.files_of(path, contents) for path in (source, target)]
    for old, new in [*zip(*parts, strict=True), (source, target)]:
        with (
            local_copy(old) as local,
            local.open("rb") as original,
            files.replacing(new, locked=True) as file,
        ):
            shutil.copyfileobj(original, file)
    _shard_folder.remove(target, but=_shard_folder.folder_of(target, contents))


def write_error(path: Location, error: BaseException) -> OSError:
    """Return the error for a save that has failed, with what that means for the run."""
    named = (
        error if f"{path} could not be written" in str(error) else files.write_error(path, error)
    )
    text = f"The checkpoint {named.args[-1]} The older ones are whole, and can be resumed."
    return OSError(*named.args[:-1], text)


def read(
    path: Location, *, lazy: bool = False, mapped: bool = False, check_shards: bool = True
) -> dict[str, Any]:
    """Return the file's contents, still encoded. With `lazy`, no tensor is read or checked.

    With `mapped` the file is checked, but a tensor takes memory only once it is used.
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
            contents = _contents(path, file, local, lazy=lazy, mapped=mapped)
    if not lazy and check_shards and (fault := _shard_folder.fault_in(path, contents)):
        raise _damaged(path, fault)
    return contents


def _contents(
    path: Location, file: IO[bytes], local: Path | None, *, lazy: bool, mapped: bool = False
) -> dict[str, Any]:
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
            contents = torch.load(local, map_location="cpu", weights_only=True, mmap=lazy or mapped)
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
