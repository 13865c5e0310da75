"""The plugin that passes validation, testing and prediction through Lightning's hooks."""

import contextlib
import math
import time
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import nn

import trainbus as tb
from trainbus_lightning._bridge._counters import COMPLETED, PROCESSED, READY, STARTED, BatchCounts
from trainbus_lightning._bridge._train_modes import modes_of, set_modes
from trainbus_lightning._data._loading import LoaderView, load
from trainbus_lightning._data._samplers import Recorder
from trainbus_lightning._data._source import PREFIXES, Count, Source
from trainbus_lightning._flags._module_checks import STAGES, check_loader_argument, wants_batch_idx
from trainbus_lightning._library import overrides
from trainbus_lightning._logs._log import loader_name, sync_step_values, write_to_loggers
from trainbus_lightning._logs._metric_store import Scope
from trainbus_lightning._session import Session


def evaluation_data(session: Session, source: Source, limit: Count = math.inf) -> Any:
    """Load the source, and return its loaders as trainbus takes them, or None without a batch."""
    load(session, source)
    check_loader_argument(session.module, source.prefix, len(source.loaders))
    named = {loader_name(i): LoaderView(session, source, i, limit) for i in source.nonempty()}
    return named if len(source.loaders) > 1 and named else next(iter(named.values()), None)


class Evaluation:
    """Runs before `metrics`, so that its `evaluation_end` wrapper sees the final values."""

    name = "lightning-evaluation"
    before = ("metrics",)
    traits = tb.Traits(keeps_validation_writes=True)  # Lightning's later hooks may read them.

    _source: Source

    def __init__(self, session: Session) -> None:
        self._session = session
        self._stage = STAGES["val"]
        self._takes_batch_idx = self._inference_mode = False
        self._modes: dict[nn.Module, bool] = {}
        self._batch: Any = None
        self._outputs: list[Any] = []
        self._counts = BatchCounts()
        self._batches: Count = 0

    def fork(self) -> "Evaluation":
        return Evaluation(self._session)

    @tb.provides(default=True)
    def isolate_random(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def evaluation_context(self, trainer: tb.Trainer, model: nn.Module) -> Iterator[None]:
        session, state, metrics = self._session, self._session.state, self._session.metrics
        prefix = PREFIXES[trainer.stage or ""]
        self._stage = STAGES[prefix]
        self._source = session.sources[prefix]
        self._takes_batch_idx = wants_batch_idx(getattr(model, f"{self._stage}_step"))
        alone = not (session.fitting or session.hardware.shards) and trainer.world_size == 1
        self._counts = session.evaluated[state.fn.value]
        self._counts.current, self._counts.phase, self._counts.is_last_batch = 0, COMPLETED, False
        self._inference_mode = session.settings.inference_mode and alone
        stage, scope = state.stage, metrics.scope
        metrics.enter(None if prefix == "predict" else Scope(training=False))
        session.calls.clear_cache()
        if session.trainer.training:
            session.set_stage("validate")
            if hasattr(model, "on_validation_model_zero_grad"):
                session.calls.module("on_validation_model_zero_grad")
            if load(session, self._source):
                self._counts.logged.clear()
        self._source.open(session.counters.epoch, self._source.nonempty()[0])
        self._modes = modes_of(model)
        try:
            yield
            if overrides(model, hook := f"on_{self._stage}_model_train"):
                set_modes(self._modes)  # The hook replaces trainbus's restoring of the modes.
                session.calls.module(hook)
        finally:
            self._source.close()
            session.run.ranks_in_step, self._outputs = True, []
            self._batch = metrics.batch = None
            metrics.enter(scope)
            state.stage = stage

    def evaluation_start(self, model: nn.Module) -> None:
        calls, trainer = self._session.calls, self._session.trainer
        if overrides(model, hook := f"on_{self._stage}_model_eval"):
            set_modes(self._modes)  # The hook replaces trainbus's call of `eval()`.
            calls.module(hook)
        calls.emit(f"on_{self._stage}_start")
        calls.emit(f"on_{self._stage}_epoch_start")
        sanity = trainer.sanity_checking
        self._batches = sum(trainer.num_sanity_val_batches if sanity else self._source.counts)

    def eval_batch_start(self, batch: Any, batch_idx: int) -> None:
        session, metrics = self._session, self._session.metrics
        session.run.ranks_in_step, counts = self._source.same_on_all_ranks, self._counts
        counts.total, counts.current, counts.phase = counts.total + 1, counts.current + 1, READY
        counts.is_last_batch = counts.current == self._batches
        if metrics.scope is None:
            self._record_indices(batch_idx)
        else:
            if len(self._source.loaders) > 1:
                metrics.switch_loader(session.run.loader_idx)
            metrics.begin_batch(batch)
        self._batch, self._outputs = batch, []
        session.calls.emit(f"on_{self._stage}_batch_start", batch, batch_idx, *self._loader_idx())
        counts.phase = STARTED

    @tb.provides
    def validation_step(self, batch: Any, batch_idx: int) -> object:
        session, indices = self._session, (batch_idx,) if self._takes_batch_idx else ()
        arguments = (batch, *indices, *self._loader_idx())
        is_pass = session.run.cuts and batch is not self._batch
        if session.run.cuts:
            session.metrics.begin_step(batch, cut=is_pass)
        with torch.inference_mode() if self._inference_mode else contextlib.nullcontext():
            output = self._session.calls.step(f"{self._stage}_step", *arguments)
        if not is_pass:
            self._outputs = [output]
        # trainbus would keep a second copy of all predictions, and send it to every rank.
        return output if self._stage != "predict" or self._session.plugins else None

    test_step = predict_step = validation_step

    def eval_batch_end(self, batch: Any, batch_idx: int, output: Any) -> None:
        session = self._session
        session.metrics.cut = False
        if self._outputs or output.keys() <= {"output"}:  # Otherwise its passes have been joined.
            output = self._outputs.pop() if self._outputs else output.get("output")
        if session.run.cuts and session.metrics.scope is not None:
            sync_step_values(session)
        index, predictions = session.run.loader_idx, session.run.predictions
        self._counts.phase = PROCESSED
        session.calls.emit(
            f"on_{self._stage}_batch_end", output, batch, batch_idx, *self._loader_idx()
        )
        self._counts.phase = COMPLETED
        if self._stage == "predict":
            if predictions.keep:
                move = session.library.fabric("utilities.apply_func.move_data_to_device")
                predictions.by_loader[index].append(move(output, "cpu"))
        elif not session.trainer.sanity_checking:
            session.counters.validated |= session.fitting
            write_to_loggers(session, step=(step := self._counts.logged.get(index, 0)))
            self._counts.logged[index] = step + 1
            # A trainbus plugin may have swapped other weights in for the validation.
            if session.requeue.armed and session.run.ranks_in_step and not session.plugins:
                session.save_if_requeued()
        session.sigterm.check()

    @tb.hookimpl(specname="evaluation_end")
    def end_of_batches(self) -> None:
        session = self._session
        session.run.ranks_in_step = True
        if session.metrics.scope is not None:
            session.metrics.end_batches()
        session.calls.emit(f"on_{self._stage}_epoch_end")

    @tb.hookimpl(wrapper=True)
    def evaluation_end(self) -> Generator[None, Any, Any]:
        result = yield
        session, metrics = self._session, self._session.metrics
        if metrics.scope is not None and not session.trainer.sanity_checking:
            labels = list(metrics.values())
            session.run.eval_results = [
                metrics.row(label for label in labels if label.loader in (None, index))
                for index in self._source.nonempty()
            ]
            write_to_loggers(session)
        session.calls.emit(f"on_{self._stage}_end")
        self._modes = modes_of(session.module)
        if metrics.scope is not None:
            metrics.restart_scope()
        session.run.validated_at = time.monotonic()
        return result

    def _loader_idx(self) -> tuple[int, ...]:
        return (self._session.run.loader_idx,) if len(self._source.loaders) > 1 else ()

    def _record_indices(self, batch_idx: int) -> None:
        index, predictions = self._session.run.loader_idx, self._session.run.predictions
        sampler = getattr(self._source.loaders[index], "batch_sampler", None)
        if isinstance(sampler, Recorder):
            predictions.current_indices = sampler.seen[batch_idx]
            predictions.indices[index].append(predictions.current_indices)
