"""Training a window in other passes than its batches, and trying it again after a failure."""

import contextlib
import copy
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainbus._bus.bus import Bus
from trainbus._errors import ConfigurationError
from trainbus._state.buffers import remember_buffers
from trainbus._state.rng import RandomStreams
from trainbus._state.run_state import RunState
from trainbus._state.window import Pass, Window
from trainbus._update.torch_shortcuts import state_changes
from trainbus._update.updates import Updates
from trainbus.inspection import parameters_of

Output = Mapping[str, Any]
Train = Callable[[Window], Output]


class Passes:
    """Trains the windows of a fit in which `cut_window` or `retry_window` is provided."""

    def __init__(self, state: RunState, bus: Bus, updates: Updates) -> None:
        self._state, self._hook, self._active = state, bus.hook, bus.active
        self._bus, self._updates = bus, updates
        self._streams: RandomStreams | None = None

    def run(self, window: Window, train: Train) -> list[Output]:
        """Train on a window whose batches are all on the device, and return each one's output.

        `train` emits `train_batch` for the running entry of a window.
        """
        try:
            while True:
                undo = self._prepare_undo() if "retry_window" in self._bus.provided else None
                if (outputs := self._attempt(window, train, undo)) is not None:
                    return outputs
        finally:
            self._state.window = window

    def _attempt(
        self, window: Window, train: Train, undo: Callable[[], bool] | None
    ) -> list[Output] | None:
        """Return None if the try has failed, has been undone, and is to be made again."""
        state = self._state
        state.window = window
        holding: Any = self._updates.logs.deferring() if undo else contextlib.nullcontext([])
        with holding as logged:
            try:
                cut = state.window = _cut(window, self._hook.cut_window(list(window.batches)))
                outputs = []
                for position, batch_idx in enumerate(cut.batch_indices):
                    cut.position = cut.evaluating = position
                    state.progress.batch_idx = batch_idx
                    output = train(cut)
                    outputs.append(_kept(output) if self._active.batch_end else {})
            except Exception as error:
                if undo is None or self._updates.applied or not self._hook.retry_window(error):
                    raise
                if not undo():
                    error.add_note(
                        "trainbus: the optimizer's state has changed, so no retry is exact"
                    )
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold the try's activations.
                logged.clear()
                return None
        if not cut.passes:
            return outputs
        return [_output_of(at, cut.passes, outputs) for at in range(len(window.batches))]

    def _prepare_undo(self) -> Callable[[], bool]:
        """Return a function that takes the coming try back, or returns False if it cannot."""
        state, updates = self._state, self._updates
        self._streams = self._streams or state.training.streams(
            state.device, state.model, val=False
        )
        streams, random = self._streams, self._streams.capture()
        put_buffers_back = remember_buffers(state.model)
        counters, calls = copy.deepcopy(state.progress.optimizers), dict(state.call_counts)
        changes, skipping = list(map(state_changes, state.optimizers)), updates.skipping
        plugins = self._hook.before_attempt()

        def undo() -> bool:
            for optimizer, before in zip(state.optimizers, changes, strict=True):
                if before is None:
                    getattr(optimizer, "state", {}).clear()  # Its first step was cut short.
                elif state_changes(optimizer) != before:
                    return False
            for parameter in parameters_of(state.optimizers):
                parameter.grad = None
            put_buffers_back()
            streams.restore(random)
            state.progress.optimizers[:] = counters
            state.call_counts, updates.skipping = calls, skipping
            for undo_plugin in reversed(plugins):
                undo_plugin()
            return True

        return undo


def _cut(window: Window, passes: Any) -> Window:
    """Return a new window that trains `window` in `passes`, or as it is if that is None."""
    if passes is None:
        return Window(window.batches, window.first_batch_idx, 0, window.batch_indices)
    if not (isinstance(passes, (list, tuple)) and all(isinstance(one, Pass) for one in passes)):
        raise ConfigurationError(
            f"`cut_window` returned {passes!r:.60}. Return a list of `trainbus.Pass(batch, "
            "shares)`, or None to leave the window as it is."
        )
    totals = dict.fromkeys(range(len(window.batches)), 0.0)
    for one in passes:
        for position, share in one.shares.items():
            totals[position] = totals.get(position, math.nan) + share
    if not all(one.shares for one in passes) or not all(abs(t - 1) < 1e-6 for t in totals.values()):
        raise ConfigurationError(
            f"By position, the shares of `cut_window`'s passes add up to {totals}. Each pass "
            f"needs a share, and those of each of the {len(window.batches)} batches must add up "
            "to 1, or rows would be lost or repeated."
        )
    indices = [window.first_batch_idx + max(one.shares) for one in passes]
    return Window([one.batch for one in passes], window.first_batch_idx, 0, indices, 0, passes)


def _kept(output: Output) -> Output:
    """Copy the loss, since the next pass may return the same buffer."""
    loss = output.get("loss")
    return {**output, "loss": loss.clone()} if isinstance(loss, Tensor) else output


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
            counts = torch.as_tensor(weight != 0, device=output["loss"].device)
            weighted.append((torch.where(counts, output["loss"] * weight, 0), weight))
    if not weighted:
        return {}
    total = sum(weight for _, weight in weighted)
    return {"loss": sum(loss for loss, _ in weighted) / total, "loss_weight": total}
