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
from trainbus.inspection import is_sharded
from trainbus.weights import plain_name, saved_order
from trainbus_checkpoint._encoding import decode

_SUBFOLDER = "tensors"


def sharded_in(model: nn.Module) -> list[Any]:
    return list(filter(is_sharded, model.parameters()))


def write(shards: Mapping[str, Tensor], folder: Path) -> None:
    """On every rank: write its own shards. If any rank fails, all raise."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.9 uses it.
            # The files are synced later, in a way that suits every mount.
            writer = FileSystemWriter(folder / _SUBFOLDER, sync_files=False)
            save(dict(shards), storage_writer=writer)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(getattr(cause, "errno", None), str(cause)) from cause


def read(encoded: Any, folder: Path | None, model: nn.Module | None) -> Any:
    """Decode a state. What was sharded comes back sharded as `model` is, or else whole."""
    live = [] if model is None else sharded_in(model)
    by_shape = {tuple(parameter.shape): parameter for parameter in live}
    targets: dict[str, Tensor] = {}

    def allocate(key: str, shape: list[int], dtype: torch.dtype) -> Tensor:
        if key not in targets and live:
            from torch.distributed.tensor import empty

            like = by_shape.get(tuple(shape), live[0])
            targets[key] = empty(
                *shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements
            )
        elif key not in targets:
            targets[key] = torch.empty(shape, dtype=dtype)
        return targets[key]

    state = decode(encoded, allocate)
    if targets:
        assert folder is not None
        _load_into(targets, folder / _SUBFOLDER)
    return state


def shard_weights(weights: Mapping[str, Any], model: nn.Module) -> Any:
    """Return saved weights or gradients, sharded wherever the model's parameters are."""
    live = {plain_name(k): v for k, v in model.named_parameters(remove_duplicate=False)}
    sharded = {key: _shard_like(value, live.get(plain_name(key))) for key, value in weights.items()}
    return weights if all(sharded[key] is weights[key] for key in sharded) else sharded


def shard_state(state: Mapping[str, Any], model: nn.Module, optimizers: Sequence[Optimizer]) -> Any:
    if not sharded_in(model):
        return state
    for optimizer, entry in zip(optimizers, state["optimizers"], strict=False):
        for index, parameter in enumerate(saved_order(model, optimizer, entry)):
            values = entry["state"].get("state", {}).get(index, {})
            values.update({name: _shard_like(value, parameter) for name, value in values.items()})
    return {**state, **{key: shard_weights(state[key], model) for key in ("model", "gradients")}}


def _shard_like(value: Any, like: Any) -> Any:
    whole = isinstance(value, Tensor) and not is_sharded(value)
    if not (whole and is_sharded(like) and value.shape == like.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


def _load_into(targets: dict[str, Tensor], folder: Path) -> None:
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata
    from torch.distributed.checkpoint.state_dict_loader import load

    # torch unpickles the index unchecked, and any entry that the index does not call a tensor.
    with (folder / ".metadata").open("rb") as file:
        entries = _IndexReader(file).load().state_dict_metadata
    if others := [
        key for key, entry in entries.items() if type(entry) is not TensorStorageMetadata
    ]:
        raise _unsafe(f"The checkpoint's shards hold {others[0]!r}, which is not a tensor")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            load(targets, storage_reader=FileSystemReader(folder), no_dist=True)
        except CheckpointException as error:
            if isinstance(next(iter(error.failures.values()))[0], pickle.UnpicklingError):
                raise _unsafe("The checkpoint's shards hold a pickled object") from error
            raise


def _unsafe(finding: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"{finding}, and loading it could run code. Use a checkpoint that trainbus wrote."
    )


class _IndexReader(pickle.Unpickler):
    """The index of the shards is a pickle. This reader accepts only the classes of an index."""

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
            raise _unsafe(f"The index of the checkpoint's shards names {module}.{name}")
        return super().find_class(module, name)
