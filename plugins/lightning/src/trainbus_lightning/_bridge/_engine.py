"""The trainbus trainer of one run, with the plugins that the flags and the module call for."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
from torch import nn

import trainbus as tb
from trainbus_lightning._bridge import _profiling, _transfer, _updates
from trainbus_lightning._bridge._deepspeed import DeepSpeedFit
from trainbus_lightning._bridge._evaluation import Evaluation
from trainbus_lightning._bridge._training import Training
from trainbus_lightning._bridge._without_backward import WithoutBackward
from trainbus_lightning._checkpoints import _contents
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._flags._callbacks import of_kind
from trainbus_lightning._library import plugin_named
from trainbus_lightning._logs._log import Collector
from trainbus_lightning._logs._metric_store import MetricStore
from trainbus_lightning._session import Progress, Run, Session

# Only through `strategy=` does a `.ckpt` file get what these spread over the ranks.
_SHARDING = frozenset({"zero", "fsdp", "deepspeed"})
_RECORDED_FLAGS = (
    "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "precision",
    "val_check_interval", "check_val_every_n_epoch",
)  # fmt: skip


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
        session.engine, session.run.cuts = trainer, trainer.provider("cut_window") is not None
        self._parameters = set(map(id, model.parameters()))
        if stage == "fit" and trainer.is_fork:
            if not session.run.sweeping:
                undo.enter_context(trial_run(session))
        elif stage == "fit" and session.trainer.max_epochs == -1:
            trainer.max_epochs = None  # The limit was only set because trainbus requires one.

    def prepare_loader(self, trainer: tb.Trainer, model: nn.Module) -> None:
        """Check the model and restore the plugins, now that all of them have prepared it."""
        if self._session.fitting and not self._parameters <= set(map(id, model.parameters())):
            raise unsupported(
                "A plugin that replaces the model's parameters", "Take it out of `plugins=`."
            )
        if not trainer.is_fork:
            _contents.restore_plugins(self._session)

    @tb.hookimpl(optionalhook=True)
    def extra_hyperparameters(self) -> dict[str, Any]:
        """Tell a run's record what only Lightning's objects know."""
        trainer = self._session.trainer
        data = getattr(trainer.datamodule, "hparams", {})
        flags = {f"trainer.{name}": getattr(trainer, name) for name in _RECORDED_FLAGS}
        return flags | {f"data.{name}": value for name, value in data.items() if name[:1] != "_"}

    @tb.hookimpl(wrapper=True)
    def teardown(self) -> Any:
        try:
            return (yield)
        finally:
            if self._undo:
                self._undo.pop().close()


@contextlib.contextmanager
def changed(owner: object, values: Mapping[str, Any]) -> Iterator[None]:
    """Set these attributes for the length of the block."""
    before = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


@contextlib.contextmanager
def trial_run(session: Session) -> Iterator[None]:
    """Run without callbacks, loggers, schedulers or limits, and then restore the run's place."""
    trainer = session.trainer
    dummies = [session.library.get("loggers.logger.DummyLogger")()] if trainer.loggers else []
    of_trainer = {"callbacks": [], "loggers": dummies, "should_stop": False}
    of_trainer["accumulate_grad_batches"] = trainer.accumulate_grad_batches
    earlier, metrics = session.progress, MetricStore(session.engine.device)
    progress = Progress(metrics, earlier.optimizers, earlier.deepspeed)
    run = Run(sweeping=True, accumulation=session.run.accumulation, cuts=session.run.cuts)
    of_session = {"progress": progress, "run": run}
    with changed(trainer, of_trainer), changed(session, of_session):
        session.sources["train"].close()
        session.calls.clear_cache()
        try:
            yield
        finally:
            session.sources["train"].close()
            session.calls.clear_cache()


def scratch(session: Session) -> tb.Trainer:
    """Return a trainer for the sanity check, of which the run's own logs must see nothing."""
    if session.hardware.plugin != "deepspeed":
        return session.engine.fork()
    bare = attrs.evolve(session.settings, plugins=[], progress_bar=False)
    with changed(session, {"settings": bare}):  # DeepSpeed cannot be forked.
        return build(session, session.module)


def build(session: Session, module: Any) -> tb.Trainer:
    """Return a trainer for the session's module. With None for it, this checks the plugins."""
    given = session.plugins
    names = {p if isinstance(p, str) else getattr(p, "name", None) for p in given}
    if sharding := _SHARDING.intersection(names):
        raise unsupported(
            f"The plugin {min(sharding)!r} in `plugins=`",
            'Use strategy="fsdp" or "deepspeed", or port the module to `trainbus.Module`.',
        )
    asked = {"precision": session.precision.plugin, "ddp": session.hardware.plugin}
    for name, flag in (("precision", "`precision`"), ("ddp", "`strategy` or `devices`")):
        if name in names and asked[name] is not None:
            raise refusal(f"{flag} adds the plugin {name!r}, and so does `plugins=`.")
    plugins: list[object] = []
    if module is not None:
        plugins += [EngineTracker(session), Collector(session), Evaluation(session)]
        plugins += _training_plugins(session) if session.fitting else []
        plugins += [_profiling.Profiling(session.trainer)] * _profiling.is_on(session.trainer)
        plugins += [_transfer.Transfer(session)] if _transfer.is_needed(session) else []
    if "metrics" not in names:
        plugins.append(plugin_named("metrics")(shared_names=True))
    if "optim" not in names:
        # Lightning does not stop at a loss that is not finite.
        plugins.append(plugin_named("optim")(check_finite=False))
    plugins += [] if session.precision.plugin is None else [session.precision.plugin]
    own_bar = of_kind(session.trainer.callbacks, "ProgressBar")
    disable = []
    if (own_bar or not session.settings.progress_bar) and "progress" not in names:
        with contextlib.suppress(tb.ConfigurationError):  # It may not be installed.
            disable.append(plugin_named("progress").name)
    return tb.Trainer(
        [*plugins, *session.hardware.plugins(module, session.trainer.gradient_clip_val), *given],
        fast_dev_run=session.trainer.fast_dev_run,
        device=session.hardware.device,
        disable=disable,
    )


def _training_plugins(session: Session) -> list[object]:
    if session.hardware.plugin == "deepspeed":
        return [Training(session), DeepSpeedFit(session)]
    averages = of_kind(session.trainer.callbacks, "StochasticWeightAveraging")
    return [
        Training(session),
        *_updates.plugins(session),
        *[WithoutBackward(session)] * bool(averages),
    ]
