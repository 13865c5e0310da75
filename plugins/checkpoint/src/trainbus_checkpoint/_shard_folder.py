"""The folder beside a checkpoint file, for what several ranks write.

The folder is complete and on disk before the file that names it, and its name is never reused.
So renaming the file commits both, and a checkpoint that is replaced stays whole until then.
The file lists the folder and its checksums under the key "annex".
"""

import glob
import os
import secrets
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trainbus as tb

SCRATCH_SUFFIX = ".partial"
_SUFFIX = ".shards"


def scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{_SUFFIX}{SCRATCH_SUFFIX}")


def commit(trainer: tb.Trainer, scratch: Path) -> dict[str, Any] | None:
    """On every rank: sync and checksum the files. Return the list for the checkpoint's file."""
    trainer.barrier()
    files = [p for p in sorted(scratch.rglob("*")) if p.is_file()] if trainer.rank == 0 else []
    names = trainer.broadcast([file.relative_to(scratch).as_posix() for file in files])
    if not names:
        return None
    mine = names[trainer.rank :: trainer.world_size]
    ranks = trainer.all_gather({name: _checksum(scratch / name, sync=True) for name in mine})
    folder = scratch.with_name(scratch.name.removeprefix(".").removesuffix(SCRATCH_SUFFIX))
    if trainer.rank == 0:
        for inner in {scratch, *(file.parent for file in files)}:
            sync_folder(inner)
        scratch.rename(folder)
        sync_folder(folder.parent)
    return {"folder": folder.name, "files": {k: v for rank in ranks for k, v in rank.items()}}


def folder_of(path: Path, contents: Mapping[str, Any]) -> Path | None:
    listed = contents["annex"]
    return None if listed is None else path.with_name(listed["folder"])


def fault_in(path: Path, contents: Mapping[str, Any]) -> str | None:
    folder = folder_of(path, contents)
    if folder is None:
        return None
    for name, checksum in contents["annex"]["files"].items():
        if not (folder / name).is_file():
            return f"{folder.name}/{name} is missing"
        if _checksum(folder / name) != checksum:
            return f"{folder.name}/{name} fails its checksum"
    return None


def belonging_to(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.name)}.*{_SUFFIX}"))


def remove(path: Path, *, but: Path | None = None) -> None:
    for folder in belonging_to(path):
        if folder != but:
            shutil.rmtree(folder)


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows cannot open a folder, and needs no such step."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _checksum(path: Path, *, sync: bool = False) -> int:
    checksum = 0
    with path.open("r+b" if sync else "rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
        if sync:
            os.fsync(file.fileno())
    return checksum
