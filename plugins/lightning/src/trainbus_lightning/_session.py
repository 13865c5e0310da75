"""The state that the trainer, its plugins and the stand-ins for Lightning's objects share."""

import functools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

import trainbus as tb
from trainbus_lightning._bridge._counters import STARTED, BatchCounts, Counters
from trainbus_lightning._bridge._hook_caller import HookCaller
from trainbus_lightning._bridge._signals import SigtermHandler
from trainbus_lightning._checkpoints._files import CheckpointFiles
from trainbus_lightning._checkpoints._slurm import Requeue
from trainbus_lightning._data._source import PREFIXES, Count, Source
from trainbus_lightning._flags._hardware import Hardware
from trainbus_lightning._flags._precision import Precision
from trainbus_lightning._library import Library, overrides
from trainbus_lightning._logs._metric_store import MetricStore

if TYPE_CHECKING:
    from trainbus_lightning._facade._attributes import Attributes


def reading(path: str) -> Any:
    """Return a property for a dotted path. torch could not compile `operator.attrgetter`."""
    names = path.split(".")
    return property(lambda self: functools.reduce(getattr, names, self))


@attrs.define(eq=False)
class Optimizers:
    """`wrapped` holds a LightningOptimizer for each of `raw`; `configs` has LRSchedulerConfigs."""

    raw: list[Any] = attrs.Factory(list)
    wrapped: list[Any] = attrs.Factory(list)
    configs: list[Any] = attrs.Factory(list)


@attrs.define(eq=False)
class Predictions:
    """Holds this rank's outputs and sample indices, for each loader."""

    returned: bool = False
    keep: bool = False
    by_loader: list[list[Any]] = attrs.Factory(list)
    indices: list[list[list[int]]] = attrs.Factory(list)
    current_indices: list[int] = attrs.Factory(list)

    @property
    def outputs(self) -> list[Any]:
        return self.by_loader[0] if len(self.by_loader) == 1 else self.by_loader


@attrs.frozen(eq=False, kw_only=True)
class Settings:
    """What the trainer's flags have decided for good."""

    hardware: Hardware
    precision: Precision
    plugins: list[Any]
    files: CheckpointFiles
    requeue: Requeue
    progress_bar: bool
    inference_mode: bool
    use_distributed_sampler: bool
    detect_anomaly: bool
    sigterm: SigtermHandler = attrs.Factory(SigtermHandler)


@attrs.define(eq=False)
class Progress:
    """What one run leaves to the next."""

    metrics: MetricStore
    optimizers: Optimizers = attrs.Factory(Optimizers)
    deepspeed: Any = None
    """This is DeepSpeed's own engine, once it has taken over the module."""
    counters: Counters = attrs.Factory(Counters)
    evaluated: dict[str, BatchCounts] = attrs.Factory(lambda: {f: BatchCounts() for f in PREFIXES})
    """For each kind of run, this counts the batches that it has evaluated."""
    loaded_path: Any = None


@attrs.define(eq=False)
class Run:
    """What holds in one run only. Its end, and a finder's trial, make a new one."""

    sweeping: bool = False
    accumulation: Any = None
    first_step: int = 0
    eval_results: list[dict[str, float]] = attrs.Factory(list)
    predictions: Predictions = attrs.Factory(Predictions)

    # A `.ckpt` file has these, and the run takes each when it has come that far.
    plugin_states: dict[str, Any] = attrs.Factory(dict)
    deepspeed_to_load: Path | None = None
    draws: list[dict[str, Any]] = attrs.Factory(list)
    loaders_restored: bool = False
    """If true, the training loaders know their place in a resumed epoch themselves."""
    restarting: bool = False
    """This is true from a resume that does not begin an epoch afresh, until that epoch ends."""

    epoch_length: Count = math.inf
    validated_at: float = 0.0
    skips_backward: bool = False
    epoch_aborted: bool = False
    batch_skipped: bool = False
    """If true, no hook of Lightning's is called for the running batch's update."""
    cuts: bool = False
    """If true, a plugin may run the batches in other passes."""
    repeats_closure: bool = False
    """This is true after a batch's backward pass, when only a closure can run its step again."""
    logged_step: int | None = None
    """The loggers got the latest batch's values under this step, if they got them."""
    loader_idx: int = 0
    ranks_in_step: bool = True
    """This is false during an evaluation's batches, if the ranks have different numbers of them."""
    backward_arguments: tuple[Any, ...] = ()
    """`manual_backward` got these by position."""
    gradients_shown: bool = False
    in_own_step: bool = False
    """If true, the module's own `optimizer_step` is running."""
    skip_request: tb.SkipUpdate | None = None


@attrs.define(eq=False, repr=False, slots=False)
class Session:
    """Joins those records with the trainer, and with the module and the data that it was given."""

    trainer: "Attributes"
    """A run asks this for whatever is a public property, because a subclass may override it."""
    library: Library
    state: Any
    settings: Settings
    progress: Progress
    run: Run = attrs.Factory(Run)
    engine: tb.Trainer = attrs.field(init=False)
    strategy: Any = attrs.field(init=False)

    # Only `_attaching` writes these.
    calls: HookCaller = attrs.field(init=False)
    module: Any = None
    run_datamodule: Any = None
    """Unlike `trainer.datamodule`, this is None in a run that was given loaders."""
    sources: dict[str, Source] = attrs.Factory(lambda: {p: Source(p) for p in PREFIXES.values()})
    automatic: bool = False
    clips_itself: bool = False
    validates: bool = False

    # These only read. A write names its record.
    hardware: ClassVar[Hardware] = reading("settings.hardware")
    precision: ClassVar[Precision] = reading("settings.precision")
    plugins: ClassVar[list[Any]] = reading("settings.plugins")
    files: ClassVar[CheckpointFiles] = reading("settings.files")
    requeue: ClassVar[Requeue] = reading("settings.requeue")
    sigterm: ClassVar[SigtermHandler] = reading("settings.sigterm")
    counters: ClassVar[Counters] = reading("progress.counters")
    metrics: ClassVar[MetricStore] = reading("progress.metrics")
    optimizers: ClassVar[Optimizers] = reading("progress.optimizers")
    evaluated: ClassVar[dict[str, BatchCounts]] = reading("progress.evaluated")

    @property
    def fitting(self) -> bool:
        return bool(self.state.fn == "fit")

    def set_stage(self, stage: str) -> None:
        self.state.stage = self.library.get("trainer.states.RunningStage")(stage)

    def batch_hook_owner(self, hook: str) -> Any:
        return self.run_datamodule if overrides(self.run_datamodule, hook) else self.module

    def between_epochs(self) -> bool:
        """Return whether no batch of an epoch has run yet, or else all of them have."""
        engine, counters = self.engine, self.counters
        at_an_end = not engine.progress.batch_idx or counters.is_last_batch
        return engine.window is None and (at_an_end or counters.epoch_phase != STARTED)

    def closes_window(self) -> bool:
        if self.run.skips_backward:
            return self.counters.is_last_batch
        window = self.engine.window
        return window is None or window.position == len(window.batches) - 1

    def validates_this_epoch(self) -> bool:
        every = self.trainer.check_val_every_n_epoch
        return self.trainer.enable_validation and not (every and (self.counters.epoch + 1) % every)

    def logs_this_step(self) -> bool:
        trainer, step = self.trainer, self.counters.windows + 1
        if self.engine.stage not in ("train", None):
            step = self.evaluated[self.state.fn.value].current
        every = trainer.log_every_n_steps
        return bool(every and (not step % every or trainer.should_stop))

    def save_if_requeued(self) -> None:
        if not self.run.sweeping:
            self.requeue.save_if_requested(self.trainer)

    def wants_to_stop(self) -> bool:
        trainer, counters = self.trainer, self.counters
        if not trainer.should_stop:
            return False
        epochs = trainer.min_epochs if trainer.min_epochs is not None else trainer.min_steps and 1
        return counters.epoch >= (epochs or 0) and counters.global_step >= (trainer.min_steps or 0)

    def out_of_steps(self) -> bool:
        return not self.run.sweeping and 0 <= self.trainer.max_steps <= self.counters.global_step
