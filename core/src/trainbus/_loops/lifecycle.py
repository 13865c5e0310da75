"""What happens around the loops: setting a run up, and tearing it down."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from trainbus._bus.bus import Bus
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._logging import record
from trainbus._loops import preflight
from trainbus._loops.evaluate import STEPS, start_training
from trainbus._loops.fit import FitLoop
from trainbus._loops.validation import prepare_validation
from trainbus._state.devices import move_optimizer_states
from trainbus._state.loaders import Loaders, is_list_of_loaders, length, list_of_loaders
from trainbus._state.progress import OptimizerProgress, Progress, forget_unfinished
from trainbus._state.run_state import RunState, Training
from trainbus._update.optimizer_config import read_optimizers
from trainbus._update.optimizer_handle import make_handles
from trainbus._update.updates import Updates
from trainbus.inspection import uncompiled


def fit(
    state: RunState, bus: Bus, updates: Updates, train: Any, val: Loaders, optimizers: object
) -> None:
    with _running(state, bus, "fit", optimizers), torch.enable_grad():
        training, hook = state.training, bus.hook
        preflight.check_training(state, bus, train)
        hook.place_model()
        hook.prepare_model()
        start_training(state.model)
        if training.cursor.source is None:
            training.cursor = hook.data_cursor()
        training.cursor.attach(train, hook.prepare_loader(train, "train"))
        training.val_sources, training.val = val, {}
        state.loaders = {"train": {None: training.cursor.loader}, "validate": {}}
        prepare_validation(state, bus)
        lengths = hook.rank_group().all_gather(length(training.cursor.loader))
        state.longest_epoch = None if None in lengths else max(lengths)
        if optimizers is not None or not state.optimizers:
            configure_optimizers(state, bus, updates, optimizers)
        _restore(state, bus)
        if state.passed_over:
            return
        hook.tune(train)
        bus.wrap_steps("training_step", *(["validation_step"] if training.val else []))
        try:
            with updates.watching_optimizers():
                FitLoop(state, bus, updates).run()
        finally:
            state.looping, state.request = False, None
            training.ended_at = state.progress.step, state.progress.epoch
            training.cursor.pause()


@contextlib.contextmanager
def evaluation_run(state: RunState, bus: Bus, stage: str, data: Loaders) -> Iterator[Loaders]:
    """Set up an evaluation outside a fit, and yield its prepared loaders."""
    if state.limits.batches(stage) == 0:
        raise ConfigurationError("`validate` would do nothing with limit_val_batches=0. Raise it.")
    with _running(state, bus, stage):
        preflight.require_provider(state, bus, STEPS[stage])
        preflight.check_not_empty(state, data, stage)
        bus.hook.place_model()
        bus.hook.prepare_model()
        loaders = {name: bus.hook.prepare_loader(loader, stage) for name, loader in data.items()}
        state.loaders = {stage: loaders}
        bus.wrap_steps(STEPS[stage])
        try:
            yield loaders
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            if is_list_of_loaders(data.get(None)) and not isinstance(error, ConfigurationError):
                raise list_of_loaders(stage) from error
            raise


def configure_optimizers(state: RunState, bus: Bus, updates: Updates, given: object) -> None:
    if asked := given is None:
        if bus.provider("configure_optimizers") is None:
            raise ConfigurationError(
                "There is no optimizer. Define `configure_optimizers` on a `trainbus.Module`, or "
                "pass `fit(..., optimizers=...)`."
            )
        given = bus.hook.configure_optimizers()
    optimizers, schedulers = read_optimizers(given)
    if schedulers and bus.provider("step_schedulers") is None:
        raise ConfigurationError(
            "A scheduler was given, but no plugin steps schedulers. Install and enable the "
            "`optim` plugin, or keep the scheduler on the model and step it yourself."
        )
    move_optimizer_states(optimizers)  # They may have been built before the model moved.
    state.optimizers, state.schedulers = optimizers, schedulers
    updates.handles = make_handles(state, bus.hook, updates)
    counters = state.progress.optimizers
    counters[:] = [*counters, *(OptimizerProgress() for _ in optimizers)][: len(optimizers)]
    if state.looping:
        updates.watch_optimizers()
        bus.hook.optimizers_replaced(asked)


@contextlib.contextmanager
def _running(state: RunState, bus: Bus, stage: str, optimizers: object = None) -> Iterator[None]:
    """Emit `setup` before the block, and `teardown` after it, whatever happens."""
    error: BaseException | None = None
    try:
        state.stage = "train" if stage == "fit" else stage
        state.loaders, state.known_total, state.found_streams = {}, (), None
        active = {p.name: p.origin for p in bus.plugins if p.kind in ("plugin", "script")}
        record("run", stage=stage, plugins=active)
        preflight.check_unique(bus)
        bus.hook.join_ranks()
        if stage == "fit":
            _carry_on_or_start_over(state, bus)
        bus.hook.setup(stage, optimizers)
        bus.check_names(bus.plugins, final=True)
        yield
    except BaseException as raised:
        error = raised
        if isinstance(error, SkipUpdate):
            error.add_note(
                "trainbus: SkipUpdate was raised with no update left to skip. Raise it before "
                "the parameters change, in `before_optimizer_step` at the latest."
            )
        raise
    finally:
        try:
            bus.teardown(error)
        finally:
            state.stage, state.constants, state.found_streams = None, {}, None
            error = None  # Otherwise this frame and the traceback would keep each other alive.


def _carry_on_or_start_over(state: RunState, bus: Bus) -> None:
    earlier = state.training
    if earlier.model is not None and uncompiled(earlier.model) is not uncompiled(state.model):
        state.training = Training()
        state.progress, state.call_counts = Progress(), {}
        state.optimizers, state.schedulers = [], []
        bus.hook.start_over()
    state.training.model = state.model
    state.stop_requested = state.interrupted = state.passed_over = False
    forget_unfinished(state.progress, state.training.batches_done)


def _restore(state: RunState, bus: Bus) -> None:
    """Have any saved state loaded, and say so if that leaves nothing to do."""
    reached_before = state.training.ended_at == (state.progress.step, state.progress.epoch)
    reached_before &= bool(_limit_reached(state))
    bus.hook.restore()
    limit = _limit_reached(state)
    if not (limit and state.progress.batches.completed) or state.passed_over:
        return
    if reached_before:
        warnings.warn(
            f"`fit` has nothing to do: this trainer has reached its {limit}. Raise "
            f"`trainer.{limit}` to carry on.",
            stacklevel=4,
        )
    else:
        bus.notify(f"The resumed run is over already: it has reached its {limit}.")


def _limit_reached(state: RunState) -> str | None:
    reached = {"max_epochs": state.progress.epoch, "max_steps": state.progress.step}
    for name, count in reached.items():
        if (limit := getattr(state.limits, name)) is not None and count >= limit:
            return None if state.limits.fast_dev_run else name
    return None
