"""Describing the place in the training data, for a saved state."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import trainbus as tb
from trainbus.engine import RandomStreams, RunState
from trainbus.loaders import digest, excerpt
from trainbus_resume._live import can_be_saved, holds_values, keeper_of_state
from trainbus_resume._search import UNREADABLE, small_values
from trainbus_resume._streams import same_state
from trainbus_resume._trail import Lap, LookAhead, Trail

_MOVED_BY_A_FETCH = ("memory", "attributes")


def place_of(trainer: tb.Trainer, cursor: Any) -> dict[str, Any]:
    """Return the place, as far as it can be found again by going through the data."""
    fresh, ahead = cursor.fresh_values, cursor.ahead
    values = {} if ahead else small_values(cursor.source, fresh)
    memory = {k: v for k, v in values.items() if v != fresh.get(k) or v == UNREADABLE}
    own = ahead.before if ahead else {"memory": memory, "attributes": cursor.changed_attributes()}
    live = cursor.is_live()
    if cursor.pending and not live:  # The attributes are ahead of the place.
        own = {**own, "attributes": None}
    return {
        **_described(cursor.current),
        **own,
        "exhausted": cursor.exhausted and not cursor.pending,
        "laps": list(cursor.epoch_lengths),
        "first_origin": cursor.first_origin if cursor.epoch_lengths else None,
        "loader": None,
        "next": None,
        "ranks": trainer.world_size,
        "length": cursor.length(),
        "batch_size": getattr(cursor.loader, "batch_size", None),
        "previous": cursor.previous and _described(cursor.previous),
        "rows": cursor.unchanged_rows(),
        "live": live,
        "made": cursor.is_made(),
        "carries": holds_values(cursor.iterator),
        "pending": list(cursor.pending) if live and can_be_saved(cursor.pending) else [],
    }


def loader_state(
    state: RunState, cursor: Trail, streams: RandomStreams, place: Mapping[str, Any]
) -> dict[str, Any]:
    """Add the loader's own state, with a digest of the batch that must follow."""
    if place["live"]:
        keeper = keeper_of_state(cursor.loader)
        return {**place, "loader": None if keeper is None else keeper.state_dict()}
    following = next_batch(state, cursor, streams, place)
    own = _own_state(cursor) if cursor.ahead is None else cursor.ahead.loader_state
    return {**place, "loader": own, "next": following}


def next_batch(
    state: RunState, cursor: Trail, streams: RandomStreams, place: Mapping[str, Any]
) -> int | None:
    """Return a digest of the next batch, where no replay could tell whether a resume is exact."""
    needed = (hasattr(cursor.loader, "state_dict") or cursor.draws_globally) and not place["made"]
    over = cursor.at_end(state.progress.batch_idx, state.limits.batches("train"))
    possible = not (getattr(cursor.loader, "num_workers", 0) or over or cursor.pending)
    if needed and possible and cursor.ahead is None and cursor.iterator is not None:
        own, before = copy.deepcopy(_own_state(cursor)), {k: place[k] for k in _MOVED_BY_A_FETCH}
        cursor.ahead = LookAhead(own, before, *_look_ahead(cursor.iterator, streams))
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
    counts = saved["offset"], groups, saved["batches"]
    return Lap(saved["origin"], saved["opened"], digests, *counts, saved.get("first_attributes"))


def _described(one: Lap) -> dict[str, Any]:
    one.excerpts = {index: digest(parts) for index, parts in one.excerpts.items()}
    return {
        "origin": one.origin,
        "opened": one.opened,
        "digests": dict(one.excerpts),
        "offset": one.offset,
        "groups": list(one.groups),
        "batches": one.batches,
        "first_attributes": one.attributes,
    }


def _look_ahead(
    iterator: Iterator[Any], streams: RandomStreams
) -> tuple[list[Any], Exception | None, Callable[[], None]]:
    """Fetch one batch early. Its draws and its error count only once the loop asks for it."""
    before, batches, error = streams.capture(), [], None
    try:
        batches = list(map(next, [iterator]))
    except Exception as raised:
        error = raised
    after = streams.capture()
    streams.restore(before)

    def hand_over() -> None:
        now = streams.capture()
        streams.restore({k: v for k, v in after.items() if same_state(now[k], before[k])})

    return batches, error, hand_over
