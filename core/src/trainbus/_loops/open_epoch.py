"""Opening the training data: at an epoch's start, or at the place where a run left off."""

import copy
import functools

from torch import Tensor

from trainbus._bus.bus import Bus
from trainbus._state import optimizer_state, snapshot
from trainbus._state.data_cursor import Pass
from trainbus._state.data_place import pass_from, place_of
from trainbus._state.data_resume import Seek
from trainbus._state.run_state import RunState
from trainbus._state.set_epoch import set_epoch


def open_epoch(state: RunState, bus: Bus) -> None:
    training, cursor = state.training, state.training.cursor
    saved = cursor.current if training.resume is None else pass_from(training.resume["data"])
    if training.resume is not None:
        seek = Seek(
            state, training.resume["data"], functools.partial(_start_epoch_again, state, bus)
        )
        seek.run(training.resume["random"])
        training.resume = None
    elif state.progress.batch_idx or cursor.current.offset:
        bus.notify(
            f"Carrying on in mid-epoch: the data's first {state.progress.batch_idx} batches "
            "count as done, and are skipped."
        )
        # What `epoch_start` did in this process still stands.
        place, streams = place_of(state), training.streams(state.device, state.model)
        seek = Seek(state, place, lambda _: streams.restore(place["opened"]))
        seek.run(streams.capture())
    if cursor.iterator is None:
        # An epoch may be a single step, so the slow search is made ever less often.
        epoch = state.progress.epoch
        deeply = not cursor.used or epoch & (epoch - 1) == 0
        streams = training.streams(state.device, state.model, deeply=deeply)
        cursor.current = Pass(
            streams.capture(), groups=[len(o.param_groups) for o in state.optimizers]
        )
        set_epoch(cursor, state.progress.epoch)
        if state.progress.unfinished == "epoch_start":
            cursor.current.groups = saved.groups
            _start_epoch_again(state, bus, saved)
            state.progress.unfinished = None
        else:
            bus.hook.epoch_start()
        if state.going_back:
            # The data stays closed, so that the state after the rewind is one that can be resumed.
            streams.restore(cursor.current.origin or {})
            state.progress.unfinished = "epoch_start"
            return
        cursor.current.opened = streams.capture()
        cursor.iterator = iter(cursor.loader)
        cursor.used = True


def _start_epoch_again(state: RunState, bus: Bus, epoch: Pass) -> None:
    """Emit `epoch_start` for what it sets up, and undo what it counts: that has been counted."""
    kept = snapshot.gather(state, bus)
    for key, value in kept["model"].items():
        if isinstance(value, Tensor):
            kept["model"][key] = value.to("cpu", copy=True)
    kept["schedulers"] = copy.deepcopy(kept["schedulers"])  # They hold the live lists.
    # A listener may add a parameter group, and torch refuses to take a parameter twice.
    for optimizer, count, entry in zip(
        state.optimizers, epoch.groups, kept["optimizers"], strict=False
    ):
        if "param_groups" in entry["state"]:
            optimizer_state.keep_groups(optimizer, count)
    going_back = state.going_back
    bus.hook.epoch_start()
    state.going_back = going_back  # A rewind that it asks for has been made already.
    snapshot.apply(state, bus, kept)
