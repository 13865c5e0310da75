"""All that the trainer, its plugins and the stand-ins for Lightning's objects share."""

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import trainbus as tb
from trainbus_lightning._calls import Calls
from trainbus_lightning._counters import Counters
from trainbus_lightning._data import Count, Source
from trainbus_lightning._evaluation import Predictions
from trainbus_lightning._hardware import Hardware
from trainbus_lightning._library import Library, overrides
from trainbus_lightning._log import Results
from trainbus_lightning._logbook import Logbook
from trainbus_lightning._optimizers import Optimizers
from trainbus_lightning._precision import Precision
from trainbus_lightning._signals import Termination
from trainbus_lightning._strategy import Strategy
from trainbus_lightning._updates import Updates

if TYPE_CHECKING:
    from trainbus_lightning._trainer import Trainer

PREFIXES = ("train", "val", "test", "predict")


class Session:
    """It lasts as long as its trainer. Each run has a trainbus trainer of its own, `engine`."""

    engine: tb.Trainer
    calls: Calls
    counters: Counters
    trainer: "Trainer"

    def __init__(
        self, trainer: "Trainer", library: Library, hardware: Hardware, precision: Precision
    ) -> None:
        self.trainer, self.library = trainer, library
        self.hardware, self.precision = hardware, precision
        self.plugins: list[Any] = []
        self.progress_bar = self.inference_mode = self.use_distributed_sampler = True
        self.detect_anomaly = False
        self.state = library.get("trainer.states.TrainerState")()
        self.termination = Termination()
        self.strategy, self.updates = Strategy(self), Updates(self)
        self.logbook, self.results = Logbook(self), Results(self)
        self.counters, self.optimizers = Counters(), Optimizers()

        # The run
        self.module: Any = None
        self.supplier: Any = None
        """The data module that this run was given."""
        self.sources = {prefix: Source(self, prefix, None) for prefix in PREFIXES}
        self.fitting = self.sweeping = self.automatic = self.schedules = False
        self.clips_itself = self.steps_itself = self.validates = False
        self.accumulation: Any = None
        self.first_step = 0
        self.training_batches: Count = math.inf
        self.loaded_path: Any = None
        self.plugin_states: dict[str, Any] = {}
        self.outcome: list[dict[str, float]] = []
        self.predictions = Predictions()

        # The place in it
        self.epoch_length: Count = math.inf
        self.loaders_restored = False
        """Whether the training loaders know the place in a resumed epoch themselves."""
        self.abandoned = False
        """Whether the rest of the epoch is left out."""
        self.muted = False
        """Whether the running batch is left out, so that no hook hears of its update."""
        self.loader_idx = self.eval_batch_idx = 0
        self.ranks_in_step = True
        """False inside the batches of an evaluation, if ranks have different numbers of them."""

    @property
    def datamodule(self) -> Any:
        """The latest data module. As in Lightning, it hears of runs that were given loaders too."""
        return self.trainer.datamodule

    def study_module(self) -> None:
        """Note what the steps depend on. `setup` may still have changed it."""
        module = self.module
        self.automatic = self.schedules = module.automatic_optimization
        self.steps_itself = self.automatic and overrides(module, "optimizer_step")
        self.clips_itself = any(
            overrides(module, hook) for hook in ("configure_gradient_clipping", "clip_gradients")
        )
        self.validates = self.sources["val"].defined and overrides(module, "validation_step")

    def set_stage(self, stage: str) -> None:
        self.state.stage = self.library.get("trainer.states.RunningStage")(stage)

    def step(self, hook: str, *arguments: Any) -> Any:
        if self.precision.precision == "32-true":
            return self.calls.module(hook, *arguments)
        with self.precision.forward_context():
            return self.calls.module(hook, *arguments)

    def load_training(self, *, reopen: bool = False) -> None:
        """Have the training loaders, and know from their length when to validate."""
        trainer, source = self.trainer, self.sources["train"]
        if not (trainer.limit_train_batches and source.load()):
            return
        count, interval = source.counts[0], trainer.val_check_interval
        self.training_batches = count
        if isinstance(interval, int):
            if interval > count and trainer.check_val_every_n_epoch and trainer.enable_validation:
                raise tb.ConfigurationError(
                    f"val_check_interval={interval}, but an epoch has {count} batches. Lower it, "
                    "or count across epochs with check_val_every_n_epoch=None."
                )
            trainer.val_check_batch = interval
        elif count == math.inf and interval != 1:
            raise tb.ConfigurationError(
                f"val_check_interval={interval} is a fraction, but the training data has no "
                "length. Give a number of batches."
            )
        else:
            trainer.val_check_batch = count if interval == 1 else int(count * interval)
            trainer.val_check_batch = max(1, trainer.val_check_batch)
        # Lightning begins a pass here, and so draws a seed, even if the epoch begins another.
        source.open()
        if reopen:
            source.close()

    def closes_window(self) -> bool:
        window = self.engine.window
        return window is None or window.position == len(window.batches) - 1

    def validates_this_epoch(self) -> bool:
        every = self.trainer.check_val_every_n_epoch
        return self.trainer.enable_validation and not (every and (self.counters.epoch + 1) % every)

    def logs_this_step(self) -> bool:
        trainer, scope = self.trainer, self.logbook.scope
        step = self.counters.windows if scope is None or scope.training else self.eval_batch_idx
        every = trainer.log_every_n_steps
        return bool(every and (not (step + 1) % every or trainer.should_stop))

    def wants_to_stop(self) -> bool:
        trainer, counters = self.trainer, self.counters
        if not trainer.should_stop:
            return False
        epochs = trainer.min_epochs if trainer.min_epochs is not None else trainer.min_steps and 1
        return counters.epoch >= (epochs or 0) and counters.global_step >= (trainer.min_steps or 0)

    def out_of_steps(self) -> bool:
        return not self.sweeping and 0 <= self.trainer.max_steps <= self.counters.global_step

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """Train without callbacks, loggers, schedulers or limits, and leave no count behind."""
        trainer = self.trainer
        dummies = [self.library.get("loggers.logger.DummyLogger")()] if trainer.loggers else []
        changes: list[tuple[object, dict[str, Any]]] = [
            (trainer, {"callbacks": [], "loggers": dummies, "should_stop": False}),
            (self, {"counters": Counters(), "logbook": Logbook(self), "schedules": False}),
            (self, {"optimizers": self.optimizers, "abandoned": False, "sweeping": True}),
            (trainer, {"accumulate_grad_batches": trainer.accumulate_grad_batches}),
        ]
        with contextlib.ExitStack() as undo:
            undo.callback(self.calls.forget)
            for owner, values in changes:
                undo.callback(vars(owner).update, {name: vars(owner)[name] for name in values})
                vars(owner).update(values)
            self.sources["train"].close()
            self.calls.forget()
            yield
