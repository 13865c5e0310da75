"""Training a window in other passes than its batches, and trying it again after a failure."""

import contextlib
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import trainbus as tb
from trainbus import Pass
from trainbus.engine import Window
from trainbus.inspection import is_automatic, parameters_of, plugins_with, user_controls_gradients
from trainbus_optim import hookspecs
from trainbus_optim._changes import versions

Output = Mapping[str, Any]
Train = Callable[[Window], Output]


def check_passes(trainer: tb.Trainer) -> None:
    """Refuse a provider of `cut_window` or `retry_window` where that could not be exact."""
    for provider in filter(None, map(trainer.provider, ("cut_window", "retry_window"))):
        reason = None
        if fixed := list(plugins_with(trainer, "needs_fixed_window")):
            reason = f"{fixed[0]!r} needs windows of one fixed size"
        elif not is_automatic(trainer.model):
            reason = "under manual optimization each batch makes its own updates"
        elif provider.hook == "retry_window" and trainer.world_size > 1:
            reason = "one rank cannot repeat a window while the others wait in it"
        elif provider.hook == "retry_window" and user_controls_gradients(trainer):
            reason = "your own code decides when gradients are cleared, so a try cannot be undone"
        if reason:
            raise tb.ConfigurationError(
                f"{provider.plugin!r} provides `{provider.hook}`, but {reason}. Remove one of the "
                "two."
            )


def check_window_length(trainer: tb.Trainer) -> None:
    fixed = list(plugins_with(trainer, "needs_fixed_window"))
    full, sized = trainer.provider("window_full"), trainer.provider("window_size")
    if full and sized and (fixed or sized.plugin != "core"):
        reason = f"{sized.plugin!r} decides how long a window is, too"
        if fixed:
            reason = f"{fixed[0]!r} needs windows of one fixed size"
        raise tb.ConfigurationError(
            f"{full.plugin!r} provides `window_full`, but {reason}. Remove one of the two."
        )


def train_in_passes(trainer: tb.Trainer, train: Train, forget: Callable[[], None]) -> list[Output]:
    """Return each batch's output. `forget` drops the graph that a failed try has left."""
    window, retries = trainer.window, trainer.provider("retry_window") is not None
    assert window is not None
    try:
        while True:
            undo = _prepare_undo(trainer) if retries else None
            if (outputs := _attempt(trainer, window, train, undo)) is not None:
                return outputs
            forget()
    finally:
        trainer.window = window


def _attempt(
    trainer: tb.Trainer, window: Window, train: Train, undo: Callable[[], bool] | None
) -> list[Output] | None:
    """Return None if the try has failed, has been undone, and is to be made again."""
    hook, trainer.window = hookspecs.of(trainer), window
    holding: Any = trainer.updates.logs.deferring() if undo else contextlib.nullcontext([])
    with holding as logged:
        try:
            cut = trainer.window = _cut(window, hook.cut_window(list(window.batches)))
            outputs = []
            for position, batch_idx in enumerate(cut.batch_indices):
                cut.position = cut.evaluating = position
                trainer.progress.batch_idx = batch_idx
                outputs.append(_kept(train(cut)))
        except Exception as error:
            if undo is None or trainer.updates.applied or not hook.retry_window(error):
                raise
            if not undo():
                error.add_note("trainbus: the optimizer's state has changed, so no retry is exact")
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the try's activations.
            logged.clear()
            return None
    if not cut.passes:
        return outputs
    return [_output_of(at, cut.passes, outputs) for at in range(len(window.batches))]


def _prepare_undo(trainer: tb.Trainer) -> Callable[[], bool]:
    """Return a function that takes the coming try back, or returns False if it cannot."""
    changes, skipping = list(map(_state_changes, trainer.optimizers)), trainer.updates.skipping
    put_back = trainer.remember()

    def undo() -> bool:
        for optimizer, before in zip(trainer.optimizers, changes, strict=True):
            if before is None:
                getattr(optimizer, "state", {}).clear()  # Its first step was cut short.
            elif _state_changes(optimizer) != before:
                return False
        for parameter in parameters_of(trainer.optimizers):
            parameter.grad = None
        put_back()
        trainer.updates.skipping = skipping
        return True

    return undo


def _state_changes(optimizer: Any) -> int | None:
    """Return a number that grows when the optimizer's state is written to; None if it has none."""
    slots = [slot for slot in getattr(optimizer, "state", {}).values() if isinstance(slot, dict)]
    values = [value for slot in slots for value in slot.values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    return len(values) + sum(versions(tensors)) if values else None


def _cut(window: Window, passes: Any) -> Window:
    """Return a new window that trains `window` in `passes`, or as it is if that is None."""
    if passes is None:
        return Window(window.batches, window.first_batch_idx, 0, window.batch_indices)
    if not (isinstance(passes, (list, tuple)) and all(isinstance(one, Pass) for one in passes)):
        raise tb.ConfigurationError(
            f"`cut_window` returned {passes!r:.60}. Return a list of `trainbus.Pass(batch, "
            "shares)`, or None to leave the window as it is."
        )
    totals = dict.fromkeys(range(len(window.batches)), 0.0)
    for one in passes:
        for position, share in one.shares.items():
            totals[position] = totals.get(position, math.nan) + share
    if not all(one.shares for one in passes) or not all(abs(t - 1) < 1e-6 for t in totals.values()):
        raise tb.ConfigurationError(
            f"By position, the shares of `cut_window`'s passes add up to {totals}. Each pass "
            f"needs a share, and those of each of the {len(window.batches)} batches must add up "
            "to 1, or rows would be lost or repeated."
        )
    indices = [window.first_batch_idx + max(one.shares) for one in passes]
    return Window([one.batch for one in passes], window.first_batch_idx, 0, indices, 0, passes)


def _kept(output: Output) -> Output:
    """Copy the loss, since the next pass may return the same buffer."""
    loss = output.get("loss")
    return {**output, "loss": torch.clone(loss)} if isinstance(loss, Tensor) else output


def _output_of(position: int, passes: Sequence[Pass], outputs: Sequence[Output]) -> Output:
    """Return a batch's output: its own pass's, or else the mean loss of those that had its rows."""
    own = [(one, out) for one, out in zip(passes, outputs, strict=True) if position in one.shares]
    if len(own) == 1 and len(own[0][0].shares) == 1:
        return own[0][1]
    weighted = []
    for one, output in own:
        if "loss" in output:
            whole = sum(one.shares.values())
            weight = output.get("loss_weight", whole) * one.shares[position] / whole
            # A mean over no tokens is NaN, and must not count.
            if isinstance(weight, Tensor) and not weight.is_cpu:
                weighted.append((torch.where(weight != 0, output["loss"] * weight, 0), weight))
            else:
                share = output["loss"] * weight if weight else torch.zeros_like(output["loss"])
                weighted.append((share, weight))
    if not weighted:
        return {}
    total = sum(weight for _, weight in weighted)
    return {"loss": sum(loss for loss, _ in weighted) / total, "loss_weight": total}
