"""The trainer's read-only attributes, which modules and callbacks use."""

import math
from typing import Any

from trainbus_lightning._callbacks import of_kind
from trainbus_lightning._flags import Flags
from trainbus_lightning._library import is_a
from trainbus_lightning._loading import load_training
from trainbus_lightning._log import Results
from trainbus_lightning._session import Session
from trainbus_lightning._source import Count
from trainbus_lightning._training import Training


class Attributes(Flags):
    """Each property has the meaning that it has on Lightning's trainer."""

    _session: Session
    default_root_dir: str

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

    @property
    def estimated_stepping_batches(self) -> Count:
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

    # The stage

    @property
    def state(self) -> Any:
        return self._session.state

    @property
    def training(self) -> bool:
        return self._session.is_in("train")

    @property
    def sanity_checking(self) -> bool:
        return self._session.is_in("sanity_check")

    @property
    def validating(self) -> bool:
        return self._session.is_in("validate")

    @property
    def testing(self) -> bool:
        return self._session.is_in("test")

    @property
    def predicting(self) -> bool:
        return self._session.is_in("predict")

    @property
    def evaluating(self) -> bool:
        return self._session.is_in("sanity_check", "validate", "test")

    @property
    def interrupted(self) -> bool:
        return bool(self._session.state.status == "interrupted")

    @property
    def received_sigterm(self) -> bool:
        return self._session.sigterm.received

    @property
    def enable_validation(self) -> bool:
        return self._session.validation_enabled

    # The model and its optimizers

    @property
    def lightning_module(self) -> Any:
        return self._session.module

    model = lightning_module  # It is never a DDP wrapper.

    @property
    def optimizers(self) -> list[Any]:
        return self._session.optimizers.raw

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
    def _results(self) -> Any:
        return None if self.state.stage is None else Results(self._session)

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
        return self._session.world_size

    @property
    def global_rank(self) -> int:
        return self._session.global_rank

    @property
    def local_rank(self) -> int:
        return self.global_rank % self._session.ranks_per_node

    @property
    def node_rank(self) -> int:
        return self.global_rank // self._session.ranks_per_node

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
