"""The `metrics` plugin: from `log` calls to `trainer.metrics` and `metrics_ready`."""

import contextlib
import functools
import math
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

import trainbus as tb
from trainbus_metrics import _objects, _storage
from trainbus_metrics._ledger import Entry, Ledger, row_at
from trainbus_metrics._parking import Parking
from trainbus_metrics._series import Series, leaves
from trainbus_metrics._sizes import checked_size, sizes_in, unknown_size
from trainbus_metrics._totals import epoch_values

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
    state_optional = True
    state_per_rank = True

    def __init__(self, *, shared_names: bool = False) -> None:
        self._new_ledger = functools.partial(Ledger, shared_names=shared_names)
        self._shared_names = shared_names
        self._training = self._ledger = self._new_ledger()
        self._parking = Parking()
        self._local = contextlib.ExitStack()
        self._model: nn.Module | None = None
        self._known: dict[tuple[Any, ...], Entry] = {}  # by the arguments of the `log` call
        self._loader: str | None = None
        self._batch: Any = None  # of an evaluation
        self._sized: tuple[Any, set[int]] | None = None  # the last batch that was measured
        self._size: float | None = None  # that batch's size, if it is the step's only batch
        self._occasional: dict[Series, None] = {}  # logged outside any batch, and not reported
        self._due = 0.0

    def fork(self) -> "Metrics":
        return Metrics(shared_names=self._shared_names)

    def start_over(self) -> None:
        self._training, self._parking = self._new_ledger(), Parking()

    def setup(self, trainer: tb.Trainer, model: nn.Module, stage: str) -> None:
        self._model = model
        self._ledger = self._training if stage == "fit" else self._new_ledger()
        self._known.clear()
        self._go_local(trainer)
        if stage == "fit":
            self._parking.give_back()
            self._parking.note(self._attached())

    def log_value(
        self,
        name: str,
        value: Any,
        on_step: bool | None,
        on_epoch: bool | None,
        reduce_fx: str,
        batch_size: int | None,
        prog_bar: bool,
        source: str | None,
        trainer: tb.Trainer,  # in the hook's own order, which lets the core call this directly
    ) -> None:
        call = (source, name, on_step, on_epoch, reduce_fx, prog_bar)
        try:
            entry = self._known[call]
        except (KeyError, TypeError):
            self._log_slowly(trainer, call, value, batch_size)
            return
        # The weight comes first: nothing may raise between filling a slot and listing it.
        if entry[1] != self._size or batch_size is not None:
            weight = self._weight(trainer, entry[0], batch_size)
            if weight != entry[1]:
                entry = entry[0], weight
                if source not in _STEP_HOOKS:
                    self._known[call] = entry
        ledger = self._ledger
        if (
            type(value) is Tensor
            and not value.ndim
            and (value.is_cpu if ledger.on_cpu else value.device == ledger.device)
        ):
            if not ledger.free:
                ledger.empty_slots()
            # A copy, because the user may go on to write `loss += penalty`.
            ledger.free.pop()(value.data if value.requires_grad else value)
            value = None
        elif type(value) is not float:
            self._log_slowly(trainer, call, value, batch_size)
            return
        ledger.entries.append(entry)
        ledger.values.append(value)

    def _log_slowly(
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
            options = (bool(on_step), bool(on_epoch), reduce_fx, bool(prog_bar))
            series = self._ledger.find(
                Series(scope, source, key, *options, _objects.is_metric(item))
            )
            self._ledger.add(series, item, self._weight(trainer, series, batch_size))
            if not training and self._batch is None:
                self._occasional[series] = None
            elif item is value and not series.is_metric:
                # After the window the weight is 1, so there NaN has it looked up each time.
                self._known[call] = series, math.nan
                if isinstance(item, Tensor):
                    self._ledger.make_room(item.device)
        if trainer.stage is None:
            self._end_scope(trainer, scope, self._ledger.of(scope))
            self._ledger.reset(scope)

    def _weight(self, trainer: tb.Trainer, series: Series, batch_size: int | None) -> float:
        if batch_size is not None:
            return checked_size(series.name, batch_size)
        window, batch = trainer.window, self._batch
        needed = series.needs_size and series.on_epoch
        if window is not None:
            if len(window.batches) < (1 if needed else 2):
                return 1
            batch = window.batches[trainer.progress.batch_idx - window.first_batch_idx]
            # The usual inputs and targets, alone in their step, quickly.
            if len(window.batches) == 1 and type(batch) in (list, tuple) and len(batch) == 2:
                x, y = batch
                tensors = type(x) is type(y) is Tensor and x.ndim and y.ndim
                if tensors and (rows := x.shape[0]) == y.shape[0]:
                    self._size = rows
                    return float(rows)
        elif batch is None:
            return 1
        if self._sized is None or self._sized[0] is not batch:
            self._sized = batch, sizes_in(batch)
        sizes = self._sized[1]
        if len(sizes) != 1 and needed:
            raise unknown_size(series.name, sizes)
        if len(sizes) != 1:
            return 1
        (size,) = sizes
        if window is None or len(window.batches) == 1:
            self._size = size
        return size

    def step_done(self, trainer: tb.Trainer) -> None:
        self._sized = self._size = None
        if (ledger := self._ledger).entries or ledger.open:
            at = trainer.progress
            ledger.steps.append((ledger.entries, (trainer.stage, at.epoch, at.step)))
            ledger.entries = []
            if len(ledger.steps) >= _REPORT_STEPS or time.monotonic() >= self._due:
                self._report(trainer)

    def flush_metrics(self, trainer: tb.Trainer, metrics: dict[str, float]) -> None:
        self._report(trainer)
        metrics.update({series.step_key: value for series, (value, _) in self._ledger.open.items()})
        if self._occasional and trainer.world_size == 1:
            metrics.update(epoch_values(list(self._occasional)))

    @tb.hookimpl(wrapper=True)
    def epoch_end(self, trainer: tb.Trainer) -> Wrapper:
        result = yield from self._closing(trainer, "train", "epoch")
        self._ledger.reset("train")
        return result

    @tb.hookimpl(wrapper=True)
    def fit_end(self, trainer: tb.Trainer) -> Wrapper:
        return (yield from self._closing(trainer, "train", "partial"))

    @tb.hookimpl(wrapper=True)
    def evaluation_end(self, trainer: tb.Trainer, stage: str) -> Wrapper:
        self._switch_loader(None)
        if self._ledger is self._training:
            self._parking.give_back(unused_only=True)  # the hook may want to read training's
        return (yield from self._closing(trainer, stage, "epoch"))

    @contextlib.contextmanager
    def evaluation_context(self, trainer: tb.Trainer) -> Generator[None, None, None]:
        """Give the evaluation fresh series, and fresh states in objects that training uses too."""
        if (ledger := self._ledger).entries or ledger.open:  # training's
            ledger.steps.append(
                (ledger.entries, ("train", trainer.progress.epoch, trainer.progress.step))
            )
            ledger.entries = []
        self.step_done(trainer)
        self._known.clear()
        occasional, self._occasional = self._occasional, {}
        if self._ledger is self._training:
            self._parking.park([*self._in_training(), *self._parking.updated(self._attached())])
        try:
            yield
        finally:
            self.step_done(trainer)
            self._loader = self._batch = None
            self._occasional = occasional
            self._known.clear()
            self._ledger.reset(trainer.stage)
            if self._ledger is self._training:
                self._parking.give_back()
                self._parking.note(self._attached())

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

    @tb.hookimpl(wrapper=True)
    def replay_closure(self) -> Wrapper:
        with _objects.preserved([*self._attached().values(), *self._in_training()]):
            return (yield)

    @tb.hookimpl(wrapper=True)
    def stand_in(self) -> Wrapper:
        logged = [m for scope in self._ledger.logged_metrics.values() for m in scope.values()]
        with _objects.preserved([*self._attached().values(), *logged]):
            return (yield)

    @tb.hookimpl(wrapper=True)
    def teardown(self, trainer: tb.Trainer) -> Wrapper:
        """Report before the loggers close."""
        self._local.close()
        self.step_done(trainer)
        self._report(trainer)
        self._known.clear()
        if self._ledger is self._training:  # an unfinished epoch must not leak into another run
            self._parking.park(self._in_training())
        return (yield)

    def state_dict(self) -> dict[str, Any]:
        attached = self._attached()
        with self._parking.lent():
            states = {path: _objects.on_host(_objects.snapshot(m)) for path, m in attached.items()}
            return {"series": _storage.dump(self._training, attached), "objects": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        attached = self._attached()
        self._parking.give_back()
        _storage.load(self._training, state["series"], attached)
        self._known.clear()
        self._occasional.clear()
        for path, metric in attached.items():
            if path in state["objects"]:
                _objects.restore(metric, state["objects"][path])

    def _go_local(self, trainer: tb.Trainer) -> None:
        """Ranks run different numbers of batches, so a `compute()` in a step must not wait."""
        if trainer.world_size > 1:
            metrics = [m for m in self._attached().values() if not m.dist_sync_on_step]
            self._local.enter_context(_objects.local(metrics))

    def _in_training(self) -> list[Any]:
        return list(self._training.logged_metrics.get("train", {}).values())

    def _attached(self) -> dict[str, Any]:
        return {} if self._model is None else _objects.metrics_in(self._model)

    def _switch_loader(self, name: str | None) -> None:
        """Set aside what the last loader gave, so that one object can serve every loader."""
        if name == self._loader:
            return
        if self._loader is not None:
            done = [
                series
                for series in self._ledger.of(None)
                if series.scope != "train" and series.metric is not None and not series.set_aside
            ]
            for series in done:
                series.set_aside = _objects.snapshot(series.metric)
            for series in done if name is not None else ():
                series.metric.reset()
        self._loader = name
        self._known.clear()

    def _report(self, trainer: tb.Trainer) -> None:
        ledger = self._ledger
        if ledger.steps or ledger.entries:
            ledger.settle(every_row=_wants_every_row(trainer))
            self._due = time.monotonic() + _REPORT_SECONDS
        if ledger.rows:
            rows, ledger.rows = ledger.rows, []
            trainer.hook.metrics_ready(rows)

    def _closing(self, trainer: tb.Trainer, stage: str, scope: str) -> Wrapper:
        """Report the epoch before the hook's listeners run, and what they logged after them."""
        occasional = self._occasional
        self._end_scope(trainer, scope, self._ledger.of(stage))
        occasional.clear()
        self._local.close()  # every rank is here, so a `compute()` in this hook may span them
        result = yield
        self._go_local(trainer)
        self._end_scope(trainer, scope, list(occasional))
        occasional.clear()
        return result

    def _end_scope(self, trainer: tb.Trainer, scope: str, series: Sequence[Series]) -> None:
        self.step_done(trainer)
        self._ledger.settle()
        values = epoch_values(series, trainer.all_gather if trainer.world_size > 1 else None)
        if values:
            wanted = tuple(s.epoch_key for s in series if s.prog_bar)
            shown = [k for k in values if k in wanted or k.rpartition("/")[0] in wanted]
            place = trainer.stage, trainer.progress.epoch, trainer.progress.step
            self._ledger.rows.append(
                row_at(place, "epoch" if scope == "script" else scope, values, shown)
            )
        self._report(trainer)


def _wants_every_row(trainer: tb.Trainer) -> bool:
    plugins = trainer.plugins
    return not all(
        link.plugin == "core" or getattr(plugins.get(link.plugin), "latest_metrics_only", False)
        for link in trainer.listeners("metrics_ready")
    )
