"""The plugin that passes validation, testing and prediction through Lightning's hooks."""

import collections
import contextlib
import math
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import nn

import trainbus as tb
from trainbus_lightning._data import Count, EvaluationPass, Source
from trainbus_lightning._library import overrides
from trainbus_lightning._log import loader_name
from trainbus_lightning._logbook import Scope
from trainbus_lightning._modes import modes_of, set_modes
from trainbus_lightning._samplers import Recorder
from trainbus_lightning._signatures import STEPS, check_loader_argument, wants_batch_idx

if TYPE_CHECKING:
    from trainbus_lightning._session import Session

_PREFIXES = {"validate": "val", "test": "test", "predict": "predict"}


@attrs.define(eq=False)
class Predictions:
    """This rank's outputs and sample indices, for each loader."""

    keep: bool = False
    by_loader: list[list[Any]] = attrs.Factory(list)
    indices: list[list[list[int]]] = attrs.Factory(list)
    current_indices: list[int] = attrs.Factory(list)

    @property
    def outputs(self) -> list[Any]:
        return self.by_loader[0] if len(self.by_loader) == 1 else self.by_loader


def passes(session: "Session", source: Source, limit: Count = math.inf) -> Any:
    """Return the source's loaders as trainbus takes them; None if they have no batch."""
    check_loader_argument(session.module, source.prefix, len(source.loaders))
    named = {
        loader_name(index): EvaluationPass(session, source, index, limit)
        for index, count in enumerate(source.most)
        if count
    }
    return named if len(source.loaders) > 1 and named else next(iter(named.values()), None)


class Evaluation:
    """Its wrapper stands outside that of `metrics`, and so sees an evaluation's final values."""

    name = "lightning-evaluation"
    before = ("metrics",)

    _source: Source

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._word = "validation"  # the stage, as the hooks' names have it
        self._step = STEPS["val"]
        self._indexed = self._infers = False
        self._modes: dict[nn.Module, bool] = {}
        self._output: Any = None
        self._seen: collections.Counter[int] = collections.Counter()

    @tb.provides(default=True)
    def isolate_random(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def evaluation_context(self, trainer: tb.Trainer, model: nn.Module) -> Iterator[None]:
        session, state, logbook = self._session, self._session.state, self._session.logbook
        prefix = _PREFIXES[trainer.stage or ""]
        self._word = "validation" if prefix == "val" else prefix
        self._source, self._step = session.sources[prefix], STEPS[prefix]
        self._indexed = wants_batch_idx(getattr(model, self._step))
        self._infers = session.inference_mode and not session.fitting and trainer.world_size == 1
        stage, scope = state.stage, logbook.scope
        logbook.enter(None if prefix == "predict" else Scope(training=False))
        session.calls.forget()
        if session.trainer.training:
            session.set_stage("validate")
            if hasattr(model, "on_validation_model_zero_grad"):
                session.calls.module("on_validation_model_zero_grad")
            if self._source.load():
                self._seen.clear()
        self._source.open(next(index for index, count in enumerate(self._source.most) if count))
        self._modes = modes_of(model)
        try:
            yield
            if overrides(model, hook := f"on_{self._word}_model_train"):
                set_modes(self._modes)  # it takes the place of giving the modes back
                session.calls.module(hook)
        finally:
            self._source.close()
            session.ranks_in_step, self._output, logbook.batch = True, None, None
            logbook.enter(scope)
            state.stage = stage

    def evaluation_start(self, model: nn.Module) -> None:
        calls = self._session.calls
        if overrides(model, hook := f"on_{self._word}_model_eval"):
            set_modes(self._modes)  # it takes the place of `eval()`
            calls.module(hook)
        calls.emit(f"on_{self._word}_start")
        calls.emit(f"on_{self._word}_epoch_start")

    def eval_batch_start(self, batch: Any, batch_idx: int) -> None:
        session, logbook = self._session, self._session.logbook
        session.ranks_in_step, session.eval_batch_idx = self._source.even, batch_idx
        if logbook.scope is None:
            self._note_indices(batch_idx)
        else:
            if len(self._source.loaders) > 1:
                logbook.switch_loader(session.loader_idx)
            logbook.scope.in_batches, logbook.batch, logbook.batch_size = True, batch, None
        session.calls.emit(f"on_{self._word}_batch_start", batch, batch_idx, *self._loader())

    @tb.provides
    def validation_step(self, batch: Any, batch_idx: int) -> object:
        arguments = (batch, batch_idx) if self._indexed else (batch,)
        with torch.inference_mode() if self._infers else contextlib.nullcontext():
            self._output = self._session.step(self._step, *arguments, *self._loader())
        # trainbus would keep a second copy of all predictions, and send it to every rank.
        return self._output if self._word != "predict" or self._session.plugins else None

    test_step = predict_step = validation_step

    def eval_batch_end(self, batch: Any, batch_idx: int) -> None:
        session, output, self._output = self._session, self._output, None
        index, predictions = session.loader_idx, session.predictions
        session.calls.emit(f"on_{self._word}_batch_end", output, batch, batch_idx, *self._loader())
        if self._word == "predict":
            if predictions.keep:
                move = session.library.fabric("utilities.apply_func.move_data_to_device")
                predictions.by_loader[index].append(move(output, "cpu"))
        elif not session.trainer.sanity_checking:
            session.counters.validated |= session.fitting
            session.logbook.write(step=self._seen[index])
            self._seen[index] += 1
        session.termination.check()

    @tb.hookimpl(specname="evaluation_end")
    def end_of_batches(self) -> None:
        session = self._session
        session.ranks_in_step = True
        if session.logbook.scope is not None:
            session.logbook.end_batches()
        session.calls.emit(f"on_{self._word}_epoch_end")

    @tb.hookimpl(wrapper=True)
    def evaluation_end(self) -> Generator[None, Any, Any]:
        result = yield
        session, logbook = self._session, self._session.logbook
        if logbook.scope is not None and not session.trainer.sanity_checking:
            labels = list(logbook.values())
            session.outcome = [
                logbook.row(label for label in labels if label.loader in (None, index))
                for index, count in enumerate(self._source.most)
                if count
            ]
            logbook.write()
        session.calls.emit(f"on_{self._word}_end")
        self._modes = modes_of(session.module)
        if logbook.scope is not None:
            logbook.start_afresh()
        return result

    def _loader(self) -> tuple[int, ...]:
        return (self._session.loader_idx,) if len(self._source.loaders) > 1 else ()

    def _note_indices(self, batch_idx: int) -> None:
        index, predictions = self._session.loader_idx, self._session.predictions
        sampler = getattr(self._source.loaders[index], "batch_sampler", None)
        if isinstance(sampler, Recorder):
            predictions.current_indices = sampler.seen[batch_idx]
            predictions.indices[index].append(predictions.current_indices)
