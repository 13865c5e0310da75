"""The plugin that passes training's epochs and batches through Lightning's hooks."""

import contextlib
import math
import operator
import sys
import time
from collections.abc import Generator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus_lightning._bridge import _counters, _optimizers
from trainbus_lightning._bridge._counters import COMPLETED, PROCESSED, READY, STARTED
from trainbus_lightning._bridge._optimizers import step_schedulers
from trainbus_lightning._bridge._train_modes import modes_of, set_modes
from trainbus_lightning._data import _samplers
from trainbus_lightning._data._loading import load_as_in, load_training
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._flags._callbacks import of_kind
from trainbus_lightning._flags._module_checks import wants_batch_idx
from trainbus_lightning._logs._log import sync_step_values, write_to_loggers
from trainbus_lightning._logs._metric_store import Scope
from trainbus_lightning._session import Session

Wrapper = Generator[None, Any, Any]

# The loop is told these when it starts: how far to go, and whether there is validation at all.
_limits_of = operator.attrgetter("max_epochs", "max_steps", "limit_val_batches")
_SAVED_AT = "_last_global_step_saved"  # A ModelCheckpoint leaves this out of its state.


class OptimizersReplaced(Exception):  # noqa: N818 (a request, not a failure)
    """Leaves the loop between epochs, to be started again with the optimizers that a hook set."""


class Training:
    """Runs before `metrics`, so that its wrappers see an epoch's final values."""

    name = "lightning-training"
    before = ("metrics",)
    traits = tb.Traits(
        state_optional=True,
        module_attributes=("_current_fx_name", "_device", "_metric_attributes", "_trainer"),
    )

    def __init__(self, session: Session) -> None:
        self._session = session
        self._takes_batch_idx = wants_batch_idx(session.module.training_step)
        self._modes: dict[nn.Module, bool] = {}
        self._configured = False
        self._carries_on = False  # This is true from an OptimizersReplaced to the epoch's start.
        self._limits: tuple[Any, ...] = ()
        self._stopped = False
        self._window_size = 1
        self._opened_from: Tensor | None = None
        self._replayed: Any = None  # Lightning's hooks get a repeated closure's last result.
        self._validation_due = False
        self._validated = False  # This is true if validation has run since the last batch.

    def fork(self) -> "Training":
        scratch = Training(self._session)
        scratch._configured = True  # It asks for optimizers of its own, unless it is given some.
        return scratch

    def state_dict(self) -> dict[str, Any]:
        """Return what trainbus's own checkpoints need of Lightning's objects."""
        session, datamodule = self._session, self._session.trainer.datamodule
        return {
            "counters": attrs.asdict(session.counters),
            "opened_from": session.sources["train"].opened_from,
            "loaded_in": {name: session.sources[name].loaded_in_epoch for name in ("train", "val")},
            "callbacks": {c.state_key: c.state_dict() for c in session.trainer.callbacks},
            "datamodule": {} if datamodule is None else datamodule.state_dict(),
            "metrics": session.metrics.state_dict(),
            "evaluated": attrs.asdict(session.evaluated["fit"]),
            "validated": self._validated,
            "saved_at": [vars(c).get(_SAVED_AT) for c in session.trainer.checkpoint_callbacks],
            "stopped_early": session.trainer.should_stop and _is_out_of_patience(session.trainer),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        session, trainer = self._session, self._session.trainer
        session.progress.counters = _counters.Counters(**state["counters"])
        self._opened_from = state["opened_from"]
        if "metrics" in state:
            session.metrics.load_state_dict(state["metrics"])
            session.evaluated["fit"] = _counters.BatchCounts(**state["evaluated"])
            self._validated, trainer.should_stop = state["validated"], state["stopped_early"]
            for saver, step in zip(trainer.checkpoint_callbacks, state["saved_at"], strict=False):
                vars(saver)[_SAVED_AT] = step or 0
        for callback in session.trainer.callbacks:
            if saved := state["callbacks"].get(callback.state_key):
                callback.load_state_dict(saved)
        if trainer.datamodule is not None and state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        for name, epoch in state.get("loaded_in", {}).items():
            if epoch is not None:
                load_as_in(session, session.sources[name], epoch)

    def setup(self, model: nn.Module) -> None:
        self._modes = modes_of(model)

    @tb.provides
    def configure_optimizers(self) -> object:
        session = self._session
        if self._configured:
            _optimizers.configure(session)
        self._configured = True
        # trainbus is given the schedulers so that its checkpoints hold them. It steps none.
        raw = session.optimizers.raw  # A scheduler may be left from one that was replaced.
        configs = [c for c in session.optimizers.configs if c.scheduler.optimizer in raw]
        return raw, [{"scheduler": c.scheduler, "monitor": c.monitor or ""} for c in configs]

    def restore(self, trainer: tb.Trainer) -> None:
        set_modes(self._modes)  # trainbus calls `train()` on a model that is wholly in eval mode.
        counters = self._session.counters
        trainer.progress.epoch = counters.epoch + counters.is_ending
        trainer.progress.step = counters.global_step

    @tb.hookimpl(wrapper=True)
    def fit_start(self, trainer: tb.Trainer) -> Wrapper:
        session = self._session
        if list(trainer.optimizers) != session.optimizers.raw:
            raise unsupported("A plugin that replaces the optimizers", "Take it out of `plugins=`.")
        if trainer.progress.batch_idx or trainer.progress.step != session.run.first_step:
            self._reopen(trainer)
        self._limits = _limits_of(session.trainer)
        # `ddp` would reseed here, but under Lightning ranks that are seeded alike draw alike.
        with trainer.preserve_random() if trainer.world_size > 1 else contextlib.nullcontext():
            result = yield
        if self._carries_on:
            return result
        session.metrics.enter(session.metrics.scope or Scope(training=True))
        session.run.validated_at = time.monotonic()
        session.calls.emit("on_train_start")
        if session.counters.is_ending and not trainer.progress.batch_idx:
            self.end_of_batches()
            self._close_epoch(monitored=False)  # The checkpoint holds no metric to monitor.
        self._stop_if_due(trainer)
        return result

    def _reopen(self, trainer: tb.Trainer) -> None:
        """After trainbus has resumed, begin the pass from the random state of the saved pass."""
        source = self._session.sources["train"]
        source.close()
        if trainer.progress.batch_idx and self._opened_from is not None:
            with trainer.preserve_random(*source.parts):
                torch.set_rng_state(self._opened_from.cpu())
                source.open(self._session.counters.epoch)

    def epoch_start(self, trainer: tb.Trainer) -> None:
        if not self._carries_on:
            self._open_epoch(again=bool(trainer.progress.batch_idx))
        self._carries_on = list(trainer.optimizers) != self._session.optimizers.raw
        if self._carries_on:
            self._configured = False
            raise OptimizersReplaced

    def _open_epoch(self, *, again: bool) -> None:
        session, counters = self._session, self._session.counters
        load_training(session, reopen=True)
        _samplers.set_epoch(session.sources["train"].parts, counters.epoch)
        session.calls.clear_cache()
        if not counters.first_batch_idx:
            counters.batch_idx, counters.is_last_batch = -1, False
        if not (counters.first_batch_idx and counters.epoch_phase == STARTED):
            counters.epoch_phase = READY
            session.calls.emit("on_train_epoch_start")
        counters.epoch_phase = STARTED
        session.evaluated["fit"].total = 0
        if session.automatic and not session.run.skips_backward:
            size = session.engine.hook.window_size(counters.epoch)
            session.trainer.accumulate_grad_batches = size
        # A resume goes through the batches that were done, even if a stop came after them.
        session.run.epoch_aborted = not again and session.wants_to_stop()

    @tb.provides(default=True)
    def window_size(self, epoch: int) -> int:
        session = self._session
        if session.run.accumulation is not None:
            return int(session.run.accumulation.get_accumulate_grad_batches(epoch))
        # Without backward passes the factor is the whole epoch, which would not fit in memory.
        if not session.run.skips_backward:
            self._window_size = session.trainer.accumulate_grad_batches
        return self._window_size

    def batch_start(self, batch: Any, batch_idx: int) -> None:
        session, run = self._session, self._session.run
        counters, metrics, calls = (session.counters, session.metrics, session.calls)
        if run.epoch_aborted:
            run.batch_skipped = True
            return
        counters.batch_idx = batch_idx = batch_idx + counters.first_batch_idx
        counters.batches += 1
        counters.is_last_batch = batch_idx + 1 == run.epoch_length
        metrics.begin_batch(batch)
        run.batch_skipped, self._validated, counters.batch_phase = (batch is None, False, READY)
        if batch is not None:
            calls.emit("on_train_batch_start", batch, batch_idx, to="callbacks")
            answer = calls.emit("on_train_batch_start", batch, batch_idx, to="module")
            if answer is not None and answer == -1:
                run.batch_skipped = run.epoch_aborted = counters.is_last_batch = True
                self._step_schedulers(True)
        counters.batch_phase = COMPLETED if run.epoch_aborted else STARTED

    @tb.provides
    def training_step(self, batch: Any, batch_idx: int) -> object:
        session = self._session
        if session.run.epoch_aborted:
            raise tb.SkipUpdate("the rest of the epoch is left out")
        if batch is None:
            return None
        index = (batch_idx + session.counters.first_batch_idx,) if self._takes_batch_idx else ()
        if session.run.cuts and (window := session.engine.window) is not None:
            session.metrics.begin_step(batch, cut=bool(window.passes))
        result = session.calls.step("training_step", batch, *index)
        if session.run.repeats_closure and session.engine.updates.replaying:
            self._replayed = result
        return result

    def batch_end(self, batch: Any, output: Mapping[str, Any]) -> None:
        session = self._session
        if session.run.epoch_aborted:
            return
        counters, trainer, closing = (session.counters, session.trainer, session.closes_window())
        counters.batch_phase, session.run.repeats_closure = PROCESSED, False
        if session.run.cuts:
            session.metrics.begin_step(batch, cut=False)
            sync_step_values(session)
        if (last := self._replayed) is not None:
            output = dict(last) if isinstance(last, Mapping) else {"loss": last}
            output["loss"], self._replayed = output["loss"].detach(), None
        if session.automatic:
            counters.global_step += closing and batch is not None
            if trainer.accumulate_grad_batches != 1 and "loss" in output:
                output = {**output, "loss": output["loss"] / trainer.accumulate_grad_batches}
        if session.optimizers.configs:
            self._step_schedulers(closing)
        shown = None if batch is None else output
        session.calls.emit("on_train_batch_end", shown, batch, counters.batch_idx)
        counters.batch_phase, session.metrics.batch = COMPLETED, None
        logs = closing and (trainer.fast_dev_run or session.logs_this_step())
        session.run.logged_step = counters.windows if logs else None
        if logs:
            write_to_loggers(session)
        self._validation_due = self._validation_due or self._asks_for_validation()

    @tb.provides
    def step_schedulers(self) -> None:
        """Do nothing, because Lightning steps schedulers at other moments."""

    def _step_schedulers(self, closing: bool) -> None:
        if closing:
            step_schedulers(self._session, "step", plateau=False)
        if self._session.counters.is_last_batch:
            step_schedulers(self._session, "epoch", plateau=False)

    def _asks_for_validation(self) -> bool:
        session = self._session
        counters, every = session.counters, session.trainer.val_check_batch
        if every == math.inf:
            return counters.is_last_batch
        if every is None:
            return session.closes_window() and session.validates_this_epoch() and self._time_is_up()
        across_epochs = session.trainer.check_val_every_n_epoch is None
        return not (counters.batches if across_epochs else counters.batch_idx + 1) % every

    def _time_is_up(self) -> bool:
        trainer: Any = self._session.trainer
        waited = time.monotonic() - self._session.run.validated_at
        # Each rank has its own clock, and all must validate together.
        return bool(
            trainer.strategy.broadcast(waited >= trainer.val_check_interval.total_seconds())
        )

    @tb.provides
    def should_validate(self, epoch_done: bool, last: bool) -> bool:
        session, due, self._validation_due = self._session, self._validation_due, False
        if epoch_done or last or session.run.epoch_aborted or not (due or session.wants_to_stop()):
            return False
        self._validated = session.validates_this_epoch()
        return self._validated

    def step_end(self, trainer: tb.Trainer) -> None:
        session = self._session
        if not session.run.epoch_aborted:
            if session.optimizers.configs:
                step_schedulers(session, "step", plateau=True)
            if session.requeue.armed:
                session.save_if_requeued()
            session.counters.windows += (
                not session.run.skips_backward or session.counters.is_last_batch
            )
        self._stop_if_due(trainer)

    def _stop_if_due(self, trainer: tb.Trainer) -> None:
        session = self._session
        session.sigterm.check()
        if session.run.sweeping:
            if session.wants_to_stop():
                trainer.stop()
            return
        if (limits := _limits_of(session.trainer)) != self._limits:
            self._change_limits(trainer, limits)
        if (
            0 <= limits[0] <= session.counters.epoch
            or session.wants_to_stop()
            or session.out_of_steps()
        ):
            self._stopped = True
            trainer.stop()

    def _change_limits(self, trainer: tb.Trainer, limits: tuple[Any, ...]) -> None:
        steps, steps_before = (math.inf if x[1] == -1 else x[1] for x in (limits, self._limits))
        if self._stopped and steps > steps_before:
            raise unsupported("Raising `max_steps` once it is reached", "Call `fit` again.")
        if limits[2] and not self._limits[2]:
            raise unsupported(
                "Raising `limit_val_batches` from 0 during a fit", "Call `fit` again."
            )
        self._limits = limits
        set_limits(trainer, self._session)

    # Lightning ends an epoch that a stop cuts short like any other.

    @tb.hookimpl(specname="epoch_end")
    def end_of_batches(self) -> None:
        session = self._session
        if session.counters.epoch_phase == STARTED:
            session.metrics.end_batches(already_read=self._validated)
            session.counters.epoch_phase = PROCESSED
            session.calls.emit("on_train_epoch_end", to="others")
            session.calls.emit("on_train_epoch_end", to="module")

    @tb.hookimpl(specname="fit_end")
    def end_of_last_batches(self) -> None:
        self.end_of_batches()

    @tb.hookimpl(wrapper=True)
    def epoch_end(self, trainer: tb.Trainer) -> Wrapper:
        result = yield
        self._close_epoch()
        self._stop_if_due(trainer)
        return result

    @tb.hookimpl(wrapper=True)
    def fit_end(self) -> Wrapper:
        session = self._session
        result = yield
        if session.counters.epoch_phase == PROCESSED:
            self._close_epoch()
        session.calls.emit("on_train_end")
        session.metrics.enter(None)
        return result

    def _close_epoch(self, *, monitored: bool = True) -> None:
        session, counters = self._session, self._session.counters
        if monitored:
            session.calls.emit("on_train_epoch_end", to="monitors")
        if monitored and counters.is_last_batch:
            step_schedulers(session, "epoch", plateau=True)
        counters.windows -= 1  # The epoch's values belong to its last step.
        write_to_loggers(session)
        counters.windows += 1
        session.metrics.restart_scope()
        session.sources["train"].close()  # A resume may have begun a pass with no batch left.
        counters.epoch, counters.epoch_phase = counters.epoch + 1, COMPLETED
        counters.first_batch_idx = 0
        session.run.epoch_aborted = session.run.batch_skipped = session.run.restarting = False


def _is_out_of_patience(trainer: Any) -> bool:
    """Any other stop, such as one for a job's time, is meant for that start alone."""
    reasons = (getattr(each, "stopping_reason", None) for each in trainer.early_stopping_callbacks)
    waited = (each.wait_count >= each.patience for each in trainer.early_stopping_callbacks)
    return any(waited) or any(reason is not None and reason.value for reason in reasons)


def set_limits(engine: tb.Trainer, session: Session) -> None:
    epochs, steps = session.trainer.max_epochs, session.trainer.max_steps
    # To start at all, the loop must have a limit. EngineTracker takes this one away again.
    endless = sys.maxsize if engine.stage is None else None
    engine.max_epochs = endless if epochs == -1 else epochs
    engine.max_steps = None if steps == -1 else steps


def accumulation_schedule(session: Session) -> Any:
    """Return the GradientAccumulationScheduler, and refuse it beside an accumulating plugin."""
    schedules = of_kind(session.trainer.callbacks, "GradientAccumulationScheduler")
    provider = session.engine.provider("window_size")
    asked = schedules or session.trainer.accumulate_grad_batches != 1
    if asked and provider is not None and not provider.plugin.startswith("lightning-"):
        raise refusal(
            f"The plugin {provider.plugin!r} accumulates gradients, and so does "
            "`accumulate_grad_batches` or a GradientAccumulationScheduler. Remove one."
        )
    return schedules[-1] if schedules else None
