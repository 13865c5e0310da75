"""The trainbus trainer of one run, with the plugins that the flags and the module call for."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

import trainbus as tb
from trainbus_lightning import _checkpoints, _transfer, _updates
from trainbus_lightning._callbacks import of_kind
from trainbus_lightning._counters import Counters
from trainbus_lightning._evaluation import Evaluation
from trainbus_lightning._library import plugin_named, unsupported
from trainbus_lightning._log import HeldLogs
from trainbus_lightning._metric_store import MetricStore
from trainbus_lightning._session import Session
from trainbus_lightning._training import Training

_LIGHTNING_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
# A `.ckpt` file would hold only rank 0's shard of what these spread over the ranks.
_SHARDING = frozenset({"zero", "fsdp", "deepspeed"})


class EngineTracker:
    """Points the session at the trainer that is running, which may be a fork of the run's own."""

    name = "lightning"
    before = ("metrics", Training.name, Evaluation.name)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._undo: list[contextlib.ExitStack] = []
        self._parameters: set[int] = set()

    def setup(self, trainer: tb.Trainer, model: nn.Module, stage: str) -> None:
        session, undo = self._session, contextlib.ExitStack()
        self._undo.append(undo)
        undo.callback(setattr, session, "engine", session.engine)
        session.engine = trainer
        self._parameters = set(map(id, model.parameters()))
        if stage == "fit" and trainer.is_fork:
            undo.enter_context(_sweeping(session))
        elif stage == "fit" and session.trainer.max_epochs == -1:
            trainer.max_epochs = None  # The limit was only set because trainbus requires one.

    def prepare_loader(self, trainer: tb.Trainer, model: nn.Module) -> None:
        """Check the model and restore the plugins, now that all of them have prepared it."""
        if self._session.fitting and not self._parameters <= set(map(id, model.parameters())):
            raise unsupported(
                "A plugin that replaces the model's parameters", "Take it out of `plugins=`."
            )
        if not trainer.is_fork:
            _checkpoints.restore_plugins(self._session)

    def metrics_ready(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._session.metrics.add_epoch_values(rows, self._session.engine)

    @tb.hookimpl(wrapper=True)
    def teardown(self) -> Any:
        try:
            return (yield)
        finally:
            if self._undo:
                self._undo.pop().close()


@contextlib.contextmanager
def _sweeping(session: Session) -> Iterator[None]:
    """Train without callbacks, loggers, schedulers or limits, and then restore the counters."""
    trainer = session.trainer
    dummies = [session.library.get("loggers.logger.DummyLogger")()] if trainer.loggers else []
    changes: list[tuple[object, dict[str, Any]]] = [
        (trainer, {"callbacks": [], "loggers": dummies, "should_stop": False}),
        (session, {"counters": Counters(), "metrics": MetricStore(session.engine.device)}),
        (session, {"optimizers": session.optimizers, "epoch_aborted": False, "sweeping": True}),
        (trainer, {"accumulate_grad_batches": trainer.accumulate_grad_batches}),
    ]
    with contextlib.ExitStack() as undo:
        undo.callback(session.calls.clear_cache)
        for owner, values in changes:
            undo.callback(vars(owner).update, {name: vars(owner)[name] for name in values})
            vars(owner).update(values)
        session.sources["train"].close()
        session.calls.clear_cache()
        yield


def build(session: Session) -> tb.Trainer:
    """Return a trainer for the session's module. Without a module, this checks the plugins."""
    given, module = session.plugins, session.module
    if others := [p for p in given if type(p).__module__.startswith(_LIGHTNING_PACKAGES)]:
        raise unsupported(
            f"Lightning's plugin {type(others[0]).__name__}", "`plugins=` takes trainbus's."
        )
    names = {p if isinstance(p, str) else getattr(p, "name", None) for p in given}
    if sharding := _SHARDING.intersection(names):
        raise unsupported(
            f"The plugin {min(sharding)!r}",
            'Use strategy="ddp", or port the module to `trainbus.Module`.',
        )
    asked = {"precision": session.precision.plugin, "ddp": session.hardware.ddp}
    for name, flag in (("precision", "`precision`"), ("ddp", "`strategy` or `devices`")):
        if name in names and asked[name] is not None:
            raise tb.ConfigurationError(f"{flag} adds the plugin {name!r}, and so does `plugins=`.")
    plugins: list[object] = []
    if module is not None:
        plugins += [EngineTracker(session), Evaluation(session)]
        plugins += [Training(session), *_updates.plugins(session)] if session.fitting else []
        plugins += [_transfer.Transfer(session)] if _transfer.is_needed(session) else []
        plugins += [HeldLogs()] if "compile" in names else []
    if "metrics" not in names:
        plugins.append(plugin_named("metrics")(shared_names=True))
    if "optim" not in names:
        # Lightning does not stop at a loss that is not finite.
        plugins.append(plugin_named("optim")(check_finite=False))
    plugins += [] if session.precision.plugin is None else [session.precision.plugin]
    own_bar = of_kind(session.trainer.callbacks, "ProgressBar")
    quiet = (own_bar or not session.progress_bar) and "progress" not in names and _has_progress()
    return tb.Trainer(
        [*plugins, *session.hardware.plugins(module), *given],
        fast_dev_run=session.trainer.fast_dev_run,
        device=session.hardware.device,
        disable=["progress"] if quiet else [],
    )


def _has_progress() -> bool:
    try:
        plugin_named("progress")
    except tb.ConfigurationError:
        return False
    return True
