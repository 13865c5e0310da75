"""The folder beside a checkpoint file, for what several ranks write.

The folder is complete and on disk before the file that names it, and its name is never reused.
So the file's arrival commits both, and a checkpoint that is replaced stays whole until then.
The file lists the folder and its checksums under the key "annex".
"""

import contextlib
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import trainbus as tb
from trainbus.files import sync
from trainbus.storage import URL, Location, local_copy

SCRATCH_SUFFIX = ".partial"
_SUFFIX = ".shards"


@contextlib.contextmanager
def scratch_for(trainer: tb.Trainer, path: Location) -> Iterator[Path]:
    """On every rank: yield where to write. For a URL, each rank gets a folder on its own disk."""
    name = trainer.broadcast(f".{path.name}.{secrets.token_hex(4)}{_SUFFIX}{SCRATCH_SUFFIX}")
    if isinstance(path, Path):
        yield trainer.broadcast(path.with_name(name))
        return
    with tempfile.TemporaryDirectory(prefix="trainbus-") as folder:
        yield Path(folder, name)


def upload(trainer: tb.Trainer, scratch: Path, path: URL) -> dict[str, Any] | None:
    """On every rank: upload its files. If any rank fails, all raise."""
    folder, checksums, failure = path.with_name(_final_name(scratch)), {}, None
    try:
        for file in filter(Path.is_file, sorted(scratch.rglob("*"))):
            name = file.relative_to(scratch).as_posix()
            checksums[name] = _checksum(file)
            (folder / name).upload(file)
    except OSError as error:
        failure = str(error)
    ranks, failures = zip(*trainer.all_gather((checksums, failure)), strict=True)
    if any(failures):
        raise OSError(next(filter(None, failures)))
    files = {name: checksum for rank in ranks for name, checksum in rank.items()}
    return {"folder": folder.name, "files": files} if files else None


def commit(trainer: tb.Trainer, scratch: Path) -> dict[str, Any] | None:
    """On every rank: sync and checksum the files. Return the list for the checkpoint's file."""
    trainer.barrier()
    files = [p for p in sorted(scratch.rglob("*")) if p.is_file()] if trainer.rank == 0 else []
    names = trainer.broadcast([file.relative_to(scratch).as_posix() for file in files])
    if not names:
        return None
    mine = names[trainer.rank :: trainer.world_size]
    for name in mine:
        sync(scratch / name)
    ranks = trainer.all_gather({name: _checksum(scratch / name) for name in mine})
    folder = scratch.with_name(_final_name(scratch))
    if trainer.rank == 0:
        for inner in {scratch, *(file.parent for file in files)}:
            sync(inner)
        scratch.rename(folder)
        sync(folder.parent)
    return {"folder": folder.name, "files": {k: v for rank in ranks for k, v in rank.items()}}


def _final_name(scratch: Path) -> str:
    return scratch.name.removeprefix(".").removesuffix(SCRATCH_SUFFIX)


def folder_of(path: Location, contents: Mapping[str, Any]) -> Location | None:
    listed = contents["annex"]
    return None if listed is None else path.with_name(listed["folder"])


def files_of(path: Location, contents: Mapping[str, Any]) -> list[Location]:
    if (folder := folder_of(path, contents)) is None:
        return []
    names = contents["annex"]["files"]
    for name in (folder.name, *names):
        if ".." in Path(name).parts or Path(name).is_absolute():
            raise tb.ConfigurationError(f"{path} lists {name!r}, which is outside its folder.")
    return [folder / name for name in names]


@contextlib.contextmanager
def on_disk(path: Location, contents: Mapping[str, Any]) -> Iterator[Path | None]:
    """Yield the checkpoint's folder, or for a URL a download of it."""
    folder = folder_of(path, contents)
    if not isinstance(folder, URL):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="trainbus-") as scratch:
        for name, file in zip(contents["annex"]["files"], files_of(path, contents), strict=True):
            assert isinstance(file, URL)
            file.download(Path(scratch, name))
        yield Path(scratch)


def fault_in(path: Location, contents: Mapping[str, Any]) -> str | None:
    listed = contents["annex"] or {"files": {}}
    for part, (name, checksum) in zip(
        files_of(path, contents), listed["files"].items(), strict=True
    ):
        if not part.is_file():
            return f"{listed['folder']}/{name} is missing"
        with local_copy(part) as file:
            if _checksum(file) != checksum:
                return f"{listed['folder']}/{name} fails its checksum"
    return None


def belonging_to(path: Location) -> list[Location]:
    beside: list[Location] = [*path.parent.iterdir()]
    return [p for p in beside if p.name.startswith(f"{path.name}.") and p.suffix == _SUFFIX]


def remove(path: Location, *, but: Location | None = None) -> None:
    for folder in belonging_to(path):
        if folder != but:
            folder.remove() if isinstance(folder, URL) else shutil.rmtree(folder)


def remove_unfinished(run: URL) -> None:
    """Remove the shards whose checkpoint's file never arrived."""
    entries = run.iterdir()
    saved = {entry.stem for entry in entries if entry.suffix in (".ckpt", ".damaged")}
    for entry in entries:
        step, _, rest = entry.name.partition(".ckpt.")
        if step.startswith("step-") and rest.endswith(_SUFFIX) and step not in saved:
            entry.remove()


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum
