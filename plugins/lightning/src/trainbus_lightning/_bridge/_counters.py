"""Lightning's counters, and their form under a checkpoint's "loops"."""

from collections.abc import Mapping
from typing import Any

import attrs

PHASES = ("ready", "started", "processed", "completed")
READY, STARTED, PROCESSED, COMPLETED = range(4)

_BATCHES = "epoch_loop.batch_progress"
_AUTOMATIC = "epoch_loop.automatic_optimization.optim_progress"
_MANUAL = "epoch_loop.manual_optimization.optim_step_progress"


@attrs.define
class Counters:
    """Unlike trainbus's `progress`, these count skipped updates, and each optimizer's steps.

    The phases are those of the latest epoch and batch. Checkpoints store the fields by name.
    """

    epoch: int = 0
    epoch_phase: int = COMPLETED
    batch_idx: int = -1
    batch_phase: int = COMPLETED
    is_last_batch: bool = False
    batches: int = 0
    global_step: int = 0
    windows: int = 0
    """This counts accumulation windows, and is the step that loggers are given."""
    first_batch_idx: int = 0
    """This is above 0 in an epoch that was resumed, whose earlier batches the loop does not see."""
    validated: bool = False

    @property
    def is_ending(self) -> bool:
        """This is true after the epoch's last batch, until the hooks of its end are called."""
        return self.epoch_phase == STARTED and self.is_last_batch


@attrs.define
class BatchCounts:
    """Counts one loop's batches: all of them, and those of its latest pass."""

    total: int = 0
    current: int = 0
    phase: int = COMPLETED
    is_last_batch: bool = False
    logged: dict[int, int] = attrs.Factory(dict)
    """For each loader, this is the step under which the loggers get its next batch."""

    def state(self) -> dict[str, Any]:
        counts = _progress(_tracker(self.total, self.phase), _tracker(self.current, self.phase))
        return counts | {"is_last_batch": self.is_last_batch}


def epoch_progress(counters: Counters) -> dict[str, Any]:
    epochs = _tracker(counters.epoch + (counters.epoch_phase != COMPLETED), counters.epoch_phase)
    return _progress(epochs, epochs)


def batch_progress(counters: Counters) -> dict[str, Any]:
    phase, in_epoch = counters.batch_phase, counters.batch_idx + 1
    return BatchCounts(counters.batches, in_epoch, phase, counters.is_last_batch).state()


def as_loops(counters: Counters, automatic: bool, loaders: list[Any]) -> dict[str, Any]:
    """Return the state from which Lightning's own trainer carries on at this place."""
    steps = {"ready": counters.global_step, "completed": counters.global_step}
    none = dict.fromkeys(steps, 0)
    updates = steps if automatic else none
    fit_loop = {
        "state_dict": {"combined_loader": loaders} if loaders else {},
        "epoch_progress": epoch_progress(counters),
        "epoch_loop.state_dict": {"_batches_that_stepped": counters.windows},
        _BATCHES: batch_progress(counters),
        _AUTOMATIC: {
            "optimizer": {
                "step": _progress(updates, none),
                "zero_grad": _progress(updates | {"started": updates["ready"]}, none),
            }
        },
        _MANUAL: _progress(none if automatic else steps, none),
    }
    return {"fit_loop": fit_loop, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}


def from_checkpoint(checkpoint: Mapping[str, Any], by_steps: bool) -> Counters:
    """Return the counters to carry on from. `by_steps` says that this fit has a `max_steps`."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    step = checkpoint["global_step"]
    if _BATCHES not in loop:
        return Counters(epoch=checkpoint["epoch"], global_step=step, windows=step)
    epochs, batches = loop["epoch_progress"]["total"], loop[_BATCHES]
    unfinished = epochs["ready"] > epochs["processed"]
    done = batches["current"]["processed"] if epochs["started"] == epochs["ready"] else 0
    counters = Counters(
        epoch=epochs["processed"],
        batches=batches["total"]["processed"],
        global_step=step,
        windows=loop.get("epoch_loop.state_dict", {}).get("_batches_that_stepped", step),
    )
    if unfinished and done and done == batches["current"]["ready"]:
        counters.windows += 1  # It was saved after a window's update, before that was counted.
    if done and batches["is_last_batch"] and done == batches["current"]["ready"]:
        if unfinished and batches["current"]["completed"] == done:  # Its validation saved it.
            counters.epoch_phase, counters.is_last_batch = STARTED, True
            counters.batch_idx = done - 1
        else:
            counters.epoch += unfinished
    elif done and (unfinished or by_steps):
        # An epoch that `max_steps` cut short is taken up again by a fit with a higher one.
        counters.epoch = epochs["completed"]
        counters.first_batch_idx, counters.batch_idx = done, done - 1
        if epochs["completed"] < epochs["started"]:
            counters.epoch_phase = STARTED
    return counters


def from_loop(loop: Mapping[str, Any], by_steps: bool) -> Counters:
    """Return the counters to carry on from, given only the state of Lightning's fit loop."""
    steps = (loop[_AUTOMATIC]["optimizer"]["step"], loop[_MANUAL])
    step = max(each["total"]["completed"] for each in steps)
    return from_checkpoint({"global_step": step, "loops": {"fit_loop": loop}}, by_steps)


def loader_states(checkpoint: Mapping[str, Any]) -> list[Any]:
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    return list(loop.get("state_dict", {}).get("combined_loader", ()))


def _tracker(begun: int, phase: int) -> dict[str, int]:
    return {name: begun - (at > phase) for at, name in enumerate(PHASES)}


def _progress(total: Mapping[str, int], current: Mapping[str, int]) -> dict[str, Any]:
    return {"total": dict(total), "current": dict(current)}
