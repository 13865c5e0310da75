"""The part of a state that differs from rank to rank."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import trainbus as tb
from trainbus.inspection import plugins_with
from trainbus_resume import hookspecs

_PER_RANK = ("gradients", "random", "data", "progress", "metrics", "call_counts", "attributes")


def _keys_per_rank(trainer: tb.Trainer) -> list[str]:
    return [*_PER_RANK, *(key for keys in hookspecs.of(trainer).per_rank_keys() for key in keys)]


def own_part(trainer: tb.Trainer, state: Mapping[str, Any]) -> dict[str, Any]:
    plugins = {name: state["plugins"][name] for name in plugins_with(trainer, "state_per_rank")}
    return {key: state[key] for key in _keys_per_rank(trainer)} | {"plugins": plugins}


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
