"""The `time-limit` plugin."""

import datetime
import math
import time
from typing import Any, ClassVar

import attrs

import trainbus as tb
from trainbus import options
from trainbus.inspection import is_at_limit
from trainbus_checkpoint import _slurm

_LONGEST_DEFAULT_RESERVE = 120.0


def _seconds(given: Any) -> Any:
    if isinstance(given, datetime.timedelta):
        return given.total_seconds()
    # Two fields are refused, because "01:30" could be hours and minutes.
    return _slurm.seconds_in(given) if isinstance(given, str) and given.count(":") == 2 else given


_DURATION = 'seconds, a timedelta or "HH:MM:SS"'
_LIMIT = options.Rule(
    lambda given: options.number(above=0).accepts(_seconds(given)), f"{_DURATION}, above 0", True
)
_RESERVE = options.Rule(
    lambda given: options.number(least=0).accepts(_seconds(given)), _DURATION, True
)


@attrs.define(eq=False)
class TimeLimit:
    """Ends the fit before time runs out, at one window on all ranks, so that it can be saved.

    Args:
        limit: Seconds, a `timedelta` or "HH:MM:SS", counted from when the plugin is built. Without
            it, the limit is the end of the SLURM job.
        reserve: How much of that time to leave for the last save and the rest of the script, in
            the same forms. The default is a tenth, and at most two minutes. Twice the longest
            update's time is left as well.
    """

    name: ClassVar[str] = "time-limit"
    traits = tb.Traits(unique="Keep the shorter limit.")

    limit: float | datetime.timedelta | str | None = attrs.field(default=None, validator=_LIMIT)
    reserve: float | datetime.timedelta | str | None = attrs.field(
        default=None, kw_only=True, validator=_RESERVE
    )

    reached: bool = attrs.field(default=False, init=False)
    """Whether the limit ended the last fit. It is the same on every rank."""
    _built: float = attrs.field(factory=lambda: time.monotonic(), init=False, repr=False)  # noqa: PLW0108
    _end: float = attrs.field(default=math.inf, init=False, repr=False)  # The reserve starts here.
    _last: float = attrs.field(default=0.0, init=False, repr=False)
    _longest: float = attrs.field(default=0.0, init=False, repr=False)
    _ahead: int = attrs.field(default=2, init=False, repr=False)
    _first_place: tuple[object, ...] = attrs.field(default=(), init=False, repr=False)
    _has_advanced: bool = attrs.field(default=False, init=False, repr=False)
    _margin: float = attrs.field(default=0.0, init=False, repr=False)
    _first_step: int = attrs.field(default=0, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if None not in (self.limit, self.reserve) and _seconds(self.reserve) >= _seconds(
            self.limit
        ):
            raise tb.ConfigurationError(
                f"TimeLimit({self.limit!r}, reserve={self.reserve!r}) leaves no time to train. "
                "Give a reserve that is shorter than the limit."
            )

    def fork(self) -> None:
        """Take no part in trial runs."""

    def setup(self, trainer: tb.Trainer, stage: str) -> None:
        self._end = math.inf
        if stage != "fit":
            return
        left: float | str
        if self.limit is not None:
            left = self._built + _seconds(self.limit) - time.monotonic()
        else:
            try:
                left = _slurm.seconds_left() if trainer.rank == 0 else 0
            except tb.ConfigurationError as error:
                left = str(error)
        if isinstance(left := trainer.broadcast(left), str):
            raise tb.ConfigurationError(left)
        now = time.monotonic()
        tenth = min(max(now + left - self._built, 0) / 10, _LONGEST_DEFAULT_RESERVE)
        self._end = now + left - (tenth if self.reserve is None else _seconds(self.reserve))

    @tb.hookimpl(tryfirst=True)
    def restore(self, trainer: tb.Trainer) -> None:
        if self.reached and any(trainer.all_gather(time.monotonic() >= self._end - self._margin)):
            # The last fit is unfinished, so a later stage of the script must not begin.
            trainer.run_state.passed_over = True
            trainer.notify("The time limit has been reached, so this fit does not start.")

    def fit_start(self, trainer: tb.Trainer) -> None:
        self.reached, self._last, self._longest = False, time.monotonic(), 0.0
        self._first_step, self._first_place = trainer.progress.step, _place(trainer)
        # A window and a save must still fit, and ranks may need another window to agree.
        self._ahead = 2 + (trainer.world_size > 1)

    def step_done(self, trainer: tb.Trainer) -> None:
        now = time.monotonic()
        gap, self._last = now - self._last, now
        if gap <= self._longest:
            gap = self._longest
        elif trainer.progress.step > self._first_step + 1:
            self._longest = gap  # The first window may compile or replay, which no other does.
        else:
            gap = 0.0
        if now + self._ahead * gap >= self._end:
            self.reached, self._end, self._margin = True, math.inf, self._ahead * gap
            trainer.interrupt()

    def eval_batch_end(self, trainer: tb.Trainer) -> None:
        if self._end < math.inf:
            self.step_done(trainer)

    @tb.hookimpl(optionalhook=True)
    def replay_progress(self, trainer: tb.Trainer) -> None:
        self.eval_batch_end(trainer)

    def fit_end(self, trainer: tb.Trainer) -> None:
        progress = trainer.progress
        cut = not is_at_limit(trainer) or progress.unfinished is not None
        self.reached = any(trainer.all_gather(self.reached)) and cut
        self._has_advanced |= any(trainer.all_gather(_place(trainer) != self._first_place))
        if self.reached and progress.step and not self._has_advanced:
            raise tb.ConfigurationError(
                f"The time ran out before the resumed run got beyond step {progress.step}, so "
                "no such job ever will. Give it more time, a shorter validation, or a loader that "
                "needs no replay."
            )
        if self.reached:
            trainer.notify(f"Stopping at step {progress.step}: the time limit is near.")


def _place(trainer: tb.Trainer) -> tuple[object, ...]:
    progress = trainer.progress
    return progress.step, progress.epoch, progress.batch_idx, progress.validated
