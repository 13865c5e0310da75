"""The part of a state that differs from rank to rank."""

import hashlib
import io
import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import trainbus as tb
from trainbus.inspection import is_sharded, plugins_with
from trainbus.weights import checksums
from trainbus_resume import hookspecs

_PER_RANK = ("gradients", "random", "data", "progress", "metrics", "call_counts", "attributes")


def _keys_per_rank(trainer: tb.Trainer) -> list[str]:
    return [*_PER_RANK, *(key for keys in hookspecs.of(trainer).per_rank_keys() for key in keys)]


def own_part(trainer: tb.Trainer, state: Mapping[str, Any]) -> dict[str, Any]:
    """All ranks call this. A plugin's state is a part of it unless it is the same as rank 0's."""
    declared, states = plugins_with(trainer, "state_per_rank"), state["plugins"]
    marks = {name: _digest(own) for name, own in states.items() if name not in declared}
    first = trainer.broadcast(marks)
    alike = {name for name, mark in marks.items() if mark and mark == first.get(name)}
    plugins = {name: own for name, own in states.items() if name not in alike}
    return {key: state[key] for key in _keys_per_rank(trainer)} | {"plugins": plugins}


class _Summarizer(pickle.Pickler):
    """Writes a tensor's shape and type, and sets the tensor aside for its checksum."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: object) -> object:
        if is_sharded(value):  # Each rank writes its shard in any case.
            return "shard"
        if isinstance(value, torch.Tensor):
            self.tensors.append(value.detach())
            return repr((value.shape, value.dtype))
        return None


def _digest(state: object) -> bytes | None:
    """Return None for a state that cannot be compared, such as one with a sparse tensor."""
    summarizer = _Summarizer(file := io.BytesIO())
    try:
        summarizer.dump(state)
        summarizer.dump([sums.tolist() for sums in checksums(summarizer.tensors)])
    except Exception:
        return None
    return hashlib.sha256(file.getbuffer()).digest()


def for_this_rank(
    trainer: tb.Trainer, state: Mapping[str, Any], others: Sequence[Mapping[str, Any]]
) -> Mapping[str, Any]:
    """Return rank 0's `state` as this rank needs it. `others` are the later ranks' own parts."""
    saved, rank = len(others) + 1, trainer.rank
    if saved == trainer.world_size:
        own = others[rank - 1] if rank else state
        parts = {key: own[key] for key in _keys_per_rank(trainer) if key in own}
        return {**state, **parts, "plugins": {**state["plugins"], **own["plugins"]}}
    if rank == 0:
        warnings.warn(
            f"The checkpoint is from {saved} ranks and this run has {trainer.world_size}. Weights, "
            "optimizers and counters are exact; random streams, the unfinished epoch's metrics and "
            "the batches that its remaining samples fall into are not.",
            stacklevel=2,
        )
    local = plugins_with(trainer, "state_per_rank")
    return {
        **state,
        "data": {**state["data"], "exhausted": False, "rows": {}, "pending": []}
        | ({} if state["data"].get("live") else {"loader": None}),
        # Ranks that shared rank 0's global streams would draw the same dropout masks.
        "random": {
            k: v
            for k, v in state["random"].items()
            if rank == 0 or k.startswith(("train.", "source."))
        },
        "plugins": {k: v for k, v in state["plugins"].items() if rank == 0 or k not in local},
    }
