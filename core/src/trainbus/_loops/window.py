"""Training on one window: each batch goes to the device, and `train_batch` is emitted for it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainbus._bus.bus import Bus
from trainbus._bus.suggestions import warn_if_ignored
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._state.run_state import RunState
from trainbus._state.transfer import move
from trainbus._state.window import Window
from trainbus._update.updates import Updates


def train_window(state: RunState, bus: Bus, updates: Updates, batches: list[Any]) -> bool:
    """Train on the batches, bring the counters up to date, and return whether weights changed."""
    progress, training = state.progress, state.training
    step, first, count = progress.step, progress.batch_idx, len(batches)
    batches_before, finished = progress.batches.completed, False
    window = state.window = Window(batches, first, 0, range(first, first + count))
    progress.validated = False
    try:
        updates.remember_buffers()
        if not batches:
            bus.hook.train_empty_window()
        elif "train_in_passes" in bus.provided:
            window.fetched = batches[:]
            for position in range(count):
                _start_batch(state, bus, updates, window, position)
            outputs = bus.hook.train_in_passes(lambda each: _train(bus, updates, each))
            for position, output in enumerate(outputs):
                window.position = window.evaluating = position
                progress.batch_idx = first + position
                _end_batch(state, bus, window, step + updates.applied, output)
        else:
            for position in range(count):
                _start_batch(state, bus, updates, window, position)
                output = _train(bus, updates, window)
                _end_batch(state, bus, window, step + updates.applied, output)
        finished = True
    finally:
        applied = updates.end_window()
        # After an exception the window runs again, unless it has changed the parameters.
        done = count if finished or applied else 0
        state.window = None
        progress.step = step + applied
        progress.batch_idx = first + done
        training.batches_done = batches_before + done
        del training.cursor.pending[:done]
    return applied


def _start_batch(state: RunState, bus: Bus, updates: Updates, window: Window, at: int) -> None:
    hook, active, progress = bus.hook, bus.active, state.progress
    window.position = window.evaluating = at
    batch_idx = progress.batch_idx = window.first_batch_idx + at
    progress.batches.ready += 1
    batch = window.batches[at]
    batch = (
        hook.transfer_batch(batch, batch_idx)
        if active.transfer_batch
        else move(batch, state.device)
    )
    window.batches[at] = batch
    try:
        if active.transform_batch:
            batch = window.batches[at] = hook.transform_batch(batch, batch_idx)
        if active.batch_start and (results := hook.batch_start(batch, batch_idx)):
            warn_if_ignored("batch_start", results, batch)
    except SkipUpdate as request:
        updates.skip_window(request)
    progress.batches.started += 1


def _train(bus: Bus, updates: Updates, window: Window) -> Mapping[str, Any]:
    """Emit `train_batch` for the running batch, and return the output if anyone uses it."""
    at = window.position
    try:
        result = bus.hook.train_batch(window.batches[at], window.batch_indices[at])
    except SkipUpdate:
        if updates.applied:
            raise
        updates.put_buffers_back()
        result = None
    if len(window.batches) != len(window.batch_indices):
        raise ConfigurationError(
            "A hook has changed the length of `trainer.window.batches`. To decide how long a "
            "window is, provide `window_full`; to run it in other passes, `cut_window`."
        )
    if result is None or (not bus.active.batch_end and type(result) in (Tensor, dict)):
        return {}
    if isinstance(result, Tensor):
        return {"loss": result.detach()}
    if type(result) is dict or isinstance(result, Mapping):
        output = dict(result)
        for key, value in result.items():
            if isinstance(value, Tensor) and value.requires_grad:
                output[key] = value.detach()
        return output
    raise ConfigurationError(
        f"`training_step` returned a {type(result).__name__}. Return a tensor, a mapping or None."
    )


def _end_batch(
    state: RunState, bus: Bus, window: Window, step: int, output: Mapping[str, Any]
) -> None:
    state.progress.step, at = step, window.position  # The listeners see the update counted.
    if bus.active.batch_end:
        bus.hook.batch_end(window.batches[at], window.batch_indices[at], output)
    state.progress.batches.completed += 1
