"""The `Trainer`."""

import contextlib
import importlib.util
import math
import os
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import trainbus as tb
from trainbus_lightning import _checkpoints, _engine, _flags, _hardware, _runs
from trainbus_lightning._attributes import Attributes
from trainbus_lightning._callbacks import arranged, as_list, check_switch, of_kind
from trainbus_lightning._library import find_library, unsupported
from trainbus_lightning._loading import load_training
from trainbus_lightning._log import Results
from trainbus_lightning._metric_store import MetricStore
from trainbus_lightning._precision import Precision
from trainbus_lightning._private_attributes import PrivateObject
from trainbus_lightning._runs import Request
from trainbus_lightning._session import Predictions, Session
from trainbus_lightning._strategy import Strategy
from trainbus_lightning._training import Training

_Path = str | os.PathLike[str]
_PICKLED = (
    "current_epoch", "global_step", "max_epochs", "max_steps", "accumulate_grad_batches", "state",
    "training", "sanity_checking", "validating", "testing", "predicting", "evaluating", "precision",
    "global_rank", "local_rank", "node_rank", "world_size", "is_global_zero", "num_devices",
    "num_nodes", "default_root_dir",
)  # fmt: skip


class Trainer(Attributes):
    """Runs a LightningModule on the trainbus loop. Its arguments have Lightning's meaning.

    `plugins` takes trainbus plugins. Any other flag of Lightning's is an error that names it.
    """

    barebones = False

    def __init__(
        self,
        *,
        accelerator: str = "auto",
        strategy: Any = "auto",
        devices: Sequence[int] | str | int = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        logger: Any = None,
        callbacks: Any = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: Any = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        val_check_interval: int | float | None = None,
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
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        detect_anomaly: bool = False,
        plugins: Any = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: _Path | None = None,
        **others: Any,
    ) -> None:
        _flags.refuse_others(others)
        count, limit = _flags.count, _flags.count_or_fraction
        self.max_epochs = count("max_epochs", max_epochs, -1)
        self.min_epochs = count("min_epochs", min_epochs, 0)
        self.max_steps = count("max_steps", max_steps, -1, -1)
        self.min_steps = count("min_steps", min_steps, 0)
        self.limit_train_batches = limit("limit_train_batches", limit_train_batches)
        self.limit_val_batches = limit("limit_val_batches", limit_val_batches)
        self.limit_test_batches = limit("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = limit("limit_predict_batches", limit_predict_batches)
        every = count("check_val_every_n_epoch", check_val_every_n_epoch, 1)
        self.check_val_every_n_epoch = every
        self.val_check_interval = _flags.validation_interval(val_check_interval, every)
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
        _flags.check_clipping(gradient_clip_val, gradient_clip_algorithm)
        self.gradient_clip_val = gradient_clip_val
        self.gradient_clip_algorithm = gradient_clip_algorithm and library.get(
            "utilities.GradClipAlgorithmType"
        )(gradient_clip_algorithm.lower())
        nodes = count("num_nodes", num_nodes, 1, 1)
        hardware = _hardware.choose(accelerator, devices, strategy, nodes, sync_batchnorm)
        self._session = session = Session(
            trainer=self,
            library=library,
            hardware=hardware,
            precision=Precision(precision, hardware.device),
            plugins=as_list(plugins),
            progress_bar=enable_progress_bar is not False,
            inference_mode=inference_mode,
            use_distributed_sampler=use_distributed_sampler,
            detect_anomaly=detect_anomaly,
            state=library.get("trainer.states.TrainerState")(),
            metrics=MetricStore(hardware.device),
        )
        session.strategy = Strategy(session)
        self.profiler = library.get("profilers.PassThroughProfiler")()
        self.fit_loop: Any = PrivateObject(session, "fit_loop")
        self.predict_loop: Any = PrivateObject(session, "predict_loop")
        for name in ("_logger_connector", "_accelerator_connector", "_data_connector"):
            setattr(self, name, PrivateObject(session, name))

        check_switch(self.callbacks, "Checkpoint", "enable_checkpointing", enable_checkpointing)
        check_switch(self.callbacks, "ProgressBar", "enable_progress_bar", enable_progress_bar)
        self._add_defaults(logger, enable_checkpointing, enable_model_summary, max_time)
        self.fast_dev_run = fast_dev_run is True or count("fast_dev_run", fast_dev_run or 0, 0)
        if self.fast_dev_run:
            self._limit_to(int(self.fast_dev_run))
        session.engine = _engine.build(session)
        _hardware.set_determinism(deterministic, benchmark)

    @property
    def estimated_stepping_batches(self) -> int | float:
        """This counts the optimizer steps of the whole fit. Reading it loads the training data."""
        session = self._session
        if self.max_epochs == -1:
            return math.inf if self.max_steps == -1 else self.max_steps
        if session.module is None or self.max_epochs is None:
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
        provider, epochs = session.engine.provider("window_size"), range(max(self.max_epochs, 1))
        if provider is not None and provider.plugin not in ("core", Training.name):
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
        """Train. `ckpt_path` is a file that either trainer wrote, "best" or "last"."""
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
        session, keep = self._session, return_predictions is not False
        loaders = {"predict": dataloaders}
        request = Request("predict", model, loaders, datamodule, ckpt_path, weights_only)
        ran = _runs.evaluate(session, request, keep=keep)
        predictions, session.predictions = session.predictions, Predictions()
        return predictions.outputs if ran and keep else None

    def save_checkpoint(
        self, filepath: _Path, weights_only: bool | None = None, storage_options: Any = None
    ) -> None:
        """Write a file that `load_from_checkpoint` and `ckpt_path` read. Every rank calls it."""
        if storage_options is not None:
            raise unsupported("`storage_options`", "Leave it out.")
        if self.lightning_module is None:
            raise tb.ConfigurationError("There is no model to save yet. Call `fit` first.")
        _checkpoints.save(self._session, filepath, bool(weights_only))

    def print(self, *values: Any, **options: Any) -> None:
        """Print, on each machine's first rank only."""
        if self.local_rank == 0:
            print(*values, **options)

    @contextlib.contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Make new tensors on the trainer's device, and of its precision's type."""
        if empty_init:
            raise unsupported("`init_module(empty_init=True)`", "Leave the argument out.")
        with torch.device(self.strategy.root_device), self.precision_plugin.tensor_init_context():
            yield

    def __reduce__(self) -> tuple[Any, ...]:
        # A data module holds its trainer, and is pickled for workers that are spawned.
        return types.SimpleNamespace, (), {name: getattr(self, name) for name in _PICKLED}

    def _evaluate(self, request: Request, verbose: bool) -> list[dict[str, float]]:
        _runs.evaluate(self._session, request)
        eval_results = self._session.eval_results
        if verbose and self.is_global_zero:
            _print_results(request.fn, eval_results)
        return eval_results

    def _add_defaults(
        self, logger: Any, checkpoints: bool | None, summary: bool | None, max_time: Any
    ) -> None:
        get, defaults = self._session.library.get, self._session.defaults
        if others := [each for each in self.loggers if not hasattr(each, "log_metrics")]:
            raise tb.ConfigurationError(
                f"`logger` holds {others[0]!r:.80}, which is no Lightning logger. A trainbus "
                "log goes in `plugins=`."
            )
        if logger is None or logger is True:
            boards = any(map(importlib.util.find_spec, ("tensorboard", "tensorboardX")))
            kind = "TensorBoardLogger" if boards else "CSVLogger"
            self.loggers = [get(f"loggers.{kind}")(self.default_root_dir)]
            defaults += self.loggers
        wanted = (
            ("Checkpoint", "ModelCheckpoint", checkpoints),
            ("ModelSummary", "ModelSummary", summary),
        )
        for family, kind, switch in wanted:
            if switch is not False and not of_kind(self.callbacks, family):
                defaults.append(get(f"callbacks.{kind}")())
                self.callbacks.append(defaults[-1])
        if max_time is not None:
            if of_kind(self.callbacks, "Timer"):
                raise tb.ConfigurationError("There is both `max_time` and a Timer. Remove one.")
            self.callbacks.append(get("callbacks.Timer")(max_time))
        self.callbacks = arranged(self.callbacks)

    def _limit_to(self, batches: int) -> None:
        self.limit_train_batches = self.limit_val_batches = self.max_steps = batches
        self.limit_test_batches = self.limit_predict_batches = batches
        self.max_epochs = self.check_val_every_n_epoch = 1
        self.num_sanity_val_steps, self.val_check_interval = 0, 1.0
        dummy = self._session.library.get("loggers.logger.DummyLogger")
        self.loggers = [dummy()] if self.loggers else []


def _folder(given: _Path | None) -> str:
    text = os.fspath(given or Path.cwd())
    return text if "://" in text else os.path.normpath(Path(text).expanduser())


def _print_results(title: str, eval_results: Sequence[Mapping[str, float]]) -> None:
    values = {name: value for loader in eval_results for name, value in sorted(loader.items())}
    if values:
        width = max(map(len, values))
        print(f"{title}:", *(f"  {n:<{width}}  {v:.6g}" for n, v in values.items()), sep="\n")
