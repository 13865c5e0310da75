"""The `trainbus export` command."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

import trainbus as tb
from trainbus.storage import locate
from trainbus_checkpoint._weights import read_weights


def main(arguments: Sequence[str]) -> None:
    """Write a checkpoint's weights, sharded or not, as one plain state_dict."""
    parser = argparse.ArgumentParser("trainbus export", description=main.__doc__)
    parser.add_argument("checkpoint", help="a checkpoint, or a folder for its best")
    parser.add_argument("output", help="a new file, for torch.load")
    parser.add_argument("--latest", action="store_true", help="take the folder's latest instead")
    options = parser.parse_args(arguments)
    source, output = locate(options.checkpoint, "checkpoint"), locate(options.output, "output")
    if output.exists():
        raise tb.ConfigurationError(f"{output} exists. Remove it, or choose another name.")
    path, weights, _ = read_weights(source, None, best=not options.latest)
    if isinstance(output, Path):
        _write(weights, output)
    else:
        with tempfile.TemporaryDirectory(prefix="trainbus-") as folder:
            _write(weights, built := Path(folder, output.name))
            output.upload(built)
    print(f"Wrote the weights of {path} to {output}.")


def _write(weights: object, output: Path) -> None:
    with output.open("xb") as file:
        try:
            torch.save(weights, file)
        except BaseException:
            output.unlink()
            raise
