"""The `trainbus inspect` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import trainbus as tb
from trainbus.inspection import printable
from trainbus.storage import locate
from trainbus_checkpoint import _files, _frozen, _restoring
from trainbus_checkpoint._encoding import decode


def main(arguments: Sequence[str]) -> None:
    """Check a checkpoint, and print what is in it."""
    parser = argparse.ArgumentParser("trainbus inspect", description=main.__doc__)
    parser.add_argument("file", help="a checkpoint, or a folder for its newest")
    parser.add_argument("--tensors", action="store_true", help="list the model's tensors too")
    options = parser.parse_args(arguments)
    given = locate(options.file, "file")
    path, contents = (
        _restoring.newest_whole(given) if given.is_dir() else (given, _files.read(given))
    )
    if path is None or contents is None:
        raise tb.ConfigurationError(f"There is no checkpoint in {given}.")
    state = contents["state"]
    progress = state["progress"]
    weights = decode(
        {key: value for key, value in state["model"].items() if not key.endswith("_extra_state")},
        lambda _key, shape, dtype: torch.empty(shape, dtype=dtype, device="meta"),
    )
    tensors = {key: value for key, value in weights.items() if isinstance(value, Tensor)}
    size = path.stat().st_size if isinstance(path, Path) else path.size()
    lines = {
        "file": f"{path} ({size:,} bytes, format {contents['version']}, whole)",
        "shards": contents["annex"]
        and f"{len(contents['annex']['files'])} files in {contents['annex']['folder']}",
        "resumes at": "step {step}, epoch {epoch}, batch {batch_idx}".format(**progress),
        "ranks": len(contents["ranks"]) + 1,
        "model": f"{len(tensors)} tensors, {sum(t.numel() for t in tensors.values()):,} values"
        + (", and the weights used for evaluation" if contents["evaluated"] else ""),
        "left out": (frozen := _frozen.left_out(contents, "state"))
        and f"{len(frozen)} frozen parameters",
        "built with": (packed := contents.get("hyperparameters"))
        and ", ".join(f"{name}={value!r:.60}" for name, value in packed["values"].items()),
        "optimizers": ", ".join(entry["type"] for entry in state["optimizers"]),
        "schedulers": ", ".join(entry["type"] for entry in state["schedulers"]),
        "plugins": ", ".join(f"{n} (v{entry['version']})" for n, entry in state["plugins"].items()),
        "random": ", ".join(state["random"]),
        "monitor": contents["monitor"]
        and f"{contents['monitor']} ({contents['mode']}), in this file {contents['score']}",
        "metrics": ", ".join(f"{name}={value:.6g}" for name, value in state["metrics"].items()),
    }
    text = [f"{label:<12}{value or '-'}" for label, value in lines.items()]
    if options.tensors:
        text += [f"  {key} {tuple(t.shape)} {t.dtype}" for key, t in tensors.items()]
    for line in text:  # The names come from the file, and may hold control characters.
        print(printable(line))
