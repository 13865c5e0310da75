"""Ending a fit early with its state whole, so that a plugin can save it in `rescue_point`.

That covers a validation that is interrupted or fails, and a training loader that fails. What the
unfinished work has changed is put back, and `progress.unfinished` tells the next fit to do it
again. None of this runs unless a plugin listens to `rescue_point`.
"""

import contextlib
import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from trainbus._bus.bus import Bus
from trainbus._errors import ConfigurationError
from trainbus._loops.open_epoch import open_epoch
from trainbus._state.rng import RandomStreams, same_state
from trainbus._state.run_state import RunState
from trainbus._traits import Traits
from trainbus.inspection import is_sharded

# The ranks tell each other one of these, and the highest counts.
_GOING, _RAN_OUT, _INTERRUPTED, _FAILED = range(4)
_EVALUATION_HOOKS = (
    "evaluation_start", "eval_batch_start", "eval_batch_end", "eval_loader_end", "evaluation_end",
)  # fmt: skip


class _CutShortError(Exception):
    """All ranks are leaving a validation."""


class Rescue:
    """Knows whether one fit's state is still whole when an exception ends its loop."""

    def __init__(self, state: RunState, bus: Bus) -> None:
        self._state, self._bus = state, bus
        self.wanted = any(bus.hook.ranks_all_gather(bool(bus.listeners("rescue_point"))))
        cursor = state.training.cursor
        has_workers = getattr(cursor.loader, "_iterator", None) is not None
        self._workers_came_first = has_workers and not cursor.used
        self._whole = False
        self._cut = False
        self._undo: list[Callable[[], object]] = []
        self._found: tuple[object, RandomStreams] | None = None
        self._fetches = 0
        self._drawn: RandomStreams | None = None  # The training loader draws from these streams.
        self._drawn_names: set[str] = set()
        # A rank that fails inside a sharded model leaves the others waiting for its parameters.
        self._sharded = self.wanted and any(
            is_sharded(p) or hasattr(p, "ds_id") for p in state.model.parameters()
        )

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Surround the loop. An error that was put off until the save is raised at the end."""
        state = self._state
        state.defers_failures = self.wanted
        try:
            try:
                yield
            except Exception as error:
                if not self._whole and state.failure not in (None, error):
                    state.failure.add_note(f"trainbus: saving the run failed too: {error!r}")
                    raise state.failure from state.failure.__cause__
                if not self._whole:
                    raise
                if not isinstance(error, _CutShortError):
                    state.failure = state.failure or error
                self._offer_to_save()
            reports = [state.failure and repr(state.failure)]
            if self.wanted:
                reports = self._bus.hook.ranks_all_gather(reports[0])
            if state.failure is not None:
                raise state.failure
            for rank, report in enumerate(reports):
                if report:
                    raise RuntimeError(f"Rank {rank} failed with {report}.")
        finally:
            state.defers_failures, state.failure = False, None

    def _offer_to_save(self) -> None:
        failure = self._state.failure
        try:
            self._bus.hook.rescue_point(failure)
        except Exception as error:
            if failure is None:
                raise
            failure.add_note(f"trainbus: saving the run failed too: {error!r}")
            raise failure from failure.__cause__

    # These methods guard the training data.

    def fetch(self, fetch_window: Callable[[], list[Any]]) -> list[Any]:
        """Return `fetch_window()`. If that fails, undo its random draws."""
        state = self._state
        cursor, begun = state.training.cursor, bool(state.progress.batch_idx)
        if cursor.iterator is None:
            try:
                open_epoch(state, self._bus)
            except Exception as error:
                if begun or state.training.resume is not None or cursor.current.opened is None:
                    raise  # It was a replay that failed, or `epoch_start`.
                return self._after_failed_fetch(error, fetch_window)
            if state.going_back:
                return []
        self._fetches += begun
        # Capturing every stream would slow a small step, so only a few fetches are probed.
        probing = begun and not self._fetches & (self._fetches - 1)
        streams = self._streams() if probing else self._drawn
        before = streams.capture() if streams else {}
        try:
            batches = fetch_window()
        except Exception as error:
            if streams:
                streams.restore(before)
            return self._after_failed_fetch(error, fetch_window)
        if probing and streams:
            after = streams.capture()
            self._drawn_names |= {k for k in before if not same_state(before[k], after[k])}
            self._drawn = streams.only(self._drawn_names) if self._drawn_names else None
        return batches

    def _after_failed_fetch(
        self, error: Exception, fetch_window: Callable[[], list[Any]]
    ) -> list[Any]:
        state, cursor = self._state, self._state.training.cursor
        if not state.progress.batch_idx and not cursor.current.offset and cursor.iterator is None:
            self._streams().restore(cursor.current.origin or {})
            state.progress.unfinished = "epoch_start"
        if state.interrupted and state.world_size > 1 and cursor.iterator is None:
            # A signal has ended the workers, and the other ranks have begun one more window.
            if getattr(cursor.loader, "persistent_workers", False):
                vars(cursor.loader)["_iterator"] = None
                # Only the pass that starts such workers draws a seed, and this one did not.
                if state.progress.epoch or self._workers_came_first:
                    with self._streams().preserved():
                        iter(cursor.loader)
            return fetch_window()
        self._whole = self._tell_of_failure(error, attempts=1)
        raise error

    # These methods guard a validation.

    @contextlib.contextmanager
    def validating(self, unfinished: str) -> Iterator[None]:
        """Surround a validation. `unfinished` is what `progress` says if it does not finish."""
        state = self._state
        streams, self._cut = self._streams(), False
        before = streams.capture()
        try:
            yield
            if self._agree(_GOING) == _FAILED:
                raise _CutShortError
        except Exception as error:
            if isinstance(error, _CutShortError):
                self._whole = True
            elif not self._sharded:
                # If the first message finds the others elsewhere, they fail too, and then answer.
                self._whole = self._tell_of_failure(error, attempts=2)
            streams.restore(before)
            for undo in self._undo:
                undo()
            state.progress.unfinished = unfinished
            raise
        finally:
            self._undo = []

    def before_evaluation(self) -> None:
        """Copy the saved state that the evaluation's listeners and the model may count in."""
        state, bus = self._state, self._bus
        names = {each.plugin for hook in _EVALUATION_HOOKS for each in bus.listeners(hook)}
        plugins = [p.target for p in bus.plugins if p.stateful and p.name in names]
        plugins = [plugin for plugin in plugins if not Traits.of(plugin).state_optional]
        if plugins:
            bus.hook.flush_metrics(state.training.metrics)  # Training's values must not be undone.
        kept = [(plugin.load_state_dict, plugin.state_dict()) for plugin in plugins]
        kept += [
            (module.set_extra_state, module.get_extra_state())
            for module in state.model.modules()
            if type(module).set_extra_state is not nn.Module.set_extra_state
        ]
        kept.append((functools.partial(setattr, state, "call_counts"), state.call_counts))
        self._undo = [functools.partial(load, _copied(saved)) for load, saved in kept]

    def batches(self, loader: Iterable[Any], limit: int | None) -> Iterator[Any]:
        """Yield a validation loader's batches, until this rank or another is interrupted."""
        state, together = self._state, True
        batches = _lazily(loader, limit)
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
            if agreed == _FAILED or (agreed == _INTERRUPTED and state.world_size == 1):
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
        return news if self._state.world_size == 1 else self._bus.hook.ranks_reduce(news, "max")

    def _tell_of_failure(self, error: Exception, attempts: int) -> bool:
        """Return whether every rank has heard of it, and will take part in the save."""
        if self._state.world_size > 1:
            if attempts > 1 and isinstance(error, (ConnectionError, TimeoutError)):
                return False  # It may be the ranks' own connection that has failed.
            # The answer may be long in coming, and another rank's error may end this process.
            print(f"trainbus: rank {self._state.rank} failed with {error!r}.", file=sys.stderr)
        for _ in range(attempts):
            try:
                return self._agree(_FAILED) == _FAILED
            except ConfigurationError:  # The others are waiting for something else.
                continue
            except (ConnectionError, TimeoutError):
                break
        return False

    def _streams(self) -> RandomStreams:
        """Search for the generators once an epoch, since `epoch_start` may replace one."""
        state, training = self._state, self._state.training
        key = training.cursor.current, len(training.val)
        if self._found is None or self._found[0] != key:
            self._found = key, training.streams(state.device, state.model)
        return self._found[1]


def _lazily(loader: Iterable[Any], limit: int | None) -> Iterator[Any]:
    """Open the loader at the first `next`, so that one handler sees both fail."""
    yield from itertools.islice(loader, limit)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()  # `deepcopy` refuses a tensor that has a history.
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return copy.deepcopy(value)
