"""The hooks that reports add. They are emitted on rank 0 only."""

# mypy: disable-error-code="empty-body"

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import trainbus as tb
from trainbus.engine import Hooks


@tb.hookspec
def extra_hyperparameters() -> Mapping[str, Any] | None:
    """Return hyperparameters that the model does not hold, for the run record and the trackers."""


@tb.hookspec
def output_locations() -> Mapping[str, object] | None:
    """Return where the plugin's results are, by label, as in `{"best checkpoint": path}`.

    A run's last lines and its record show them. It is emitted after every `teardown`.
    """


@tb.hookspec
def media_ready(name: str, media: Any, step: int) -> None:
    """`log_media` was called. `media` is a string, or a numpy image of height by width by RGB."""


if TYPE_CHECKING:

    class Emitted(Hooks):
        extra_hyperparameters = Hooks.event(extra_hyperparameters)
        output_locations = Hooks.event(output_locations)
        media_ready = Hooks.event(media_ready)


def of(trainer: tb.Trainer) -> "Emitted":
    """Return `trainer.hook`, with the types of these hooks."""
    return cast("Emitted", trainer.hook)
