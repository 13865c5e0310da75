"""DTensors, through `torch.distributed.checkpoint`. Its modules are slow, and imported on use."""

# ruff: noqa: PLC0415

import pickle
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus_checkpoint._values import decode

_SUBFOLDER = "tensors"


def sharded_in(model: nn.Module) -> list[Any]:
    return [parameter for parameter in model.parameters() if hasattr(parameter, "to_local")]


def write(shards: Mapping[str, Tensor], folder: Path) -> None:
    """On every rank: write its own shards. If any rank fails, all raise."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.state_dict_saver import save

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.9's own use
            save(dict(shards), checkpoint_id=folder / _SUBFOLDER)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(getattr(cause, "errno", None), str(cause)) from error


def read(encoded: Any, folder: Path | None, model: nn.Module | None) -> Any:
    """Decode a state. What was sharded comes back sharded as `model` is, or else whole."""
    live = [] if model is None else sharded_in(model)
    by_shape = {tuple(parameter.shape): parameter for parameter in live}
    targets: dict[str, Tensor] = {}

    def room(key: str, shape: list[int], dtype: torch.dtype) -> Tensor:
        if key not in targets and live:
            from torch.distributed.tensor import empty

            like = by_shape.get(tuple(shape), live[0])
            targets[key] = empty(
                *shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements
            )
        elif key not in targets:
            targets[key] = torch.empty(shape, dtype=dtype)
        return targets[key]

    state = decode(encoded, room)
    if targets:
        assert folder is not None
        _fill(targets, folder / _SUBFOLDER)
    return state


def spread(weights: Mapping[str, Any], model: nn.Module) -> Any:
    """Return saved weights or gradients, with the whole ones cut up if the model's are."""
    live = dict(getattr(model, "_orig_mod", model).named_parameters(remove_duplicate=False))
    cut = {key: _cut(value, live.get(key)) for key, value in weights.items()}
    return weights if all(cut[key] is weights[key] for key in cut) else cut


def spread_state(
    state: Mapping[str, Any], model: nn.Module, optimizers: Sequence[Optimizer]
) -> Any:
    if not sharded_in(model):
        return state
    for optimizer, entry in zip(optimizers, state["optimizers"], strict=False):
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(held):
            values = entry["state"].get("state", {}).get(index, {})
            values.update({name: _cut(value, parameter) for name, value in values.items()})
    return {**state, **{key: spread(state[key], model) for key in ("model", "gradients")}}


def _cut(value: Any, like: Any) -> Any:
    whole = isinstance(value, Tensor) and not hasattr(value, "to_local")
    if not (whole and hasattr(like, "to_local") and value.shape == like.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


def _fill(targets: dict[str, Tensor], folder: Path) -> None:
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load

    with (folder / ".metadata").open("rb") as file:
        _IndexReader(file).load()  # before torch unpickles it with no such care
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        load(targets, storage_reader=FileSystemReader(folder), no_dist=True)


class _IndexReader(pickle.Unpickler):
    """The index of the shards is a pickle. This one takes only the classes that it is made of."""

    def find_class(self, module: str, name: str) -> Any:
        records = (
            module == "torch.distributed.checkpoint.metadata" and name.strip("_")[:1].isupper()
        )
        known = (
            (records and "." not in name)
            or (module, name) == ("torch.distributed.checkpoint.filesystem", "_StorageInfo")
            or (module, name) in (("torch", "Size"), ("torch.serialization", "_get_layout"))
            or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype))
            or (module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"))
        )
        if not known:
            raise tb.ConfigurationError(
                f"The index of the checkpoint's shards names {module}.{name}, and loading it could "
                "run code. Use a checkpoint that trainbus wrote."
            )
        return super().find_class(module, name)
