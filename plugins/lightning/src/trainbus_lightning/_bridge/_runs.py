"""Setting a run up, handing it to trainbus's loop, and tearing it down."""

import contextlib
import logging
import math
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist

from trainbus.inspection import is_automatic
from trainbus_lightning._bridge import _counters, _engine, _optimizers, _profiling, _training
from trainbus_lightning._bridge._evaluation import evaluation_data
from trainbus_lightning._bridge._hook_caller import RUNNING_HOOK
from trainbus_lightning._checkpoints import _contents, _sharding, _slurm
from trainbus_lightning._data._loading import TrainingView, load_training
from trainbus_lightning._data._source import PREFIXES
from trainbus_lightning._errors import as_refusals, refusal
from trainbus_lightning._facade import _attaching
from trainbus_lightning._finders import _searches
from trainbus_lightning._flags import _callbacks
from trainbus_lightning._flags._module_checks import check_module
from trainbus_lightning._library import is_a, overrides
from trainbus_lightning._logs._log import cached_log
from trainbus_lightning._logs._metric_store import MetricStore
from trainbus_lightning._session import Predictions, Run, Session

_DEFAULT_EPOCHS = 1000


@attrs.frozen
class Request:
    """Holds the arguments of `fit`, `validate`, `test` or `predict`, with `loaders` by prefix."""

    fn: str
    model: Any
    loaders: Mapping[str, Any]
    datamodule: Any
    ckpt_path: Any
    weights_only: bool | None


def fit(session: Session, request: Request) -> None:
    requeue = session.requeue
    with _running(session, request) as checkpoint, requeue.listening(requeue.number()):
        session.run.accumulation = _training.accumulation_schedule(session)
        _optimizers.configure(session)
        session.calls.emit("on_fit_start")
        _log_hyperparameters(session)
        session.module.zero_grad()
        if checkpoint is None:
            _start_without_checkpoint(session)
        else:
            _resume(session, checkpoint)
        del checkpoint
        _train(session)
        _leave_device(session)
        session.calls.emit("on_fit_end")


def evaluate(session: Session, request: Request, *, keep: bool = False) -> Run | None:
    """Run `request`, and return its record if there was a batch to run."""
    prefix, run, data = PREFIXES[request.fn], session.run, None
    with _running(session, request):
        _log_hyperparameters(session)
        session.module.zero_grad()
        source = session.sources[prefix]
        session.evaluated[request.fn].logged.clear()
        if getattr(session.trainer, f"limit_{prefix}_batches"):
            data = evaluation_data(session, source)
        writers = _callbacks.of_kind(session.trainer.callbacks, "BasePredictionWriter")
        session.run.predictions = Predictions(
            keep,
            keep or any(writer.interval.on_epoch for writer in writers),
            [[] for _ in source.loaders],
            [[] for _ in source.loaders],
        )
        if data is not None:
            with session.sigterm.installed():
                getattr(session.engine, request.fn)(session.module, data)
        _leave_device(session)
    return None if data is None else run


def _leave_device(session: Session) -> None:
    if not session.hardware.shards:
        session.module.cpu()
    session.files.finish()


@contextlib.contextmanager
def _running(session: Session, request: Request) -> Iterator[_contents.Checkpoint | None]:
    """Set the run up, yield its checkpoint, and tear it down."""
    trainer, state = session.trainer, session.state
    if state.status == "running":
        raise refusal(
            f"`{request.fn}` was called while this trainer is running. Use a second Trainer."
        )
    _attach(session, request)
    status = session.library.get("trainer.states.TrainerStatus")
    state.fn = session.library.get("trainer.states.TrainerFn")(request.fn)
    state.status, trainer.should_stop = status.RUNNING, False
    session.set_stage("train" if session.fitting else request.fn)
    compiled = session.module is not request.model and request.model is not None
    try:
        with contextlib.ExitStack() as undo, as_refusals():
            undo.enter_context(
                cached_log(session, compiled=compiled or "compile" in session.engine.plugins)
            )
            with contextlib.suppress(_searches.SearchOver):
                yield _set_up(session, request, undo)
            _emit_for_stage(session, "teardown")
            session.files.wait()
    except BaseException as error:
        state.status = status.INTERRUPTED
        try:
            session.calls.emit("on_exception", error, to="callbacks")
            if overrides(trainer.datamodule, "on_exception"):
                session.calls.on(trainer.datamodule, "on_exception", error)
        finally:
            session.files.finish_after(error)
        raise
    else:
        state.status = status.FINISHED
    finally:
        state.stage = None
        _clean_up(session)
        for logger in trainer.loggers:
            logger.finalize("success" if state.finished else "failed")
    if _profiling.is_on(trainer):
        trainer.profiler.describe()


def _attach(session: Session, request: Request) -> None:
    loaders, datamodule = dict(request.loaders), request.datamodule
    if is_a(loaders[prefix := PREFIXES[request.fn]], "LightningDataModule") and datamodule is None:
        datamodule = loaders.pop(prefix)
    module = session.module if request.model is None else request.model
    given = {f"{prefix}_dataloaders": data for prefix, data in loaders.items()}
    _attaching.attach_data(session, module, **given, datamodule=datamodule, caller=request.fn)


def _set_up(
    session: Session, request: Request, undo: contextlib.ExitStack
) -> _contents.Checkpoint | None:
    trainer, module, calls = session.trainer, session.module, session.calls
    if session.fitting and trainer.max_epochs is None:
        trainer.max_epochs = _default_epochs(session)
    session.library.get("utilities.parsing.clean_namespace")(module.hparams)
    own = _callbacks.as_list(calls.emit("configure_callbacks", to="module"))
    trainer.callbacks = _callbacks.merged(trainer.callbacks, own)
    for callback in trainer.callbacks:
        callback.log, callback.log_dict = module.log, module.log_dict
    _searches.take_over(session, undo)
    check_module(session, PREFIXES[request.fn])
    _build_engine_and_join_ranks(session)
    if _profiling.is_on(trainer):
        vars(trainer.profiler)["_lightning_module"] = weakref.proxy(module)
        rank = trainer.local_rank if trainer.world_size > 1 else None
        trainer.profiler.setup(stage=session.state.fn, local_rank=rank, log_dir=trainer.log_dir)
    trainer.ckpt_path = _contents.locate(session, _wanted_checkpoint(session, request))
    session.progress.loaded_path = trainer.ckpt_path
    _attaching.prepare_data(session)
    for part in module.modules():
        if is_a(part, "LightningModule"):
            vars(part)["_device"] = session.engine.device  # `setup` may read `self.device`.
    for logger in trainer.loggers:
        getattr(logger, "experiment", None)  # This fixes the logger's version and folder.
    _emit_for_stage(session, "setup")
    with session.precision.tensor_init_context():
        calls.emit("configure_sharded_model", to="module")
        calls.emit("configure_model", to="module")
    if session.hardware.plugin == "fsdp":
        _shard(session)
    checkpoint = None
    if trainer.ckpt_path is not None:
        checkpoint = _contents.read(session, trainer.ckpt_path, request.weights_only)
        _contents.restore_objects(session, checkpoint)
    calls.clear_cache()
    if is_automatic(module) != session.automatic:  # `setup` has changed it.
        _attaching.inspect_module(session)
        check_module(session, PREFIXES[request.fn])
        _build_engine_and_join_ranks(session)
    session.progress.metrics = MetricStore(session.engine.device)
    if not _sharding.holds_shards(module):
        _place(session)
    return checkpoint


def _place(session: Session) -> None:
    session.module.to(session.engine.device, session.precision.dtype)
    if session.engine.world_size > 1 and session.fitting:
        for parameter in session.module.parameters():  # `on_fit_start` may copy the weights.
            if not torch.nn.parameter.is_lazy(parameter):
                dist.broadcast(parameter.data, 0)


def _shard(session: Session) -> None:
    """Shard ahead of the loop, because Lightning's optimizers exist before `on_fit_start`."""
    if session.precision.dtype is not None and not _sharding.holds_shards(session.module):
        session.module.to(session.precision.dtype)
    scratch = session.engine.fork()
    scratch.model = session.module
    scratch.hook.join_ranks()
    scratch.hook.place_model()
    scratch.plugins["fsdp"].teardown(None)


def _build_engine_and_join_ranks(session: Session) -> None:
    session.engine = engine = _engine.build(session, session.module)
    if session.hardware.device.type == "cuda" and session.hardware.plugin is None:
        torch.cuda.set_device(session.hardware.device)
    engine.hook.join_ranks()
    if engine.world_size > 1:
        if session.hardware.plugin is not None and engine.world_size != session.hardware.world_size:
            raise refusal(
                f"`devices` and `num_nodes` make {session.hardware.world_size} ranks, but the job "
                f"has {engine.world_size}. Make them agree."
            )
        session.library.get("utilities.rank_zero_only").rank = engine.rank
        session.library.fabric("utilities.seed.reset_seed")()


def _wanted_checkpoint(session: Session, request: Request) -> Any:
    if request.ckpt_path is not None:
        return request.ckpt_path
    if session.trainer.ckpt_path not in (
        None,
        session.progress.loaded_path,
    ):  # The script assigned it.
        return session.trainer.ckpt_path
    requeued = session.fitting and _slurm.in_batch_job()
    if requeued and (path := _slurm.latest_checkpoint(session.trainer.default_root_dir)):
        return path
    if session.fitting and _callbacks.of_kind(session.trainer.callbacks, "OnExceptionCheckpoint"):
        return "last"
    if request.model is None:
        warnings.warn(
            f"`{request.fn}` got no model and no `ckpt_path`, so it loads the best checkpoint. "
            'Say so with ckpt_path="best".',
            stacklevel=7,
        )
        return "best"
    return None


def _emit_for_stage(session: Session, hook: str) -> None:
    # As in Lightning, the latest data module is also called in runs that were given loaders.
    if (datamodule := session.trainer.datamodule) is not None:
        session.calls.on(datamodule, hook, stage=session.state.fn)
    session.calls.clear_cache()
    session.calls.emit(hook, stage=session.state.fn)


def _clean_up(session: Session) -> None:
    session.metrics.enter(None)
    dicts = session.metrics.read()
    for each in (dicts.callback, dicts.logged):
        each.update({name: v.cpu() for name, v in each.items() if isinstance(v, torch.Tensor)})
    session.metrics.batch, session.run = None, Run()
    counters = session.counters
    counters.epoch_phase = counters.batch_phase = _counters.COMPLETED
    counters.first_batch_idx = 0
    for source in session.sources.values():
        source.close()
    vars(session.module).update({RUNNING_HOOK: None, "_metric_attributes": None})


def _log_hyperparameters(session: Session) -> None:
    if session.trainer.enable_autolog_hparams:
        session.library.get("loggers.utilities._log_hyperparams")(session.trainer)


def _default_epochs(session: Session) -> int:
    if session.trainer.max_steps != -1 or _callbacks.of_kind(session.trainer.callbacks, "Timer"):
        return -1
    warnings.warn(
        f"No limit is set, so `fit` runs {_DEFAULT_EPOCHS} epochs. For no end, pass max_epochs=-1.",
        stacklevel=4,
    )
    return _DEFAULT_EPOCHS


def _check_sanity(session: Session) -> None:
    trainer, source = session.trainer, session.sources["val"]
    if not (trainer.enable_validation and trainer.num_sanity_val_steps):
        return
    session.set_stage("sanity_check")
    with session.engine.preserve_random():
        session.calls.emit("on_sanity_check_start", to="callbacks")
        if (data := evaluation_data(session, source, trainer.num_sanity_val_steps)) is not None:
            _engine.scratch(session).validate(session.module, data)
        session.calls.emit("on_sanity_check_end", to="callbacks")
    session.progress.metrics = MetricStore(session.engine.device)
    session.evaluated["fit"] = _counters.BatchCounts()
    session.set_stage("train")


def _start_without_checkpoint(session: Session) -> None:
    _check_sanity(session)
    load_training(session)
    if session.counters.epoch:
        session.sources["train"].close()  # A later fit's first epoch begins a pass of its own.


def _resume(session: Session, checkpoint: _contents.Checkpoint) -> None:
    _contents.restore_training(session, checkpoint)
    if session.engine.rank == 0:
        logging.getLogger(session.library.package).info(
            "Resuming from %s.", session.trainer.ckpt_path
        )
    source, counters = session.sources["train"], session.counters
    # Until training starts, `current_epoch` is the one that the checkpoint was saved in.
    coming, counters.epoch = counters.epoch, checkpoint["epoch"]
    by_steps = session.trainer.max_steps != -1
    session.run.restarting = bool(by_steps or counters.first_batch_idx or counters.is_ending)
    if not session.run.restarting:
        _check_sanity(session)
    load_training(session)
    counters.epoch = coming
    states = _counters.loader_states(checkpoint) if counters.first_batch_idx else []
    if counters.is_ending or (by_steps and coming > checkpoint["epoch"]):
        source.close()  # Lightning spends that pass on the epoch that has no batch left.
    elif counters.first_batch_idx >= sum(source.counts) > 0:  # The epoch has become shorter.
        counters.epoch, counters.first_batch_idx = coming + 1, 0
    elif states and len(states) == len(source.stateful()) == len(source.parts):
        for loader, state in zip(source.stateful(), states, strict=True):
            loader.load_state_dict(state)
        session.run.loaders_restored = True
        source.close()


def _train(session: Session) -> None:
    trainer, engine, counters = session.trainer, session.engine, session.counters
    epochs = math.inf if trainer.max_epochs == -1 else trainer.max_epochs or 0
    reasons = {
        "there is no training batch": not sum(session.sources["train"].counts),
        f"max_epochs={trainer.max_epochs} is reached": counters.epoch >= epochs,
        f"max_steps={trainer.max_steps} is reached": session.out_of_steps(),
        "`should_stop` is set": session.wants_to_stop(),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        logging.getLogger(session.library.package).info("`fit` has nothing to do: %s.", reason)
        return
    val = None
    if trainer.enable_validation:
        session.set_stage("validate")
        val = evaluation_data(session, session.sources["val"])
        session.set_stage("train")
    detects = session.settings.detect_anomaly or torch.is_anomaly_enabled()
    with session.sigterm.installed(), torch.autograd.set_detect_anomaly(detects):
        while True:
            _training.set_limits(engine, session)
            session.run.first_step = counters.global_step
            with contextlib.suppress(_training.OptimizersReplaced):
                engine.fit(session.module, TrainingView(session, session.sources["train"]), val)
                return
            engine.optimizers = []  # The next fit carries on, and asks for the new ones.
