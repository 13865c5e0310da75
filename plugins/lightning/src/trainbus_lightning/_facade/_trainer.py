"""The `Trainer`."""

import contextlib
import copy
import importlib.util
import math
import os
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

import trainbus as tb
from trainbus_lightning._bridge import _engine, _optimizers, _profiling, _runs
from trainbus_lightning._bridge._runs import Request
from trainbus_lightning._checkpoints import _contents
from trainbus_lightning._checkpoints._files import CheckpointFiles
from trainbus_lightning._checkpoints._slurm import Requeue
from trainbus_lightning._data._loading import load_training
from trainbus_lightning._data._source import PREFIXES, Source
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._facade import _attaching
from trainbus_lightning._facade._attributes import Attributes
from trainbus_lightning._facade._private_attributes import PrivateObject
from trainbus_lightning._facade._strategy import Strategy
from trainbus_lightning._flags import (
    _callbacks,
    _flag_types,
    _hardware,
    _lightning_plugins,
    _values,
)
from trainbus_lightning._flags._callbacks import arranged, as_list, check_switch, of_kind
from trainbus_lightning._flags._precision import Precision, full_name
from trainbus_lightning._library import extend_lightning, find_library, inserted, plugin_named
from trainbus_lightning._logs._log import Results
from trainbus_lightning._logs._metric_store import MetricStore
from trainbus_lightning._session import Optimizers, Progress, Session, Settings

_Path = str | Path
_PICKLED = (
    "current_epoch", "global_step", "max_epochs", "max_steps", "accumulate_grad_batches", "state",
    "training", "sanity_checking", "validating", "testing", "predicting", "evaluating", "precision",
    "global_rank", "local_rank", "node_rank", "world_size", "is_global_zero", "num_devices",
    "num_nodes", "default_root_dir",
)  # fmt: skip

# The other ranks run the command line again from the folder in which this plugin was imported.
# That has to be before the script changes folders, as Hydra does.
with contextlib.suppress(tb.ConfigurationError):
    plugin_named("ddp")


def _stand_in(path: str) -> Any:
    def read(self: "Trainer") -> PrivateObject:
        return self._stand_ins.setdefault(path, PrivateObject(self._session, path))

    def write(self: "Trainer", _value: object) -> None:
        self._refuse(f"{path} = ...")

    return property(read, write)


class Trainer(Attributes):
    """Runs a LightningModule on the trainbus loop. Its arguments have Lightning's meaning.

    `plugins` also takes trainbus plugins. Whatever is not supported is an error that names it.
    """

    barebones = False
    fit_loop: Any = _stand_in("fit_loop")
    validate_loop: Any = _stand_in("validate_loop")
    test_loop: Any = _stand_in("test_loop")
    predict_loop: Any = _stand_in("predict_loop")
    _accelerator_connector: Any = _stand_in("_accelerator_connector")
    _checkpoint_connector: Any = _stand_in("_checkpoint_connector")
    _data_connector: Any = _stand_in("_data_connector")
    _logger_connector: Any = _stand_in("_logger_connector")

    @_values.with_environment
    def __init__(
        self,
        *,
        accelerator: "_flag_types.accelerator" = "auto",
        strategy: "_flag_types.strategy" = "auto",
        devices: "_flag_types.devices" = "auto",
        num_nodes: int = 1,
        precision: "_flag_types.precision" = None,
        logger: "_flag_types.logger" = None,
        callbacks: "_flag_types.callbacks" = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: "_flag_types.max_time" = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: "_flag_types.val_check_interval" = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        enable_autolog_hparams: bool = True,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: "_flag_types.deterministic" = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: "_flag_types.profiler" = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: "_flag_types.plugins" = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: _Path | None = None,
        model_registry: str | None = None,
        **others: Any,
    ) -> None:
        extend_lightning(Trainer)
        super(Trainer.__bases__[-1], self).__init__()  # type: ignore[arg-type]  # It is a mixin's.
        _refuse_own_loop(type(self))
        _values.refuse_others(others, model_registry)
        self.barebones = barebones
        if barebones:
            _values.check_barebones(
                logger=logger, enable_checkpointing=enable_checkpointing,
                enable_progress_bar=enable_progress_bar, enable_model_summary=enable_model_summary,
                log_every_n_steps=log_every_n_steps, num_sanity_val_steps=num_sanity_val_steps,
                fast_dev_run=fast_dev_run, detect_anomaly=detect_anomaly, profiler=profiler,
            )  # fmt: skip
            logger = enable_checkpointing = enable_progress_bar = enable_model_summary = False
            log_every_n_steps = num_sanity_val_steps = 0
        count, limit = _values.count, _values.count_or_fraction
        self.max_epochs = count("max_epochs", max_epochs, -1)
        self.min_epochs = count("min_epochs", min_epochs, 0)
        self.max_steps = count("max_steps", max_steps, -1, -1)
        self.min_steps = count("min_steps", min_steps, 0)
        self.limit_train_batches = limit("limit_train_batches", limit_train_batches)
        self.limit_val_batches = limit("limit_val_batches", limit_val_batches)
        self.limit_test_batches = limit("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = limit("limit_predict_batches", limit_predict_batches)
        self.overfit_batches = limit("overfit_batches", overfit_batches or 0)
        every = count("check_val_every_n_epoch", check_val_every_n_epoch, 1)
        self.check_val_every_n_epoch = every
        self.val_check_interval = _values.validation_interval(val_check_interval, every)
        self.val_check_batch = math.inf
        sanity = count("num_sanity_val_steps", num_sanity_val_steps, -1, 2)
        self.num_sanity_val_steps = math.inf if sanity == -1 else sanity
        self.log_every_n_steps = count("log_every_n_steps", log_every_n_steps, 0, 50)
        self.accumulate_grad_batches = count(
            "accumulate_grad_batches", accumulate_grad_batches, 1, 1
        )
        self.reload_dataloaders_every_n_epochs = count(
            "reload_dataloaders_every_n_epochs", reload_dataloaders_every_n_epochs, 0, 0
        )
        self.enable_autolog_hparams = enable_autolog_hparams
        self.default_root_dir = _folder(default_root_dir)
        self.should_stop = False
        self.datamodule = None
        self.ckpt_path = None

        self.callbacks = as_list(callbacks)
        self.loggers = [] if isinstance(logger, bool) else as_list(logger)
        library = find_library(*self.callbacks, *self.loggers)
        _values.check_clipping(gradient_clip_val, gradient_clip_algorithm)
        self.gradient_clip_val = gradient_clip_val
        self.gradient_clip_algorithm = gradient_clip_algorithm and library.get(
            "utilities.GradClipAlgorithmType"
        )(gradient_clip_algorithm.lower())
        nodes = count("num_nodes", num_nodes, 1, 1)
        given = _lightning_plugins.sort(as_list(plugins), strategy)
        sync_norms = sync_batchnorm or given.sync_batchnorm is not None
        hardware = _hardware.choose(
            accelerator, devices, strategy, nodes, sync_norms, given.environment
        )
        files = CheckpointFiles(library, given.checkpoint_io)
        self._stand_ins: dict[str, PrivateObject] = {}
        settings = Settings(
            hardware=hardware,
            precision=Precision(
                _precision_of(precision, given.precision), hardware.device, library
            ),
            plugins=given.trainbus,
            files=files,
            requeue=Requeue(given.environment, files),
            progress_bar=enable_progress_bar is not False,
            inference_mode=inference_mode,
            use_distributed_sampler=use_distributed_sampler,
            detect_anomaly=detect_anomaly,
        )
        state = library.get("trainer.states.TrainerState")()
        progress = Progress(MetricStore(hardware.device))
        self._session = session = Session(self, library, state, settings, progress)
        session.strategy = Strategy(session)
        self.profiler = _profiling.choose(library, profiler)
        if hardware.plugin == "deepspeed":
            _check_deepspeed(session)

        check_switch(self.callbacks, "Checkpoint", "enable_checkpointing", enable_checkpointing)
        check_switch(self.callbacks, "ProgressBar", "enable_progress_bar", enable_progress_bar)
        self._add_defaults(logger, enable_checkpointing, enable_model_summary, max_time)
        self.fast_dev_run = fast_dev_run is True or count("fast_dev_run", fast_dev_run or 0, 0)
        if self.fast_dev_run:
            self._limit_to(int(self.fast_dev_run))
        if self.overfit_batches:
            self.limit_train_batches = self.limit_val_batches = self.overfit_batches
        session.engine = _engine.build(session, None)
        _hardware.set_determinism(deterministic, benchmark)

    @property
    def estimated_stepping_batches(self) -> int | float:
        """This counts the optimizer steps of the whole fit. Reading it loads the training data."""
        session = self._session
        if self.max_epochs == -1:
            return math.inf if self.max_steps == -1 else self.max_steps
        if session.module is None:
            raise RuntimeError(
                "`estimated_stepping_batches` depends on the training data. Read it in "
                "`configure_optimizers` or a later hook."
            )
        if not self.limit_train_batches:
            return 0
        if self.train_dataloader is None:
            load_training(session)
        if (batches := self.num_training_batches) == math.inf:
            return self.max_steps
        if self.max_epochs is None:
            return self.max_steps
        provider, epochs = session.engine.provider("window_size"), range(max(self.max_epochs, 1))
        if provider is not None and not provider.plugin.startswith(
            ("core", "lightning-", "deepspeed")
        ):
            steps = sum(math.ceil(batches / session.engine.hook.window_size(e)) for e in epochs)
        else:
            steps = math.ceil(batches / self.accumulate_grad_batches) * len(epochs)
        return steps if self.max_steps == -1 else min(steps, self.max_steps)

    @property
    def _results(self) -> Any:
        return None if self.state.stage is None else Results(self._session)

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: _Path | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train. `ckpt_path` is a file that either trainer wrote, "best", "last" or "hpc"."""
        loaders = {"train": train_dataloaders, "val": val_dataloaders}
        request = Request("fit", model, loaders, datamodule, ckpt_path, weights_only)
        _runs.fit(self._session, request)

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run `validation_step`, and return each loader's metrics."""
        loaders = {"val": dataloaders}
        request = Request("validate", model, loaders, datamodule, ckpt_path, weights_only)
        return self._evaluate(request, verbose)

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run `test_step`, and return each loader's metrics."""
        request = Request("test", model, {"test": dataloaders}, datamodule, ckpt_path, weights_only)
        return self._evaluate(request, verbose)

    def predict(
        self,
        model: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = None,
        ckpt_path: _Path | None = None,
        weights_only: bool | None = None,
    ) -> list[Any] | None:
        """Return this rank's outputs, one for each batch; for several loaders, a list of those."""
        keep = return_predictions is not False
        loaders = {"predict": dataloaders}
        request = Request("predict", model, loaders, datamodule, ckpt_path, weights_only)
        run = _runs.evaluate(self._session, request, keep=keep)
        return run.predictions.outputs if run and keep else None

    def save_checkpoint(
        self, filepath: _Path, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Write a file that `load_from_checkpoint` and `ckpt_path` read. Every rank calls it."""
        if self.lightning_module is None:
            raise refusal("There is no model to save yet. Call `fit` first.", AttributeError)
        with self.profiler.profile("save_checkpoint"):
            _contents.save(self._session, filepath, bool(weights_only), storage_options)

    def print(self, *values: Any, **options: Any) -> None:
        """Print, on each machine's first rank only."""
        if self.local_rank == 0:
            print(*values, **options)

    @contextlib.contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Make new tensors on the trainer's device, and of its precision's type."""
        empty = self._session.library.fabric("utilities.init._EmptyInit")(enabled=bool(empty_init))
        with (
            empty,
            torch.device(self.strategy.root_device),
            self.precision_plugin.tensor_init_context(),
        ):
            yield

    def __reduce__(self) -> tuple[Any, ...]:
        if self.state.status == "running":
            # A data module holds its trainer, and is pickled for workers that are spawned.
            return types.SimpleNamespace, (), {name: getattr(self, name) for name in _PICKLED}
        # A copy needs nothing of the latest run. `__setstate__` makes those parts anew.
        session = copy.copy(self._session)
        for name in ("engine", "calls", "strategy"):
            vars(session).pop(name, None)
        session.sources = {p: Source(p) for p in PREFIXES.values()}
        optimizers = Optimizers(self.optimizers, [], self.lr_scheduler_configs)
        session.progress = attrs.evolve(session.progress, optimizers=optimizers, deepspeed=None)
        kind = vars(type(self)).get("_stands_for", type(self))
        return _blank, (kind,), vars(self) | {"_session": session, "_stand_ins": {}}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        session = self._session
        session.strategy = Strategy(session)
        session.optimizers.wrapped = _optimizers.wrapped(session, session.optimizers.raw)
        session.engine = _engine.build(session, None)
        if session.module is not None:
            _attaching.make_caller(session)

    def _evaluate(self, request: Request, verbose: bool) -> list[dict[str, float]]:
        run = _runs.evaluate(self._session, request)
        eval_results = run.eval_results if run else []
        if verbose and self.is_global_zero:
            _print_results(request.fn, eval_results)
        return eval_results

    def _add_defaults(
        self, logger: Any, checkpoints: bool | None, summary: bool | None, max_time: Any
    ) -> None:
        get, defaults = self._session.library.get, vars(self).setdefault("_defaults", [])
        if others := [each for each in self.loggers if not hasattr(each, "log_metrics")]:
            raise refusal(
                f"`logger` holds {others[0]!r:.80}, which is no Lightning logger. A trainbus "
                "log goes in `plugins=`."
            )
        if logger is None or logger is True:
            boards = any(map(importlib.util.find_spec, ("tensorboard", "tensorboardX")))
            kind = "TensorBoardLogger" if boards else "CSVLogger"
            # A job that SLURM has requeued goes on writing to the same folder.
            job = get("plugins.environments.SLURMEnvironment").job_id() if boards else None
            self.loggers = [get(f"loggers.{kind}")(self.default_root_dir, version=job)]
            defaults += self.loggers
        wanted = (
            ("Checkpoint", "ModelCheckpoint", checkpoints),
            ("ModelSummary", "ModelSummary", summary),
        )
        for family, kind, switch in wanted:
            if switch is not False and not of_kind(self.callbacks, family):
                defaults.append(get(f"callbacks.{kind}")())
                self.callbacks.append(defaults[-1])
        if max_time is not None and of_kind(self.callbacks, "Timer"):
            warnings.warn("`callbacks` holds a Timer, so `max_time` has no effect.", stacklevel=4)
        elif max_time is not None:
            self.callbacks.append(get("callbacks.Timer")(max_time))
        self.callbacks = arranged(
            self.callbacks + _callbacks.from_entry_points(self._session.library)
        )

    def _limit_to(self, batches: int) -> None:
        self.limit_train_batches = self.limit_val_batches = self.max_steps = batches
        self.limit_test_batches = self.limit_predict_batches = batches
        self.max_epochs = self.check_val_every_n_epoch = 1
        self.num_sanity_val_steps, self.val_check_interval = 0, 1.0
        dummy = self._session.library.get("loggers.logger.DummyLogger")
        self.loggers = [dummy()] if self.loggers else []


def _blank(kind: type) -> object:
    find_library()  # In a new process, this imports Lightning.
    extend_lightning(Trainer)
    return object.__new__(inserted(kind, Trainer))


def _refuse_own_loop(kind: type) -> None:
    """Refuse a subclass that overrides a part of Lightning's loop, which would never be called."""
    for own in kind.__mro__[: kind.__mro__.index(Trainer)]:
        for name in vars(own).keys() - dir(object) - vars(Trainer).keys():
            if name.startswith("_") and callable(getattr(Trainer.__bases__[-1], name, None)):
                raise unsupported(
                    f"The method `{name}` of {own.__name__}, which replaces a part of Lightning's "
                    "own loop,",
                    "Move its work into a callback.",
                )


def _precision_of(flag: object, plugin: Any) -> object:
    if plugin is not None and flag is not None and full_name(flag) != plugin.precision:
        raise refusal(
            f"precision={flag!r} contradicts the plugin {type(plugin).__name__}. Remove one."
        )
    return flag if plugin is None else plugin.precision


def _check_deepspeed(session: Session) -> None:
    faults = {
        f"precision={session.precision.precision!r}": session.precision.precision
        not in ("32-true", "bf16-mixed"),
        'gradient_clip_algorithm="value"': session.trainer.gradient_clip_algorithm == "value",
        "A CheckpointIO": session.files.given is not None,
    }
    for what in (what for what, fault in faults.items() if fault):
        raise unsupported(f"{what} under DeepSpeed", 'Use strategy="fsdp".')


def _folder(given: _Path | None) -> str:
    text = os.fspath(given or Path.cwd())
    return text if "://" in text else os.path.normpath(Path(text).expanduser())


def _print_results(title: str, eval_results: Sequence[Mapping[str, float]]) -> None:
    values = {name: value for loader in eval_results for name, value in sorted(loader.items())}
    if values:
        width = max(map(len, values))
        print(f"{title}:", *(f"  {n:<{width}}  {v:.6g}" for n, v in values.items()), sep="\n")
