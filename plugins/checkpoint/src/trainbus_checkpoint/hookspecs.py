"""The hooks that checkpoints add, for plugins that have a say in what is saved."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import trainbus as tb
from trainbus.engine import Hooks


@tb.hookspec
def final_weights() -> AbstractContextManager[object] | None:
    """Return a context inside which the model holds the weights that a finished fit is to give.

    `Checkpoint` enters it on all ranks for the last save, inside those of
    `evaluation_weights`, so that `load_weights` and `export` give these weights. Put the training
    weights back on leaving: a longer resume goes on from them. A signal or a time limit does not
    finish a fit.
    """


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


if TYPE_CHECKING:

    class Emitted(Hooks):
        final_weights = Hooks.event(final_weights)
        pack_state = Hooks.chain(pack_state)
        unpack_state = Hooks.chain(unpack_state)
        weights_to_keep = Hooks.event(weights_to_keep)


def of(trainer: tb.Trainer) -> "Emitted":
    """Return `trainer.hook`, with the types of these hooks."""
    return cast("Emitted", trainer.hook)
