"""Ending a fit early with its state whole, so that a plugin can save it in `rescue_point`.

That covers a validation that is interrupted or fails, and a training loader that fails. What the
unfinished work has changed is put back, and `progress.unfinished` tells the next fit to do it
again. None of this runs unless a plugin listens to `rescue_point`.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import trainbus as tb
from trainbus.engine import RankFailure
from trainbus_resume import _snapshot, hookspecs
from trainbus_resume._streams import same_state
from trainbus_resume._trail import Trail

# The ranks tell each other one of these, and the highest counts.
_GOING, _RAN_OUT, _INTERRUPTED = range(3)
_LOST = ConnectionError, TimeoutError
_EVALUATION_HOOKS = (
    "evaluation_start", "eval_batch_start", "eval_batch_end", "eval_loader_end", "evaluation_end",
)  # fmt: skip


class _CutShortError(Exception):
    """All ranks are leaving a validation."""


class Rescue:
    """Knows whether one fit's state is still whole when an exception ends its loop."""

    def __init__(self, trainer: tb.Trainer) -> None:
        self._trainer, self._state = trainer, trainer.run_state
        cursor = _snapshot.cursor_of(trainer)
        has_workers = getattr(cursor.loader, "_iterator", None) is not None
        self._workers_came_first = has_workers and not cursor.used
        self._whole = False
        self._cut = self._tried_again = False
        self._fetches = 0
        self._drawn: set[str] = set()  # The training loader draws from these streams.
        self._fetched: tuple[object, Any, dict[str, Any]] | None = None
        """The place of the latest fetch, with the random streams and their states before it."""
        # DeepSpeed fetches parameters ahead, so the others may be waiting for a rank that fails.
        self._sharded = any(hasattr(p, "ds_id") for p in trainer.model.parameters())

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Surround the loop. An error that was put off until the save is raised at the end."""
        state = self._state
        state.defers_failures = True
        try:
            try:
                yield
            except Exception as error:
                if isinstance(error, RankFailure) and not self._whole:
                    self._take_fetch_back()
                if not self._whole and state.failure not in (None, error):
                    state.failure.add_note(f"trainbus: saving the run failed too: {error!r}")
                    raise state.failure from state.failure.__cause__
                if not self._whole:
                    raise
                if not isinstance(error, _CutShortError):
                    state.failure = state.failure or error
                self._offer_to_save()
            reports = self._trainer.all_gather(state.failure and repr(state.failure))
            if state.failure is not None:
                raise state.failure
            for rank, report in enumerate(reports):
                if report:
                    raise RankFailure(f"Rank {rank} failed with {report}.")
        finally:
            state.defers_failures, state.failure = False, None

    def _offer_to_save(self) -> None:
        failure = self._state.failure
        try:
            hookspecs.of(self._trainer).rescue_point(failure)
        except Exception as error:
            if failure is None:
                raise
            failure.add_note(f"trainbus: saving the run failed too: {error!r}")
            raise failure from failure.__cause__

    # These methods guard the training data.

    def fetch(self, cursor: Any, size: int, done: int) -> list[Any]:
        """Fetch a window. If that fails, undo its random draws."""
        self._fetches += bool(done)
        # Capturing every stream would slow a small step, so only a few fetches are probed.
        probing = done and not self._fetches & (self._fetches - 1)
        streams = self._state.known_streams() if probing or self._drawn else None
        before = streams.capture(None if probing else self._drawn) if streams else {}
        if self._fetched is None or self._fetched[0] != self._place():
            self._fetched = self._place(), streams, before
        try:
            batches: list[Any] = cursor.fetch_and_note(size, done)
        except Exception as error:
            if streams:
                streams.restore(before | self._fetched[2])
            if not self.loader_failed(cursor, error):
                raise
            cursor.open(self._state.progress, self._trainer.hook.epoch_start)
            return list(cursor.fetch_and_note(size, done))
        if probing and streams:
            after = streams.capture()
            self._drawn |= {name for name in before if not same_state(before[name], after[name])}
        return batches

    def _place(self) -> tuple[int, ...]:
        progress = self._state.progress
        return progress.epoch, progress.batch_idx, progress.step, progress.batches.ready

    def _take_fetch_back(self) -> None:
        """Another rank's loader has failed. This rank has heard of it before its own window."""
        self._whole = True
        if self._fetched is not None and self._fetched[0] == self._place():
            _, streams, before = self._fetched
            if streams:
                streams.restore(before)
            cursor = _snapshot.cursor_of(self._trainer)
            cursor.give_back(cursor.pending)
            self._go_back_if_at_start(cursor)

    def _go_back_if_at_start(self, cursor: Trail) -> None:
        state = self._state
        if not state.progress.batch_idx and not cursor.current.offset and cursor.iterator is None:
            state.streams().restore(cursor.current.origin or {})
            state.progress.unfinished = "epoch_start"

    def loader_failed(self, cursor: Trail, error: Exception) -> bool:
        """Get the state ready for a save, or else return True: the loader is to be tried again."""
        state = self._state
        self._go_back_if_at_start(cursor)
        again = state.interrupted and state.world_size > 1 and not self._tried_again
        if again and cursor.iterator is None:
            # A signal has ended the workers, and the other ranks have begun one more window.
            self._tried_again, loader = True, cursor.loader
            if getattr(loader, "persistent_workers", False):
                loader._iterator = None  # type: ignore[attr-defined]  # noqa: SLF001
                # The pass that starts such workers draws their seed. In the run that this one must
                # equal they had been started before, so they are started here, leaving no trace.
                if state.progress.epoch or self._workers_came_first:
                    with state.streams().preserved():
                        iter(loader)
            return True
        self._whole = tell_of_failure(self._trainer, error)
        return False

    # These methods guard a validation.

    @contextlib.contextmanager
    def validating(self, unfinished: str) -> Iterator[None]:
        """Surround a validation. `unfinished` is what `progress` says if it does not finish."""
        undo, self._cut = self._trainer.remember(*self._counting_plugins()), False
        try:
            yield
            self._agree(_GOING)  # No rank may leave while another can still fail.
        except Exception as error:
            if isinstance(error, (_CutShortError, RankFailure)):
                self._whole = True
            # After a time-out or a lost connection, it may be the ranks' own that has failed.
            elif self._state.world_size == 1 or not (self._sharded or isinstance(error, _LOST)):
                self._whole = tell_of_failure(self._trainer, error)
            undo()
            self._state.progress.unfinished, self._state.progress.validated = unfinished, False
            raise

    def _counting_plugins(self) -> list[Any]:
        """Return the plugins whose saved state an evaluation may change."""
        trainer = self._trainer
        names = {each.plugin for hook in _EVALUATION_HOOKS for each in trainer.listeners(hook)}
        plugins = [
            plugin
            for name, plugin in _snapshot.stateful(trainer).items()
            if name in names and not tb.Traits.of(plugin).state_optional
        ]
        if plugins:  # What they hear of training's values must not be undone.
            trainer.hook.flush_metrics(self._state.training.metrics)
        return plugins

    def batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield a validation loader's batches, until this rank or another is interrupted."""
        state, together = self._state, True
        while True:
            news, batch = _INTERRUPTED, None
            try:
                if not state.interrupted:
                    batch, news = next(batches), _GOING
            except StopIteration:
                news = _RAN_OUT
            except Exception as error:
                state.interrupt(error)
            # Once a rank has run out of batches, each decides for itself.
            agreed = self._agree(news) if together else news
            if agreed == _INTERRUPTED and state.world_size == 1:
                raise _CutShortError
            together &= agreed == _GOING
            self._cut = agreed == _INTERRUPTED
            if self._cut or news == _RAN_OUT:
                return
            yield batch

    def after_loader(self) -> None:
        if self._agree(_INTERRUPTED if self._cut else _GOING) != _GOING:
            raise _CutShortError

    def _agree(self, news: int) -> int:
        return news if self._state.world_size == 1 else self._trainer.reduce(news, "max")


def tell_of_failure(trainer: tb.Trainer, error: Exception) -> bool:
    """Return whether every rank has heard of it, and will take part in any save."""
    if trainer.world_size > 1:
        # The answer may be long in coming, and another rank's error may end this process.
        print(f"trainbus: rank {trainer.rank} failed with {error!r}.", file=sys.stderr)
    try:
        trainer.hook.rank_group().report_failure(error)
    except _LOST:
        return False
    return True
