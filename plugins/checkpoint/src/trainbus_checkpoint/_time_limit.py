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

    def fit_start(self, trainer: tb.Trainer) -> None:
        self.reached, self._last, self._longest = False, time.monotonic(), 0.0
        self._first_step = trainer.progress.step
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
            self.reached, self._end = True, math.inf
            trainer.interrupt()

    def eval_batch_end(self, trainer: tb.Trainer) -> None:
        if self._end < math.inf:
            self.step_done(trainer)

    def fit_end(self, trainer: tb.Trainer) -> None:
        progress = trainer.progress
        cut = not is_at_limit(trainer) or progress.unfinished is not None
        self.reached = any(trainer.all_gather(self.reached)) and cut
        if self.reached:
            trainer.notify(f"Stopping at step {progress.step}: the time limit is near.")
