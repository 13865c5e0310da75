"""The trainer's attributes, which modules, callbacks and the run itself read."""

import datetime
import os
from typing import Any

from trainbus_lightning._data._source import Count
from trainbus_lightning._flags._callbacks import of_kind
from trainbus_lightning._library import is_a
from trainbus_lightning._partial_api import PartialAPI
from trainbus_lightning._session import Session, reading


def _stage_flag(stage: str) -> Any:
    """Return a property that is true in one stage. Assigning it enters or leaves the stage."""

    def read(self: "Attributes") -> bool:
        current = self._session.state.stage
        return current is not None and current.value == stage

    def write(self: "Attributes", value: bool) -> None:
        if value:
            self._session.set_stage(stage)
        elif read(self):
            self._session.state.stage = None

    return property(read, write)


def _of_source(prefix: str, name: str) -> Any:
    return property(lambda self: getattr(self._session.sources[prefix], name))


def _of_metrics(name: str) -> Any:
    return property(lambda self: getattr(self._session.metrics.read(), name))


def _all(kind: str) -> Any:
    return property(lambda self: of_kind(self.callbacks, kind))


def _first(kind: str) -> Any:
    return property(lambda self: next(iter(of_kind(self.callbacks, kind)), None))


class Attributes(PartialAPI):
    """Each has the meaning that it has on Lightning's trainer. A subclass may override it."""

    _session: Session

    # Flags, which users may also set. Those with a value hide a property of Lightning's Trainer.

    callbacks: list[Any]
    loggers: list[Any] = []  # noqa: RUF012 (each trainer gets its own)
    max_epochs: int | None = None
    min_epochs: int | None = None
    max_steps: int = -1
    min_steps: int | None = None
    limit_train_batches: int | float
    limit_val_batches: int | float
    overfit_batches: int | float
    check_val_every_n_epoch: int | None
    val_check_interval: int | float | datetime.timedelta
    val_check_batch: int | float | None
    num_sanity_val_steps: int | float
    log_every_n_steps: int
    accumulate_grad_batches: int
    gradient_clip_val: int | float | None
    gradient_clip_algorithm: Any
    reload_dataloaders_every_n_epochs: int
    enable_autolog_hparams: bool
    fast_dev_run: int | bool
    profiler: Any
    should_stop: bool
    datamodule: Any
    ckpt_path: str | os.PathLike[str] | None = None
    default_root_dir: str = ""

    @property
    def _val_check_time_interval(self) -> float | None:
        interval = self.val_check_interval  # ModelCheckpoint asks whether it is a time.
        return interval.total_seconds() if isinstance(interval, datetime.timedelta) else None

    # Counters

    @property
    def global_step(self) -> int:
        """This counts the steps of all optimizers so far, including skipped steps."""
        return self._session.progress.counters.global_step

    @property
    def current_epoch(self) -> int:
        return self._session.progress.counters.epoch

    is_last_batch: bool = reading("_session.counters.is_last_batch")

    # The stage

    state: Any = reading("_session.state")
    training: bool = _stage_flag("train")
    sanity_checking: bool = _stage_flag("sanity_check")
    validating: bool = _stage_flag("validate")
    testing: bool = _stage_flag("test")
    predicting: bool = _stage_flag("predict")

    @property
    def evaluating(self) -> bool:
        return self.sanity_checking or self.validating or self.testing

    @property
    def interrupted(self) -> bool:
        return bool(self._session.state.status == "interrupted")

    received_sigterm: bool = reading("_session.sigterm.received")

    @property
    def enable_validation(self) -> bool:
        return self._session.validates and self.limit_val_batches > 0

    # The model and its optimizers

    lightning_module: Any = reading("_session.module")
    model = lightning_module  # It is never a DDP wrapper.

    @property
    def optimizers(self) -> list[Any]:
        return self._session.optimizers.raw

    @optimizers.setter
    def optimizers(self, optimizers: list[Any]) -> None:
        self.strategy.optimizers = optimizers

    lr_scheduler_configs: list[Any] = reading("_session.optimizers.configs")
    strategy: Any = reading("_session.strategy")
    precision_plugin: Any = reading("_session.precision")
    precision: str = reading("_session.precision.precision")

    # Data

    train_dataloader: Any = _of_source("train", "collection")
    val_dataloaders: Any = _of_source("val", "collection")
    test_dataloaders: Any = _of_source("test", "collection")
    predict_dataloaders: Any = _of_source("predict", "collection")
    num_training_batches: Count = _of_source("train", "total")
    num_val_batches: list[Count] = _of_source("val", "counts")

    @property
    def num_sanity_val_batches(self) -> list[Count]:
        return [min(self.num_sanity_val_steps, count) for count in self.num_val_batches]

    num_test_batches: list[Count] = _of_source("test", "counts")
    num_predict_batches: list[Count] = _of_source("predict", "counts")

    # Metrics, loggers and callbacks

    callback_metrics: dict[str, Any] = _of_metrics("callback")
    logged_metrics: dict[str, Any] = _of_metrics("logged")
    progress_bar_metrics: dict[str, float] = _of_metrics("bar")

    @property
    def logger(self) -> Any:
        return next(iter(self.loggers), None)

    @logger.setter
    def logger(self, logger: Any) -> None:
        self.loggers = [logger] if logger else []

    @property
    def log_dir(self) -> str | None:
        """This is the first logger's folder. Every rank must read it together."""
        logger, folder = self.logger, self.default_root_dir
        if logger is not None:
            versioned = is_a(logger, "TensorBoardLogger", "CSVLogger")
            folder = logger.log_dir if versioned else logger.save_dir
        shared: str | None = self.strategy.broadcast(folder)
        return shared

    checkpoint_callbacks: list[Any] = _all("Checkpoint")
    checkpoint_callback: Any = _first("Checkpoint")
    early_stopping_callbacks: list[Any] = _all("EarlyStopping")
    early_stopping_callback: Any = _first("EarlyStopping")
    progress_bar_callback: Any = _first("ProgressBar")  # The default bar is trainbus's, and none.

    # Ranks

    @property
    def world_size(self) -> int:
        return max(self._session.engine.world_size, self._session.hardware.world_size)

    @property
    def global_rank(self) -> int:
        """Until the ranks have joined, the rank comes from the environment."""
        if self._session.engine.world_size == self.world_size:
            return self._session.engine.rank
        return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)

    @property
    def local_rank(self) -> int:
        return self.global_rank % self._ranks_per_node()

    @property
    def node_rank(self) -> int:
        return self.global_rank // self._ranks_per_node()

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    num_nodes: int = reading("_session.hardware.num_nodes")

    @property
    def device_ids(self) -> list[int]:
        return list(self._session.hardware.device_ids)

    @property
    def num_devices(self) -> int:
        return len(self._session.hardware.device_ids)

    def _ranks_per_node(self) -> int:
        if self._session.hardware.plugin is not None:
            return self.num_devices
        return int(os.environ.get("LOCAL_WORLD_SIZE") or self.world_size)
