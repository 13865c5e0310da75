"""The hooks that checkpoints add, for plugins that have a say in what is saved."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import trainbus as tb


@tb.hookspec(tier="engine")
def per_rank_keys() -> Iterable[str] | None:
    """Return more keys of `trainer.state_dict()` to save for each rank, such as "model"."""


@tb.hookspec(kind="chain")
def pack_state(state: Mapping[str, Any], folder: Path) -> Mapping[str, Any] | None:
    """Return what to save in place of `trainer.state_dict()`. Emitted on every rank.

    Rank 0's result goes in the file, and its DTensors, with the other ranks' shards, in `folder`.
    An engine may create `folder` and write files of its own there. They become part of the
    checkpoint: as atomic as the rest, checked when it is read, and removed with it.
    """


@tb.hookspec(kind="chain")
def unpack_state(state: Mapping[str, Any], folder: Path | None) -> Mapping[str, Any] | None:
    """Return what to give `trainer.load_state_dict`. `folder` is None if nothing was put there."""


@tb.hookspec
def weights_to_keep() -> Iterable[str] | None:
    """Return the names of frozen parameters that `Checkpoint(frozen=False)` must save all the same.

    Use it for weights that a new run of the script would not give the same values again.
    """
