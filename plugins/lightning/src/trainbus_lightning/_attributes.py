"""The trainer's attributes, which modules, callbacks and the run itself read."""

import datetime
import os
from typing import Any

from trainbus_lightning._callbacks import of_kind
from trainbus_lightning._library import is_a
from trainbus_lightning._partial_api import PartialAPI
from trainbus_lightning._session import Session
from trainbus_lightning._source import Count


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
        return self._session.counters.global_step

    @property
    def current_epoch(self) -> int:
        return self._session.counters.epoch

    @property
    def is_last_batch(self) -> bool:
        return self._session.counters.is_last_batch

    # The stage

    @property
    def state(self) -> Any:
        return self._session.state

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

    @property
    def received_sigterm(self) -> bool:
        return self._session.sigterm.received

    @property
    def enable_validation(self) -> bool:
        return self._session.validates and self.limit_val_batches > 0

    # The model and its optimizers

    @property
    def lightning_module(self) -> Any:
        return self._session.module

    model = lightning_module  # It is never a DDP wrapper.

    @property
    def optimizers(self) -> list[Any]:
        return self._session.optimizers.raw

    @optimizers.setter
    def optimizers(self, optimizers: list[Any]) -> None:
        self.strategy.optimizers = optimizers

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return self._session.optimizers.configs

    @property
    def strategy(self) -> Any:
        return self._session.strategy

    @property
    def precision_plugin(self) -> Any:
        return self._session.precision

    @property
    def precision(self) -> str:
        return self._session.precision.precision

    # Data

    @property
    def train_dataloader(self) -> Any:
        return self._session.sources["train"].collection

    @property
    def val_dataloaders(self) -> Any:
        return self._session.sources["val"].collection

    @property
    def test_dataloaders(self) -> Any:
        return self._session.sources["test"].collection

    @property
    def predict_dataloaders(self) -> Any:
        return self._session.sources["predict"].collection

    @property
    def num_training_batches(self) -> Count:
        return self._session.training_batches

    @property
    def num_val_batches(self) -> list[Count]:
        return self._session.sources["val"].counts

    @property
    def num_sanity_val_batches(self) -> list[Count]:
        return [min(self.num_sanity_val_steps, count) for count in self.num_val_batches]

    @property
    def num_test_batches(self) -> list[Count]:
        return self._session.sources["test"].counts

    @property
    def num_predict_batches(self) -> list[Count]:
        return self._session.sources["predict"].counts

    # Metrics, loggers and callbacks

    @property
    def callback_metrics(self) -> dict[str, Any]:
        return self._session.metrics.read().callback

    @property
    def logged_metrics(self) -> dict[str, Any]:
        return self._session.metrics.read().logged

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return self._session.metrics.read().bar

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

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return of_kind(self.callbacks, "Checkpoint")

    @property
    def checkpoint_callback(self) -> Any:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[Any]:
        return of_kind(self.callbacks, "EarlyStopping")

    @property
    def early_stopping_callback(self) -> Any:
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> Any:
        """This is None unless `callbacks` holds a bar, because the default bar is trainbus's."""
        return next(iter(of_kind(self.callbacks, "ProgressBar")), None)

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

    @property
    def num_nodes(self) -> int:
        return self._session.hardware.num_nodes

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
