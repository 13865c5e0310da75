"""Saving the place in the training data, and finding it again."""

import collections
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainbus._errors import ConfigurationError
from trainbus._state.data_cursor import Cursor
from trainbus._state.loaders import length
from trainbus._state.progress import Progress
from trainbus._state.rng import RandomStreams, same_state
from trainbus._state.run_state import RunState


def place_of(cursor: Cursor, ranks: int, *, with_loader: bool = True) -> dict[str, Any]:
    loader: Any = cursor.loader
    # Asked before its first pass, a loader may start one. With batches pending it is ahead of us.
    fit_to_ask = not cursor.pending and (cursor.iterator is not None or cursor.origin is None)
    ask = with_loader and fit_to_ask and cursor.used and hasattr(loader, "state_dict")
    return {
        "origin": cursor.origin,
        "opened": cursor.opened,
        "exhausted": cursor.exhausted and not cursor.pending,
        "laps": list(cursor.epoch_lengths),
        "first_origin": cursor.first_origin if cursor.epoch_lengths else None,
        "loader": loader.state_dict() if ask else None,
        "ranks": ranks,
        "length": length(loader),
        "batch_size": getattr(loader, "batch_size", None),
    }


def seek(
    state: RunState,
    place: Mapping[str, Any],
    streams: RandomStreams,
    start_epoch: Callable[[], None],
) -> None:
    """Bring the cursor to `place`, and leave the random streams as they are now.

    Whatever the loader drew before `place`, it draws again from the same states. That gives it
    the same order and the same worker seeds, without running the model.
    """
    cursor, progress = state.training.cursor, state.progress
    loader: Any = cursor.loader
    done = _converted(place, loader, state.world_size, progress)
    own_state = place["loader"] if _can_load(place, loader) else None
    replays = own_state is None and bool(place["laps"] or (done and not place["exhausted"]))
    if replays and inspect.isgenerator(loader):
        _check_fresh(loader)
    if own_state is None and (part := _stateful_part(loader)):
        _warn(
            f"the loader's {part} has a state, which the loader does not save",
            "Use torchdata's StatefulDataLoader.",
        )
    now = streams.capture()
    try:
        if getattr(loader, "persistent_workers", False) and progress.epoch > 0:
            iter(loader)  # Only the pass that starts the workers draws their seed.
            _warn("the loader's persistent workers keep random states that cannot be saved", _FRESH)
        cursor.epoch_lengths, cursor.first_origin = list(place["laps"]), place["first_origin"]
        if cursor.epoch_lengths and own_state is None:
            streams.restore(place["first_origin"])
            for count in cursor.epoch_lengths:
                _skip(iter(loader), count)
        if done:
            cursor.origin, cursor.opened = place["origin"], place["opened"]
            streams.restore(place["origin"])
            start_epoch()
        if own_state is not None:
            loader.load_state_dict(own_state)
        if done and not place["exhausted"]:
            cursor.iterator = iter(loader)
            if own_state is None:
                _replay(cursor, cursor.iterator, done, streams, now)
        else:
            if own_state is not None and isinstance(loader, DataLoader):
                iter(loader)  # It applies a state on its next pass, and that pass is over.
            if done:
                cursor.iterator, cursor.exhausted = iter(()), True
        cursor.used = True
    except BaseException:
        cursor.release()
        raise
    finally:
        streams.restore(now)


_FRESH = "If the dataset draws random numbers, set persistent_workers=False."


def _can_load(place: Mapping[str, Any], loader: Any) -> bool:
    """Whether to use the loader's own state, which leaves out its workers' random states."""
    same = place["length"] == length(loader) and hasattr(loader, "load_state_dict")
    workers = getattr(loader, "num_workers", 0) > 0
    same_size = place["batch_size"] == getattr(loader, "batch_size", None)
    if workers and place.get("replay_workers", True):
        return False
    return same and same_size and (workers or not _would_fast_forward(place["loader"], loader))


def _would_fast_forward(state: Any, loader: Any) -> bool:
    """Whether torchdata would itself replay a stream or a sampler that has no state.

    It then counts a stream's batches twice, and runs a sampler from the wrong random states.
    """
    if not isinstance(loader, DataLoader):
        return False
    if not isinstance(loader.dataset, IterableDataset):
        keys = ("_sampler_iter_state", "_index_sampler_state")
        return all((state or {}).get(key, True) is None for key in keys)
    fetcher = (state or {}).get("fetcher_state") or {}
    return not (hasattr(loader.dataset, "load_state_dict") or fetcher.get("dataset_iter_state"))


def _stateful_part(loader: Any) -> str | None:
    for name in ("sampler", "batch_sampler", "dataset") if isinstance(loader, DataLoader) else ():
        part = getattr(loader, name)
        if (
            hasattr(part, "state_dict")
            and not hasattr(loader, "state_dict")
            and not _is_known(part)
        ):
            return name
    return None


def _is_known(part: object) -> bool:
    return type(part).__module__.startswith(("torch", "trainbus"))


def _converted(place: Mapping[str, Any], loader: Any, ranks: int, progress: Progress) -> int:
    old, new = place["batch_size"], getattr(loader, "batch_size", None)
    if not (isinstance(old, int) and isinstance(new, int)):
        old = new = 1
    if (old, place["ranks"]) != (new, ranks):
        old, new = old * place["ranks"], new * ranks
        if old != new:
            _warn(
                f"the batch size changed from {old} to {new}", "It goes on from the nearest sample."
            )
        progress.batch_idx = progress.batch_idx * old // new
    elif progress.batch_idx and place["length"] != length(loader):
        cause = f"the loader's length changed from {place['length']} to {length(loader)}"
        _warn(cause, f"It goes on from batch {progress.batch_idx}.")
    return progress.batch_idx


def _replay(
    cursor: Cursor,
    batches: Iterator[Any],
    done: int,
    streams: RandomStreams,
    now: Mapping[str, Any],
) -> None:
    found = _skip(batches, 1)
    first = streams.capture()
    found += _skip(batches, done - 1)
    last = streams.capture()
    if found < done:
        _warn(f"the data ended after {found} of the {done} batches already done", "The epoch ends.")
    # What a map-style dataset drew for earlier samples has no bearing on later ones.
    if not _ordered_in_advance(cursor.loader):
        for name in ("python", "numpy", "torch"):
            if name in last and not any(same_state(last[name], s.get(name)) for s in (first, now)):
                _warn(
                    f"the data and the model both draw from the global {name} random stream",
                    "If the data's order depends on those draws, give it a generator of its own.",
                )


def _ordered_in_advance(loader: object) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    samplers = (loader.sampler, loader.batch_sampler)
    return all(s is None or _is_known(s) for s in samplers)


def _check_fresh(generator: Any) -> None:
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        raise ConfigurationError(
            "The run resumes by skipping the batches it has seen, but the training generator has "
            "been started already. Pass a new one."
        )


def _skip(batches: Iterator[Any], count: int) -> int:
    last = collections.deque(enumerate(itertools.islice(batches, count), 1), maxlen=1)
    return last[0][0] if last else 0


def _warn(cause: str, advice: str) -> None:
    warnings.warn(
        f"The resumed run may differ from an uninterrupted one: {cause}. {advice}", stacklevel=2
    )
