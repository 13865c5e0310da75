"""`self.log` and the loggers. Lightning's `log` checks a call once, and repeats bypass it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

import trainbus as tb
from trainbus_lightning._bridge._counters import COMPLETED
from trainbus_lightning._bridge._hook_caller import RUNNING_HOOK
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._library import overrides
from trainbus_lightning._logs._metric_store import Label, Series
from trainbus_lightning._session import Session

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}


def loader_name(index: int) -> str:
    return f"dataloader_idx_{index}"


def write_to_loggers(
    session: Session, metrics: Mapping[str, Any] | None = None, step: int | None = None
) -> None:
    """Hand `metrics`, by default the present values, to the loggers."""
    loggers, counters = session.trainer.loggers, session.counters
    if not loggers or not (row := session.metrics.row() if metrics is None else dict(metrics)):
        return
    if step is None and "step" in row:
        step = int(row.pop("step"))
    elif step is None:
        step = counters.windows
        row.setdefault("epoch", counters.epoch)
    for logger in loggers:
        logger.log_metrics(metrics=row, step=step)
        logger.save()


def log_from_callback(
    session: Session, metrics: Mapping[str, Any], step: int | None = None
) -> None:
    """Be `_logger_connector.log_metrics`, through which ThroughputMonitor logs."""
    if session.trainer.loggers:
        session.metrics.read().logged.update(metrics)
        to_numbers = session.library.fabric("utilities.apply_func.convert_tensors_to_scalars")
        write_to_loggers(session, to_numbers(metrics), step)


@attrs.define(eq=False)
class Results:
    """This is `trainer._results`, where `LightningModule.log` puts a value that it has checked."""

    _session: Session

    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        for option in ("enable_graph", "sync_dist_group"):
            if options[option]:
                raise unsupported(f"`self.log({name!r}, {option}=...)`", "Leave it out.")
        metrics = self._session.metrics
        if metrics.scope is None:
            raise refusal(
                f"`{hook}` logs {name!r} while no loop is running. Log it in a later hook."
            )
        wanted = self._describe(hook, name, value, options)
        index = metrics.loader if options["add_dataloader_idx"] else None
        series = metrics.scope.series.setdefault((hook, name, index), wanted)
        if _options(series) != _options(wanted):
            raise refusal(
                f"`{hook}` logs {name!r} twice with different options, or for several loaders "
                "with add_dataloader_idx=False. Use two names."
            )
        if series.epoch is not None:
            prefix = "" if metrics.loader is None else f"{loader_name(metrics.loader)}/"
            metrics.scope.labels[prefix + series.name_for("_epoch")] = series.epoch
        metrics.last_checked, series.metric = series, wanted.metric
        if series.metric is None:
            self.add(series, _number(value), options["batch_size"])
        else:
            self.add_metric(series)

    def add(self, series: Series, value: Any, batch_size: int | None, side: str = "") -> None:
        """Send a value on trainbus's route, where a plugin may delay, weigh or drop it."""
        session = self._session
        metrics, engine = session.progress.metrics, session.engine
        if batch_size is None and (series.needs_batch_size or metrics.cut):
            batch_size = metrics.batch_size or self._batch_size()
        name = series.name_for(side) if side else series.name
        metrics.sent[series.hook, name] = series
        on_step = series.step is not None and side != "_epoch"
        on_epoch = series.epoch is not None and side != "_step"
        options = name, value, on_step, on_epoch, series.reduce_fx, batch_size, series.prog_bar
        if session.run.repeats_closure and engine.updates.replaying:
            engine.hook.log_value(*options, series.hook)  # Lightning counts each repeat.
            return
        state = engine.run_state
        outer, state.current_hook = state.current_hook, series.hook
        try:
            engine.updates.logs.log(*options)
        finally:
            state.current_hook = outer

    def add_metric(self, series: Series) -> None:
        if series.epoch is not None:
            self.add(series, series.metric, None, "_epoch")
        # A metric that was only updated has no value for the step, and Lightning allows that.
        if series.step is not None and (cached := series.metric._forward_cache) is not None:  # noqa: SLF001
            if not isinstance(cached, Tensor) or cached.numel() != 1:
                raise refusal(
                    f"The metric {series.name!r} gives {cached!r:.80}. It must give one number."
                )
            self.add(series, _number(cached), None, "_step")

    def _describe(self, hook: str, name: str, value: Any, options: dict[str, Any]) -> Series:
        on_step, on_epoch, given = options["on_step"], options["on_epoch"], options["reduce_fx"]
        if not (on_step or on_epoch):
            raise refusal(
                f"Logging {name!r} with on_step=False and on_epoch=False is not useful, because "
                "the value would be dropped. Set one of the two."
            )
        own = given in (torch.mean, torch.sum, torch.min, torch.max, sum, min, max)
        if not (reduce_fx := _REDUCTIONS.get(given.__name__ if own else str(given).lower())):
            raise unsupported(
                f"`self.log({name!r}, reduce_fx={given!r})`", "Use mean, sum, min or max."
            )
        loader = self._session.metrics.loader
        suffix = "" if loader is None else f"/{loader_name(loader)}" * options["add_dataloader_idx"]
        plain = isinstance(value, Tensor)
        wide = plain and value.dtype == torch.float64
        dtype = torch.float64 if wide else torch.float32
        where = bool(options["logger"]), bool(options["prog_bar"]), loader, dtype
        step, epoch = (
            Label(name + suffix, name + side * (on_step and on_epoch) + suffix, *where)
            for side in ("_step", "_epoch")
        )
        series = Series(hook, name, step if on_step else None, epoch if on_epoch else None)
        series.prog_bar, series.metric = bool(options["prog_bar"]), None if plain else value
        if plain:
            series.reduce_fx, series.needs_batch_size = reduce_fx, on_epoch and reduce_fx == "mean"
            series.sync = bool(on_step and options["sync_dist"] and not options["rank_zero_only"])
        return series

    def _batch_size(self) -> int:
        metrics = self._session.metrics
        if (batch := metrics.batch) is None:
            return 1
        tensors = type(batch) in (list, tuple) and all(type(t) is Tensor and t.ndim for t in batch)
        if tensors and len(sizes := {tensor.shape[0] for tensor in batch}) == 1:
            size: int = sizes.pop()
        else:
            size = self._session.library.get("utilities.data.extract_batch_size")(batch)
        metrics.batch_size = size
        return size


def _number(value: Tensor) -> float | Tensor:
    """Return a copy of the value, without waiting for an accelerator."""
    return float(value.item()) if value.is_cpu else value.detach().reshape(()).clone()


def _options(series: Series) -> tuple[object, ...]:
    labels = [x and attrs.evolve(x, dtype=torch.float32) for x in (series.step, series.epoch)]
    return *labels, series.reduce_fx, series.sync, series.metric is None


class _CachedLog:
    """Shadows the module's `log` during a run."""

    def __init__(self, session: Session) -> None:
        self._session, self._module, self._state = session, session.module, vars(session.module)
        self._results = Results(session)

    def __call__(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        call = (
            self._state[RUNNING_HOOK], name, prog_bar, logger, on_step, on_epoch, reduce_fx,
            enable_graph, sync_dist, sync_dist_group, add_dataloader_idx, rank_zero_only,
        )  # fmt: skip
        metrics, results = self._session.progress.metrics, self._results
        if (series := metrics.checked_calls.get(call)) is not None:
            if series.metric is not None:
                if value is series.metric:
                    return results.add_metric(series)
            elif type(value) is Tensor and not value.ndim:
                return results.add(series, _number(value), batch_size)
            elif type(value) is float or type(value) is int:
                return results.add(series, float(value), batch_size)
        metrics.last_checked = None
        checked = (*call[2:-1], batch_size, metric_attribute, rank_zero_only)
        type(self._module).log(self._module, name, value, *checked)
        if metrics.last_checked is not None:
            metrics.checked_calls[call] = metrics.last_checked
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the module that is made during the run gets the ordinary `log`.
        return functools.partial, (type(self._module).log, self._module)


class _CompiledLog(_CachedLog):
    """Keeps the bookkeeping out of a compiled step, at a small cost to each call."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._held: list[tuple[Any, ...]] | None = None
        self._untraced = torch.compiler.disable(self._log_now)

    def __call__(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        # A torchmetrics object cannot wait, because its next call replaces its value.
        plain = isinstance(value, (Tensor, int, float))
        if plain and self._held is not None and torch.compiler.is_compiling():
            copy = value.detach().clone() if isinstance(value, Tensor) else value
            self._held.append((name, copy, arguments, options))
        else:
            self._untraced(name, value, arguments, options)

    def holding(self, hook: str, step: Callable[..., Any], *arguments: Any) -> Any:
        """Run a step while `log` only lists its calls, which torch can trace. Then log them."""
        self._held, outer = [], self._state[RUNNING_HOOK]
        try:
            result = step(*arguments)
            self._state[RUNNING_HOOK] = hook
            with self._session.precision.tensor_init_context():
                self._release()
            return result
        finally:
            self._held, self._state[RUNNING_HOOK] = None, outer

    def _log_now(self, name: str, value: Any, arguments: Any, options: Any) -> None:
        self._release()
        super().__call__(name, value, *arguments, **options)

    def _release(self) -> None:
        while self._held:
            name, value, arguments, options = self._held.pop(0)
            super().__call__(name, value, *arguments, **options)


class Collector:
    """This plugin fills the store with all that is logged, by the module or by another plugin."""

    name, after = "lightning-logs", ("compile",)

    def __init__(self, session: Session) -> None:
        self._session = session

    def log_value(self, name: str, value: Any, on_step: Any, batch_size: Any, source: Any) -> None:
        session, metrics = self._session, self._session.progress.metrics
        if (series := metrics.sent.get((source, name))) is None:
            in_step = session.engine.window is not None or source in ("window_end", "step_end")
            if on_step or (on_step is None and in_step and session.engine.stage == "train"):
                self._add_other(name, value, source)
            return
        series.unreduced = metrics.batch is None
        if value is series.metric:
            return
        if metrics.cut:
            value = metrics.with_other_passes(series, value, batch_size, session.engine.window)
        series.latest = value
        if series.sync and session.run.ranks_in_step and not session.run.cuts:
            series.latest = float(session.engine.reduce(float(value), series.reduce_fx))

    def _add_other(self, name: str, value: Any, source: str) -> None:
        """Keep another plugin's value for the step. Its epoch values come in `metrics_ready`."""
        session, value = self._session, getattr(value, "_forward_cache", value)
        if hasattr(value, "items"):
            for key, item in value.items():
                self._add_other(f"{name}/{key}", item, source)
        elif value is not None and (scope := session.metrics.scope) is not None:
            is_late = scope.training and session.counters.batch_phase == COMPLETED
            number = _number(torch.as_tensor(value))
            label = Label(name, name, not is_late, loader=session.metrics.loader)
            scope.series[source, name, None] = Series(source, name, label, None, latest=number)
            if is_late and session.run.logged_step is not None:  # The step's own row is written.
                write_to_loggers(session, {name: float(number)}, session.run.logged_step)

    def wrap_step(self, trainer: tb.Trainer, step: Callable[..., Any], name: str) -> Any:
        """Keep `self.log` from breaking the graph of `compile`."""
        log = vars(trainer.model).get("log") if "compile" in trainer.plugins else None
        return functools.partial(log.holding, name, step) if isinstance(log, _CompiledLog) else None

    def metrics_ready(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._session.metrics.add_epoch_values(rows, self._session.engine)


def sync_step_values(session: Session) -> None:
    """Ranks may cut their windows into different numbers of passes, so this comes after those."""
    assert session.metrics.scope is not None
    for series in session.metrics.scope.series.values():
        if series.sync and series.latest is not None and session.run.ranks_in_step:
            series.latest = float(session.engine.reduce(float(series.latest), series.reduce_fx))


@contextlib.contextmanager
def cached_log(session: Session, *, compiled: bool) -> Iterator[None]:
    module, state = session.module, vars(session.module)
    shadow = state.get("log")
    if isinstance(shadow, functools.partial) and shadow.func is type(module).log:
        del state["log"]
    # A `log` that the user overrides is not shadowed, so Lightning checks each of its calls.
    own = overrides(module, "log")
    if not own:
        state["log"] = (_CompiledLog if compiled else _CachedLog)(session)
    try:
        yield
    finally:
        if not own:
            state.pop("log", None)
        for callback in session.trainer.callbacks:
            callback.log, callback.log_dict = module.log, module.log_dict
