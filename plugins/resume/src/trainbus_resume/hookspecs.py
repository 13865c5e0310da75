"""The hooks that resuming adds."""

# mypy: disable-error-code="empty-body"

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from torch.optim import Optimizer

import trainbus as tb
from trainbus.engine import Hooks


@tb.hookspec
def after_rewind(repeat_data: bool) -> None:
    """The fit has gone back to an earlier state. `repeat_data` says if the data went back too."""


@tb.hookspec
def rescue_point(error: Exception | None) -> None:
    """The fit ends early, away from a `save_point`, and `trainer.state_dict()` is whole.

    A validation was cut short by `trainer.interrupt`, or it or the training loader failed. A fit
    that resumes from this state does the unfinished part again. Every rank emits the hook. Only
    if it has a listener are validations cut short, and the errors of logs put off until a save.

    - `error`: what this rank will raise next, or None.
    """


@tb.hookspec
def replay_progress(done: int, total: int) -> None:
    """A resume has passed over `done` of `total` batches. `trainer.interrupt` ends the replay."""


@tb.hookspec(kind="action", tier="engine")
def load_stage(state: Mapping[str, Any], options: Mapping[str, bool], passed_over: bool) -> None:
    """Load the state at the end of a finished fit, with the `options` of `load_state_dict`.

    With `passed_over` that is the running fit, which will not train. Otherwise it is the fit before
    the running one, and the model stays as the script has it.
    """


@tb.hookspec(kind="action", tier="engine")
def optimizer_state(optimizer: Optimizer) -> Mapping[str, Any]:
    """Return the optimizer's part of `trainer.state_dict()`. The default is its `state_dict`."""


@tb.hookspec(kind="action", tier="engine")
def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Load what `optimizer_state` returned."""


@tb.hookspec(tier="engine")
def per_rank_keys() -> Iterable[str] | None:
    """Return more keys of `trainer.state_dict()` to save for each rank, such as "model"."""


@tb.hookspec(kind="action", tier="engine")
def own_state_part(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the part of this rank's `trainer.state_dict()` that may differ from rank 0's.

    All ranks call it together.
    """


@tb.hookspec(kind="action", tier="engine")
def state_for_rank(
    state: Mapping[str, Any], others: Sequence[Mapping[str, Any]]
) -> Mapping[str, Any]:
    """Return rank 0's saved `state` as this rank needs it. `others` are the later ranks' parts."""


if TYPE_CHECKING:

    class Emitted(Hooks):
        after_rewind = Hooks.event(after_rewind)
        rescue_point = Hooks.event(rescue_point)
        replay_progress = Hooks.event(replay_progress)
        load_stage = staticmethod(load_stage)
        optimizer_state = staticmethod(optimizer_state)
        load_optimizer_state = staticmethod(load_optimizer_state)
        per_rank_keys = Hooks.event(per_rank_keys)
        own_state_part = staticmethod(own_state_part)
        state_for_rank = staticmethod(state_for_rank)


def of(trainer: tb.Trainer) -> "Emitted":
    """Return `trainer.hook`, with the types of these hooks."""
    return cast("Emitted", trainer.hook)
