"""Noticing a fit whose windows apply no update."""

import warnings

import trainbus as tb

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

    def __init__(self, first_step: int = 0) -> None:
        self._first_step = first_step
        self.in_a_row = 0

    def add_one(self, trainer: tb.Trainer) -> None:
        self.in_a_row += 1
        if self.in_a_row == _TOO_MANY:
            self._refuse_if_endless(trainer)
            warnings.warn(
                f"The last {_TOO_MANY} windows applied no update. {_ADVICE}", stacklevel=2
            )

    def check_epoch(self, trainer: tb.Trainer) -> None:
        enough = self.in_a_row >= _TOO_MANY_IF_A_WHOLE_EPOCH  # That is so on all ranks or on none.
        if enough and self.in_a_row >= max(trainer.all_gather(trainer.progress.batch_idx)):
            self._refuse_if_endless(trainer)

    def warn_if_nothing_was_applied(self, trainer: tb.Trainer) -> None:
        if self.in_a_row and trainer.progress.step == self._first_step:
            warnings.warn(f"This fit applied no update. {_ADVICE}", stacklevel=2)

    def _refuse_if_endless(self, trainer: tb.Trainer) -> None:
        if trainer.max_epochs is None and not trainer.fast_dev_run:
            raise tb.ConfigurationError(
                f"max_steps={trainer.max_steps} cannot be reached: the last {self.in_a_row} "
                f"windows applied no update. {_ADVICE} If this is meant, set `max_epochs` too."
            )
