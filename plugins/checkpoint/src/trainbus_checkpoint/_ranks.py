"""The part of a state that differs from rank to rank."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import trainbus as tb

_OWN = ("gradients", "random", "data", "progress", "metrics")


def own_part(trainer: tb.Trainer, state: Mapping[str, Any]) -> dict[str, Any]:
    names = [n for n, plugin in trainer.plugins.items() if getattr(plugin, "state_per_rank", False)]
    return {key: state[key] for key in _OWN} | {"plugins": {n: state["plugins"][n] for n in names}}


def for_this_rank(
    trainer: tb.Trainer, state: Mapping[str, Any], others: Sequence[Mapping[str, Any]]
) -> Mapping[str, Any]:
    """Return rank 0's `state` as this rank needs it. `others` are the later ranks' own parts."""
    saved, rank = len(others) + 1, trainer.rank
    if saved == trainer.world_size:
        own = others[rank - 1] if rank else state
        return {**state, **own, "plugins": {**state["plugins"], **own["plugins"]}}
    if rank == 0:
        warnings.warn(
            f"The checkpoint is from {saved} ranks and this run has {trainer.world_size}. Weights, "
            "optimizers and counters are exact; random streams, the unfinished epoch's metrics and "
            "the split of its remaining data are not.",
            stacklevel=2,
        )
    local = own_part(trainer, {**state, "plugins": dict.fromkeys(trainer.plugins)})["plugins"]
    return {
        **state,
        "data": {**state["data"], "loader": None, "exhausted": False},
        # Ranks that shared rank 0's global streams would draw the same dropout masks.
        "random": {
            k: v
            for k, v in state["random"].items()
            if rank == 0 or k.startswith(("train.", "source."))
        },
        "plugins": {k: v for k, v in state["plugins"].items() if rank == 0 or k not in local},
    }
