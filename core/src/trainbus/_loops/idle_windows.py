"""Noticing a fit whose windows apply no update."""

import warnings

from trainbus._errors import ConfigurationError
from trainbus._state.run_state import RunState

# With no `max_epochs`, so many idle windows in a row mean that `max_steps` will never come. Loss
# scaling may skip the first twenty or so updates, and a tiny dataset has one window an epoch.
_TOO_MANY_IF_A_WHOLE_EPOCH = 100
_TOO_MANY = 2000
_ADVICE = (
    "Check that `training_step` returns a loss (or, under manual optimization, steps an "
    "optimizer), and that not every update is skipped."
)


class IdleWindows:
    """Counts the windows in a row that applied no update."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._first_step = state.progress.step
        self.in_a_row = 0

    def add_one(self) -> None:
        self.in_a_row += 1
        if self.in_a_row == _TOO_MANY:
            self._refuse_if_endless()
            warnings.warn(
                f"The last {_TOO_MANY} windows applied no update. {_ADVICE}", stacklevel=5
            )

    def check_epoch(self, batches: int) -> None:
        if self.in_a_row >= max(_TOO_MANY_IF_A_WHOLE_EPOCH, batches):
            self._refuse_if_endless()

    def warn_if_nothing_was_applied(self) -> None:
        if self.in_a_row and self._state.progress.step == self._first_step:
            warnings.warn(f"This fit applied no update. {_ADVICE}", stacklevel=5)

    def _refuse_if_endless(self) -> None:
        limits = self._state.limits
        if limits.max_epochs is None and not limits.fast_dev_run:
            raise ConfigurationError(
                f"max_steps={limits.max_steps} cannot be reached: the last {self.in_a_row} "
                f"windows applied no update. {_ADVICE} If this is meant, set `max_epochs` too."
            )
