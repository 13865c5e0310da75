"""Opening the training data: at an epoch's start, or at the place where a run left off."""

from torch import Tensor

from trainbus._bus.bus import Bus
from trainbus._state import snapshot
from trainbus._state.data_resume import place_of, seek
from trainbus._state.run_state import RunState


def open_epoch(state: RunState, bus: Bus) -> None:
    training, cursor = state.training, state.training.cursor
    streams = training.streams(state.device, state.model)
    if training.resume is not None:
        streams.restore(training.resume["random"])
        seek(state, training.resume["data"], streams, lambda: _start_epoch_again(state, bus))
        training.resume = None
    elif state.progress.batch_idx:
        bus.notify(
            f"Carrying on in mid-epoch: the data's first {state.progress.batch_idx} batches "
            "count as done, and are skipped."
        )
        # What `epoch_start` did in this process still stands.
        place = place_of(cursor, state.world_size, with_loader=False)
        seek(state, place, streams, lambda: streams.restore(place["opened"]))
    if cursor.iterator is None:
        cursor.origin = streams.capture()
        bus.hook.epoch_start()
        cursor.opened = streams.capture()
        cursor.iterator = iter(cursor.loader)
        cursor.used = True


def _start_epoch_again(state: RunState, bus: Bus) -> None:
    """Emit `epoch_start` for what it sets up, and undo what it counts: that has been counted."""
    kept = snapshot.gather(state, bus)
    for key, value in kept["model"].items():
        if isinstance(value, Tensor):
            kept["model"][key] = value.to("cpu", copy=True)
    bus.hook.epoch_start()
    snapshot.apply(state, bus, kept)
