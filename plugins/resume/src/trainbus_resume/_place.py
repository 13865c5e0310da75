"""Describing the place in the training data, for a saved state."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from trainbus.engine import RandomStreams, RunState
from trainbus_resume._digest import digest, excerpt, same_state
from trainbus_resume._search import UNREADABLE, small_values
from trainbus_resume._trail import Lap, LookAhead, Trail


def place_of(state: RunState, cursor: Trail) -> dict[str, Any]:
    """Return the place, as far as it can be found again by replaying the data."""
    values, fresh = small_values(cursor.source), cursor.fresh_values
    return {
        **_described(cursor.current),
        "exhausted": cursor.exhausted and not cursor.pending,
        "laps": list(cursor.epoch_lengths),
        "first_origin": cursor.first_origin if cursor.epoch_lengths else None,
        "loader": None,
        "next": None,
        "ranks": state.world_size,
        "length": cursor.length(),
        "batch_size": getattr(cursor.loader, "batch_size", None),
        "memory": {k: v for k, v in values.items() if v != fresh.get(k) or v == UNREADABLE},
        "previous": cursor.previous and _described(cursor.previous),
    }


def loader_state(state: RunState, cursor: Trail, streams: RandomStreams) -> dict[str, Any]:
    """Return the loader's own state, with a digest of the batch that must follow."""
    following = next_batch(state, cursor, streams)
    own = _own_state(cursor) if cursor.ahead is None else cursor.ahead.loader_state
    return {"loader": own, "next": following}


def next_batch(state: RunState, cursor: Trail, streams: RandomStreams) -> int | None:
    """Return a digest of the next batch, where no replay could tell whether a resume is exact."""
    needed = hasattr(cursor.loader, "state_dict") or cursor.draws_globally
    over = cursor.at_end(state.progress.batch_idx, state.limits.batches("train"))
    possible = not (getattr(cursor.loader, "num_workers", 0) or over or cursor.pending)
    if needed and possible and cursor.ahead is None and cursor.iterator is not None:
        cursor.ahead = _look_ahead(cursor.iterator, copy.deepcopy(_own_state(cursor)), streams)
    ahead = cursor.ahead
    return None if ahead is None or ahead.error else digest(excerpt(ahead.batches))


def _own_state(cursor: Trail) -> Any:
    loader: Any = cursor.loader
    # Asked before its first pass, a loader may start one. With batches pending it is ahead of us.
    in_step = not cursor.pending and (cursor.iterator is not None or cursor.current.origin is None)
    usable = in_step and cursor.used and not cursor.current.offset
    return loader.state_dict() if usable and hasattr(loader, "state_dict") else None


def lap_from(saved: Mapping[str, Any]) -> Lap:
    """Undo `_described`."""
    digests, groups = dict(saved["digests"] or {}), list(saved["groups"])
    return Lap(saved["origin"], saved["opened"], digests, saved["offset"], groups, saved["batches"])


def _described(one: Lap) -> dict[str, Any]:
    one.excerpts = {index: digest(parts) for index, parts in one.excerpts.items()}
    return {
        "origin": one.origin,
        "opened": one.opened,
        "digests": dict(one.excerpts),
        "offset": one.offset,
        "groups": list(one.groups),
        "batches": one.batches,
    }


def _look_ahead(iterator: Iterator[Any], own_state: Any, streams: RandomStreams) -> LookAhead:
    """Fetch one batch early. Its draws and its error count only once the loop asks for it."""
    before, batches, error = streams.capture(), [], None
    try:
        batches = list(itertools.islice(iterator, 1))
    except Exception as raised:
        error = raised
    after = streams.capture()
    streams.restore(before)

    def hand_over() -> None:
        now = streams.capture()
        streams.restore({k: v for k, v in after.items() if same_state(now[k], before[k])})

    return LookAhead(own_state, batches, error, hand_over)
