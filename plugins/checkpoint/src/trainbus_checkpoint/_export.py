"""Writing a checkpoint's weights for other programs: `export`, and the command of that name."""

import argparse
import errno
import functools
import inspect
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus import files, options
from trainbus.inspection import printable
from trainbus.storage import URL, Location, locate
from trainbus_checkpoint import _dtensors, _frozen, _shard_folder
from trainbus_checkpoint._weights import find, weights_in

_GROUP = "trainbus.exporters"
_WRITE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_BASE = options.Rule(
    lambda given: isinstance(given, nn.Module) and not _dtensors.sharded_in(given),
    "a model that is not sharded",
    optional=True,
)


def export(
    source: str | os.PathLike[str] | Location,
    output: str | os.PathLike[str] | Location,
    *,
    format: str = "torch",  # noqa: A002
    best: bool = True,
    base: nn.Module | None = None,
    merge: bool = False,
) -> Location:
    """Write the weights that `load_weights` would load, and return the checkpoint's path or URL.

    Args:
        source: A checkpoint, sharded or not, or a run's folder.
        output: A new file, or a new folder if the format needs one. It appears whole or not at all.
        format: "torch", "safetensors", or one that a plugin adds, such as "huggingface".
        best: Whether to take a folder's best checkpoint, or its latest.
        base: A model with the frozen weights that `Checkpoint(frozen=False)` has left out.
        merge: Whether to fold an adapter into its base. It needs the format "huggingface".
    """
    given, target = locate(source, "source", of="export"), locate(output, "output", of="export")
    options.choice(*_formats()).check(format, "format", of="export")
    options.flag().check(best, "best", of="export")
    _BASE.check(base, "base", of="export")
    write: Any = _OWN.get(format) or metadata.entry_points(group=_GROUP)[format].load()
    if options.flag().check(merge, "merge", of="export"):
        if "merge" not in inspect.signature(write).parameters:
            raise tb.ConfigurationError(f'The format {format!r} cannot merge. Use "huggingface".')
        write = functools.partial(write, merge=True)
    if target.exists():
        raise tb.ConfigurationError(f"{target} exists. Remove it, or choose another name.")
    path, contents = find(given, best=best)
    weights, missing = weights_in(path, contents, None)
    complete = functools.partial(_completed, path, weights, missing) if missing else None
    if complete is not None and base is not None:
        weights, complete = complete(base), None
    beside = None if isinstance(target, URL) else target.parent
    if beside is not None:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".trainbus-", dir=beside) as scratch:
        built = Path(scratch, target.name)
        try:
            if format in _OWN:
                write(weights, built)
            else:
                write(built, weights, _States(path, contents), complete)
        except Exception as error:  # Each library reports a full disk as an error of its own kind.
            if (failure := files.write_error(target, error)).errno in _WRITE_FAILURES:
                raise failure from error
            raise
        _publish(built, target)
    if complete is not None and format in _OWN:
        warnings.warn(
            f"{target} lacks the {len(missing)} frozen parameters that the checkpoint leaves out. "
            "Load it over the base weights with strict=False, or call `export(..., base=model)`.",
            stacklevel=2,
        )
    return path


def main(arguments: Sequence[str]) -> None:
    """Write a checkpoint's weights, sharded or not, for torch, safetensors or Hugging Face."""
    parser = argparse.ArgumentParser("trainbus export", description=main.__doc__)
    parser.add_argument("checkpoint", help="a checkpoint, or a folder for its best")
    parser.add_argument("output", help="a new file, or for huggingface a new folder")
    parser.add_argument("--format", default="torch", choices=_formats(), help="default: torch")
    parser.add_argument("--latest", action="store_true", help="take the folder's latest instead")
    parser.add_argument("--merge", action="store_true", help="fold an adapter into its base")
    given = parser.parse_args(arguments)
    source, output = locate(given.checkpoint, "checkpoint"), locate(given.output, "output")
    path = export(source, output, format=given.format, best=not given.latest, merge=given.merge)
    print(printable(f"Wrote the weights of {path} to {output}."))


class _States(Mapping[str, Any]):
    """The plugins' saved states. Only those that an exporter asks for are decoded."""

    def __init__(self, path: Location, contents: Mapping[str, Any]) -> None:
        self._path, self._contents, self._saved = path, contents, contents["state"]["plugins"]

    def __getitem__(self, name: str) -> Any:
        with _shard_folder.on_disk(self._path, self._contents) as folder:
            return _dtensors.read(self._saved[name]["state"], folder, None)

    def __iter__(self) -> Any:
        return iter(self._saved)

    def __len__(self) -> int:
        return len(self._saved)


def _formats() -> list[str]:
    return [*_OWN, *sorted(metadata.entry_points(group=_GROUP).names - _OWN.keys())]


def _completed(path: Location, weights: Any, missing: Mapping[str, str], base: nn.Module) -> Any:
    try:
        whole = _frozen.completed(weights, missing, base)
    except tb.ConfigurationError as error:
        raise tb.ConfigurationError(f"{path} cannot be exported. {error}") from error
    whole.update({name: whole[name].cpu() for name in missing})
    return whole


def _publish(built: Path, target: Location) -> None:
    if isinstance(target, Path):
        # safetensors makes files that only their owner can read, whatever the umask says.
        (ordinary := built.with_name(f"{built.name}.mode")).touch()
        for file in filter(Path.is_file, [built, *built.rglob("*")]):
            shutil.copymode(ordinary, file)
            files.sync(file)
        built.rename(target)
        files.sync(target.parent)
    elif built.is_file():
        target.upload(built)
    else:
        for file in filter(Path.is_file, sorted(built.rglob("*"))):
            (target / file.relative_to(built).as_posix()).upload(file)


def _write_torch(weights: Mapping[str, Any], output: Path) -> None:
    with output.open("xb") as file:
        torch.save(weights, file)


def _write_safetensors(weights: Mapping[str, Any], output: Path) -> None:
    try:
        from safetensors.torch import save_file  # noqa: PLC0415 (it is an extra)
    except ImportError as error:
        raise tb.ConfigurationError("That format needs `pip install safetensors`.") from error
    tensors, storages = {}, set()
    for name, value in weights.items():
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            raise tb.ConfigurationError(
                f"{name} is not a dense tensor, and safetensors holds nothing else. Use the format "
                '"torch".'
            )
        # The format has no tied weights, so each name after the first gets a copy.
        storage = value.untyped_storage().data_ptr()
        tensors[name] = (value.clone() if storage in storages else value).contiguous()
        storages.add(storage)
    save_file(tensors, output, metadata={"format": "pt"})


_OWN: dict[str, Callable[[Mapping[str, Any], Path], None]] = {
    "torch": _write_torch,
    "safetensors": _write_safetensors,
}
