"""The `metrics` plugin: from `log` calls to `trainer.metrics` and `metrics_ready`."""

import contextlib
import math
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

import trainbus as tb
from trainbus import options
from trainbus_metrics import _serialization, _torchmetrics
from trainbus_metrics._batch_size import checked_size, sizes_in, unknown_size
from trainbus_metrics._series import Series, array_in, leaves
from trainbus_metrics._series_store import Entry, SeriesStore, row_at
from trainbus_metrics._totals import epoch_values
from trainbus_metrics._training_states import TrainingStates

_REPORT_STEPS, _REPORT_SECONDS = 100, 1.0
_STEP_HOOKS = frozenset({"window_end", "step_end"})

Wrapper = Generator[None, Any, Any]


class Metrics:
    """Collects logged values. It reports every 100 steps, or once a second if that is sooner.

    Args:
        shared_names: Whether several hooks may log one name. Their series stay apart, and
            `trainer.metrics` holds whichever was reported last.
    """

    name = "metrics"
    traits = tb.Traits(state_optional=True, state_per_rank=True)

    def __init__(self, *, shared_names: bool = False) -> None:
        self._shared_names = options.flag().check(shared_names, "shared_names", of="Metrics")
        self._training = self._store = SeriesStore(shared_names)
        self._training_states = TrainingStates()
        self._local, self._exchanging = contextlib.ExitStack(), contextlib.ExitStack()
        self._model: weakref.ref[nn.Module] | None = None
        self._known: dict[tuple[Any, ...], Entry] = {}  # The keys are the arguments of `log` calls.
        self._loader: str | None = None
        self._batch: Any = None  # This is set only during an evaluation's batch.
        self._sized: tuple[Any, set[int]] | None = None  # This is the last batch, with its sizes.
        self._size: float | None = None  # This is set if that batch is alone in its step.
        self._step_weight: int | None = None  # It is 1 while a window of one batch runs.
        self._outside_batches: dict[Series, None] = {}  # These have values still to report.
        self._lists: _torchmetrics.Lists = {}
        self._due = 0.0

    def fork(self) -> "Metrics":
        return Metrics(shared_names=self._shared_names)

    def start_over(self) -> None:
        self._training, self._training_states = SeriesStore(self._shared_names), TrainingStates()

    def setup(self, trainer: tb.Trainer, model: nn.Module, stage: str) -> None:
        self._model = weakref.ref(model)
        self._store = self._training if stage == "fit" else SeriesStore(self._shared_names)
        self._known.clear()
        self._store.allocate_slots(trainer.device)
        self._compute_locally(trainer)
        if trainer.world_size > 1:
            self._exchanging.enter_context(_torchmetrics.exchanging(trainer.all_gather))
        if stage == "fit":
            self._training_states.restore()
            self._training_states.note(self._attached())

    def log_value(
        self,
        trainer: tb.Trainer,
        name: str,
        value: Any,
        on_step: bool | None,
        on_epoch: bool | None,
        reduce_fx: str,
        batch_size: int | None,
        prog_bar: bool,
        source: str | None,
    ) -> None:
        call = (source, name, on_step, on_epoch, reduce_fx, prog_bar)
        try:
            entry = self._known[call]
        except (KeyError, TypeError):
            self._log_uncached(trainer, call, value, batch_size)
            return
        # The weight comes first: nothing may raise between filling a slot and listing it.
        if batch_size is None:
            stale = entry[1] != (self._size if entry[0].on_epoch else self._step_weight)
        else:
            stale = type(batch_size) is not int or entry[1] != batch_size
        if stale:
            weight = self._weight(trainer, entry[0], batch_size)
            if weight != entry[1]:
                entry = entry[0], weight
                if source not in _STEP_HOOKS:
                    self._known[call] = entry
        store = self._store
        if type(value) is Tensor and not value.ndim:
            if value.is_cpu:
                value = value.item()
            elif value.device == store.device:
                if not store.free:
                    store.empty_slots()
                # The slot takes a copy, because the user may go on to write `loss += penalty`.
                store.free.pop()(value.data if value.requires_grad else value)
                store.entries.append(entry)
                store.values.append(None)
                return
        if type(value) is not float:
            if type(value) is not int:
                self._log_uncached(trainer, call, value, batch_size)
                return
            value = float(value)
        store.entries.append(entry)
        store.values.append(value)

    def _log_uncached(
        self, trainer: tb.Trainer, call: tuple[Any, ...], value: Any, batch_size: int | None
    ) -> None:
        source, name, on_step, on_epoch, reduce_fx, prog_bar = call
        if not isinstance(name, str) or not name:
            raise tb.ConfigurationError(f"A metric's name is a string, but `log` got {name!r:.40}.")
        scope = trainer.stage or "script"
        training = scope == "train" and (trainer.window is not None or source in _STEP_HOOKS)
        if on_step is None:
            on_step = training or on_epoch is False
        on_epoch = not (training and on_step) if on_epoch is None else on_epoch
        full_name = name if self._loader is None else f"{self._loader}/{name}"
        for key, item in leaves(full_name, value):
            settings = (bool(on_step), bool(on_epoch), reduce_fx, bool(prog_bar))
            series = Series(scope, source, key, *settings, _torchmetrics.is_metric(item))
            if (array := array_in(key, item)) is not None:
                parts = self._log_array(trainer, series, array, batch_size)
                if not training and self._batch is None:
                    self._outside_batches |= dict.fromkeys(parts)
                continue
            series = self._store.find(series)
            self._store.add(series, item, self._weight(trainer, series, batch_size))
            if not training and self._batch is None:
                self._outside_batches[series] = None
            elif item is value and not series.is_metric:
                # NaN equals no batch size, so the next call works out its weight again.
                self._known[call] = series, math.nan
                if isinstance(item, Tensor):
                    self._store.allocate_slots(item.device)
        if trainer.stage is None:
            self._end_scope(trainer, scope, self._store.of(scope))
            self._store.reset(scope)

    def _log_array(
        self, trainer: tb.Trainer, wanted: Series, array: Tensor, batch_size: int | None
    ) -> list[Series]:
        weight, window = self._weight(trainer, wanted, batch_size), trainer.window
        is_new = (wanted.scope, wanted.source, wanted.name) not in self._store.shapes
        batch = window.batches[window.evaluating] if window and window.batches else self._batch
        if is_new and batch_size is None and batch is not None and sizes_in(batch) == {len(array)}:
            warnings.warn(
                f"The metric {wanted.name!r} has the shape {tuple(array.shape)}, and the batch has "
                f"{len(array)} rows. If it has a value for each sample, reduce it first, for "
                "example with `.mean()`. If it has one for each class, pass `batch_size=`.",
                stacklevel=2,
            )
        parts = self._store.find_elements(wanted, array.shape)
        self._store.add_elements(parts, array, weight)
        return parts

    def _weight(self, trainer: tb.Trainer, series: Series, batch_size: int | None) -> float:
        if batch_size is not None:
            return checked_size(series.name, batch_size)
        window, batch = trainer.window, self._batch
        needed = series.needs_size and series.on_epoch
        # A window that may yet be cut into passes has `fetched`.
        alone = window is None or (len(window.batches) == 1 and not window.fetched)
        if window is not None:
            if len(window.batches) < (1 if needed else 2):
                self._step_weight = 1 if alone else None
                return 1
            batch = window.batches[window.evaluating]
        elif batch is None:
            return 1
        # This is a fast path for the usual step: one batch of inputs and targets.
        if alone and type(batch) in (list, tuple) and len(batch) == 2:
            x, y = batch
            tensors = type(x) is type(y) is Tensor and x.ndim and y.ndim
            if tensors and (rows := x.shape[0]) == y.shape[0]:
                self._size = rows
                return float(rows)
        if self._sized is None or self._sized[0] is not batch:
            self._sized = batch, sizes_in(batch)
        sizes = self._sized[1]
        if len(sizes) != 1:
            if needed:
                raise unknown_size(series.name, sizes)
            return 1
        (size,) = sizes
        if alone:
            self._size = size
        return size

    def step_done(self, trainer: tb.Trainer) -> None:
        self._sized = self._size = self._step_weight = None
        if (store := self._store).entries or store.step_values:
            at = trainer.progress
            store.steps.append((store.entries, (trainer.stage, at.epoch, at.step)))
            store.entries = []
            if len(store.steps) >= _REPORT_STEPS or time.monotonic() >= self._due:
                self._report(trainer, wait=False)
        elif store.under_way:
            self._report(trainer, wait=False)

    def flush_metrics(self, trainer: tb.Trainer, metrics: dict[str, float]) -> None:
        self._report(trainer)
        metrics.update({s.step_key: value for s, (value, _) in self._store.step_values.items()})
        if self._outside_batches and trainer.world_size == 1:
            metrics.update(epoch_values(list(self._outside_batches)))

    @tb.hookimpl(wrapper=True)
    def epoch_end(self, trainer: tb.Trainer) -> Wrapper:
        result = yield from self._report_around(trainer, "train", "epoch")
        self._store.reset("train")
        return result

    @tb.hookimpl(wrapper=True)
    def fit_end(self, trainer: tb.Trainer) -> Wrapper:
        return (yield from self._report_around(trainer, "train", "partial"))

    @tb.hookimpl(wrapper=True)
    def evaluation_end(self, trainer: tb.Trainer, stage: str) -> Wrapper:
        self._switch_loader(None)
        if self._store is self._training:
            self._training_states.restore(unused_only=True)  # The hook may read training's states.
        return (yield from self._report_around(trainer, stage, "epoch"))

    @contextlib.contextmanager
    def evaluation_context(self, trainer: tb.Trainer) -> Generator[None, None, None]:
        """Give the evaluation fresh series, and fresh states in objects that training uses too."""
        if (store := self._store).entries or store.step_values:  # These values are from training.
            at = trainer.progress
            store.steps.append((store.entries, ("train", at.epoch, at.step)))
            store.entries = []
        self.step_done(trainer)
        self._known.clear()
        outside_batches, self._outside_batches = self._outside_batches, {}
        if self._store is self._training:
            updated = self._training_states.updated(self._attached())
            self._training_states.save_and_reset([*self._in_training(), *updated])
        undo = self.before_attempt()
        try:
            yield
        except Exception:
            undo()  # An evaluation that is cut short runs again, and must not count twice.
            raise
        finally:
            self.step_done(trainer)
            self._loader = self._batch = None
            self._outside_batches = outside_batches
            self._known.clear()
            self._store.reset(trainer.stage)
            if self._store is self._training:
                self._training_states.restore()
                self._training_states.note(self._attached())

    @tb.hookimpl(wrapper=True)
    def eval_batch_start(self, batch: Any, loader_name: str | None) -> Wrapper:
        self._switch_loader(loader_name)
        self._batch = () if batch is None else batch
        return (yield)

    @tb.hookimpl(wrapper=True)
    def eval_batch_end(self, trainer: tb.Trainer) -> Wrapper:
        result = yield
        self._batch = None
        self.step_done(trainer)
        return result

    def before_attempt(self) -> Callable[[], None]:
        stores = (self._training, self._store)
        logged = [m for s in stores for scope in s.logged_metrics.values() for m in scope.values()]
        distinct = {id(metric): metric for metric in (*self._attached().values(), *logged)}
        return _torchmetrics.remember(list(distinct.values()), self._lists)

    @tb.hookimpl(wrapper=True)
    def teardown(self, trainer: tb.Trainer) -> Wrapper:
        """Report before the loggers close."""
        self._local.close()
        self._exchanging.close()
        self._lists.clear()
        self.step_done(trainer)
        self._report(trainer)
        self._known.clear()
        if self._store is self._training:  # An unfinished epoch must not affect another run.
            self._training_states.save_and_reset(self._in_training())
        return (yield)

    def state_dict(self) -> dict[str, Any]:
        attached = self._attached()
        with self._training_states.restored():
            states = {
                path: _torchmetrics.on_host(_torchmetrics.snapshot(m))
                for path, m in attached.items()
            }
            return {"series": _serialization.dump(self._training, attached), "objects": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._model is not None and (model := self._model()) is not None:
            _torchmetrics.resize_trackers(model, state["objects"])
        attached = self._attached()
        self._training_states.restore()
        _serialization.load(self._training, state["series"], attached)
        self._known.clear()
        self._outside_batches.clear()
        for path, metric in attached.items():
            if path in state["objects"]:
                _torchmetrics.restore(metric, state["objects"][path])

    def _compute_locally(self, trainer: tb.Trainer) -> None:
        """Ranks run different numbers of batches, so a `compute()` in a step must not wait."""
        if trainer.world_size > 1:
            metrics = [m for m in self._attached().values() if not m.dist_sync_on_step]
            self._local.enter_context(_torchmetrics.local(metrics))

    def _in_training(self) -> list[Any]:
        return list(self._training.logged_metrics.get("train", {}).values())

    def _attached(self) -> dict[str, Any]:
        model = None if self._model is None else self._model()
        return {} if model is None else _torchmetrics.metrics_in(model)

    def _switch_loader(self, name: str | None) -> None:
        """Set aside what the last loader gave, so that one object can serve every loader."""
        if name == self._loader:
            return
        if self._loader is not None:
            done = [
                series
                for series in self._store.of(None)
                if series.scope != "train" and series.metric is not None and not series.set_aside
            ]
            for series in done:
                series.set_aside = _torchmetrics.snapshot(series.metric)
            for series in done if name is not None else ():
                series.metric.reset()
        self._loader = name
        self._known.clear()

    def _report(self, trainer: tb.Trainer, *, wait: bool = True) -> None:
        store = self._store
        if store.steps or store.entries or store.waiting_arrays:
            traits = (listener.traits for listener in trainer.listeners("metrics_ready"))
            every_row = not all(each.latest_metrics_only for each in traits)
            if wait:
                store.read_pending(every_row=every_row)
            if wait or store.read_without_waiting(every_row=every_row):
                self._due = time.monotonic() + _REPORT_SECONDS
            else:
                self._due = 0.0  # The next step looks whether the values have arrived.
        if store.rows:
            rows, store.rows = store.rows, []
            for row in rows if store.higher_is_better else ():
                row["higher_is_better"] = store.higher_is_better
            trainer.hook.metrics_ready(rows)

    def _report_around(self, trainer: tb.Trainer, stage: str, scope: str) -> Wrapper:
        """Report the epoch before the hook's listeners run, and what they logged after them."""
        outside_batches = self._outside_batches
        self._end_scope(trainer, scope, self._store.of(stage))
        outside_batches.clear()
        self._local.close()  # Every rank is here, so a `compute()` in this hook may span them.
        if trainer.world_size > 1:  # One that had no batch would give its last result, alone.
            _torchmetrics.forget_results(self._attached().values())
        result = yield
        self._compute_locally(trainer)
        self._end_scope(trainer, scope, list(outside_batches))
        outside_batches.clear()
        return result

    def _end_scope(self, trainer: tb.Trainer, scope: str, series: Sequence[Series]) -> None:
        self.step_done(trainer)
        self._store.read_pending()
        gather = trainer.all_gather if trainer.world_size > 1 else None
        values = epoch_values(series, gather, self._store.higher_is_better)
        if values:
            wanted = {s.epoch_key for s in series if s.prog_bar}
            shown = [k for k in values if k in wanted or k.rpartition("/")[0] in wanted]
            place = trainer.stage, trainer.progress.epoch, trainer.progress.step
            self._store.rows.append(
                row_at(place, "epoch" if scope == "script" else scope, values, shown)
            )
        self._report(trainer)
