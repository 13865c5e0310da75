"""The trainer: the object that scripts call and plugins cooperate through."""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from trainbus import options
from trainbus._api.attachment import Attachment
from trainbus._api.function_plugins import SHAPING
from trainbus._api.module import Module, attached
from trainbus._api.registry import Registry
from trainbus._bus.bus import Bus
from trainbus._bus.hooks import Hooks
from trainbus._bus.signatures import Implementation
from trainbus._errors import ConfigurationError
from trainbus._loops import lifecycle, preflight
from trainbus._loops.evaluate import evaluate, stream
from trainbus._state.devices import choose_device
from trainbus._state.limits import RULES, Limits
from trainbus._state.loaders import Loaders, holds_workers, length, named_loaders
from trainbus._state.log_router import LogRouter
from trainbus._state.progress import Progress
from trainbus._state.run_state import RunState, Training
from trainbus._state.total_steps import total_steps
from trainbus._state.window import Window
from trainbus._undo.undo import Undo
from trainbus._update.optimizer_config import Schedule
from trainbus._update.updates import Updates
from trainbus.inspection import uncompiled

F = TypeVar("F", bound=Callable[..., Any])
Data = Iterable[Any] | Mapping[str, Iterable[Any]]


def _field(name: str, doc: str | None = None) -> Any:
    """Return a property that stands for a field of the trainer's `RunState`."""

    def write(self: "Trainer", value: object) -> None:
        if name == "optimizers" and value:
            raise ConfigurationError("To replace optimizers, call `trainer.configure_optimizers`.")
        setattr(self._state, name, value)

    # `operator.attrgetter` is quicker, but torch cannot compile a step that reads through it.
    return property(lambda self: getattr(self._state, name), write, doc=doc)


def _limit(name: str) -> Any:
    """Return a property that stands for one of the trainer's `Limits`."""

    def write(self: "Trainer", value: object) -> None:
        # Between runs the next start checks it. In a run these two are only compared with.
        compared = name in ("max_epochs", "max_steps") and isinstance(value, (int, float))
        if self.stage is not None and not compared:
            RULES[name].check(value, name)
        setattr(self._state.limits, name, value)
        self._state.known_total = ()

    doc = f"The argument `{name}`. A hook may change it."
    return property(lambda self: getattr(self._state.limits, name), write, doc=doc)


class Trainer:
    """Runs the loop and emits the hooks.

    Args:
        plugins: Plugin objects, modules, or the names of installed plugins.
        max_epochs: Stop after this many epochs in all. Like every limit it is an attribute, which
            can be changed from a hook, or before another `fit`.
        max_steps: Stop after this many updates in all.
        validate_every: Validate after every so many updates, in place of each epoch's end.
        limit_train_batches: End each epoch after this many batches.
        limit_val_batches: Take this many batches from each validation loader; 0 turns it off.
        fast_dev_run: Run one epoch, with one batch (or this many) from each loader.
        device: "auto" takes torch's accelerator, such as CUDA or MPS, or else the CPU.
        autoload: Whether installed plugins that ask to be active are. `resume` is in any case.
        disable: Names of plugins to leave out.
    """

    max_epochs: int | None = _limit("max_epochs")
    max_steps: int | None = _limit("max_steps")
    validate_every: int | None = _limit("validate_every")
    limit_train_batches: int | None = _limit("limit_train_batches")
    limit_val_batches: int | None = _limit("limit_val_batches")
    fast_dev_run: bool | int = _limit("fast_dev_run")

    device: torch.device = _field("device", "The device that this process trains on.")
    rank: int = _field("rank", "This process's number among the ranks, from 0.")
    world_size: int = _field("world_size", "How many ranks train together.")
    is_fork: bool = _field("is_fork", "Whether this is a scratch trainer from `fork`.")
    model: Any = _field("model", "The model of the running or the latest run.")
    stage: str | None = _field("stage", '"train", "validate", "test" or "predict"; None if idle.')
    interrupted: bool = _field("interrupted", "Whether this rank's fit has had an `interrupt`.")
    current_hook: str | None = _field("current_hook", "The running hook's name, or None.")
    window: Window | None = _field("window", "The batches of the running update.")
    loaders: Mapping[str, Loaders] = _field("loaders", "The prepared loaders, by stage and name.")
    progress: Progress = _field("progress", "The counters: `epoch`, `batch_idx`, `step` and more.")
    optimizers: Sequence[Optimizer] = _field("optimizers", "The optimizers of the training.")
    schedulers: Sequence[Schedule] = _field("schedulers", "A `Schedule` for each scheduler.")

    def __init__(
        self,
        plugins: Iterable[object] = (),
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        validate_every: int | None = None,
        limit_train_batches: int | None = None,
        limit_val_batches: int | None = None,
        fast_dev_run: bool | int = False,
        device: str | torch.device = "auto",
        autoload: bool = True,
        disable: Iterable[str] = (),
    ) -> None:
        limits = Limits(
            max_epochs, max_steps, validate_every, limit_train_batches, limit_val_batches,
            fast_dev_run,
        )  # fmt: skip
        limits.check()
        options.flag().check(autoload, "autoload", of="Trainer")
        self.run_state = self._state = RunState(limits, choose_device(device))
        """The record behind most of these attributes, for plugins of the engine tier."""
        self._bus = Bus(self._state, lambda: self)
        self._bus.error_handlers["metrics_ready"] = self._state.interrupt
        self._logs = LogRouter(self._state, self._bus)
        self.hook = self._bus.hook
        self.updates = Updates(self._state, self._bus, self._logs)
        self._state.hook = self.hook
        self._registry = Registry(self._state, self._bus)
        self._registry.activate(plugins, autoload=autoload, disable=disable)
        self._keep_workers: Any = None
        self._attachment = Attachment(self, self._state, self._logs)
        if self._bus.active.expected_ranks and (expected := self.hook.expected_ranks()):
            self.rank, self.world_size = expected

    def fit(
        self,
        model: nn.Module,
        train: Iterable[Any],
        val: Data | None = None,
        *,
        optimizers: object = None,
    ) -> dict[str, float]:
        """Train until a limit or `stop`, and return the latest metrics.

        Another call with the same model carries on; one with another model starts over.

        Args:
            model: A `trainbus.Module`, or any other module if plugins provide its steps.
            train: The training data: a DataLoader, or any other iterable of batches.
            val: The validation data: such an iterable, or a dict of them by name.
            optimizers: They replace `configure_optimizers`, in any form that the hook may return.
        """
        named = {} if val is None else named_loaders(val, "validation")
        preflight.check_fit_arguments(self._state.limits, train, named)
        with self._using(model, "fit"):
            lifecycle.fit(self._state, self._bus, self.updates, train, named, optimizers)
        return dict(self.metrics)

    def validate(self, model: nn.Module, data: Data) -> dict[str, float]:
        """Run `validation_step` over a loader or a dict of them, and return the latest metrics.

        Args:
            model: A `trainbus.Module`, or any other module if plugins provide its steps.
            data: A DataLoader or other iterable of batches, or a dict of them by name.
        """
        self._evaluate("validate", model, data)
        return dict(self.metrics)

    def test(self, model: nn.Module, data: Data) -> dict[str, float]:
        """Run `test_step` over a loader or a dict of them, and return the latest metrics.

        Args:
            model: A `trainbus.Module`, or any other module if plugins provide its steps.
            data: A DataLoader or other iterable of batches, or a dict of them by name.
        """
        self._evaluate("test", model, data)
        return dict(self.metrics)

    def predict(self, model: nn.Module, data: Data) -> Any:
        """Return a list of each batch's output, on the CPU; for named loaders, a dict of lists.

        Args:
            model: A `trainbus.Module`, or any other module if plugins provide its steps.
            data: A DataLoader or other iterable of batches, or a dict of them by name.
        """
        outputs = self._evaluate("predict", model, data)
        return dict(zip(data, outputs, strict=True)) if isinstance(data, Mapping) else outputs[0]

    def stream_predictions(self, model: nn.Module, data: Data) -> Generator[Any, None, None]:
        """Yield each batch's output, on the CPU, and keep none; for named loaders, with the name.

        The run lasts until the generator is used up or closed. Each rank yields its own share.

        Args:
            model: A `trainbus.Module`, or any other module if plugins provide its steps.
            data: A DataLoader or other iterable of batches, or a dict of them by name.
        """
        named, state, bus = named_loaders(data, "predict"), self._state, self._bus
        with (
            self._using(model, "predict"),
            lifecycle.evaluation_run(state, bus, "predict", named) as ready,
            contextlib.closing(stream(state, bus, ready)) as outputs,
            contextlib.suppress(GeneratorExit),
        ):
            for name, output in outputs:
                yield output if name is None else (name, output)

    def stop(self) -> None:
        """End the fit after the running window."""
        self._state.stop_requested = True

    def interrupt(self, error: Exception | None = None) -> None:
        """Stop a fit that is to be resumed. A validation is cut short, and run again on resuming.

        Args:
            error: An error to raise once the run is saved, or at once if no plugin would save it.
        """
        self._state.interrupt(error)

    def on(self, hook: str, *, every: int = 1, fork: bool | None = None) -> Callable[[F], F]:
        """Return a decorator that has a function called whenever `hook` is emitted.

        Args:
            hook: The hook's name, such as "step_end". The function names the hook's arguments that
                it wants.
            every: Call the function only every so many times that the hook is emitted.
            fork: Whether the function also runs in scratch trainers, such as the learning-rate
                finder's. By default it does if its hook prepares the run or changes gradients.
        """
        follows = hook in SHAPING if fork is None else options.flag().check(fork, "fork")
        return self._registry.decorator(hook, provider=False, every=every, follows=follows)

    def provide(self, hook: str) -> Callable[[F], F]:
        """Return a decorator that makes a function the provider of the action `hook`."""
        return self._registry.decorator(hook, provider=True, every=1, follows=True)

    def add_hookspecs(self, namespace: object) -> None:
        """Add the hooks that a class or module declares with `hookspec`."""
        self._bus.add_specs(namespace)
        self._registry.register()

    def fork(self, plugins: Iterable[object] = (), **limits: Any) -> "Trainer":
        """Return a scratch trainer with the plugins that shape training, plus `plugins`."""
        if unknown := set(limits) - set(RULES):
            raise ConfigurationError(
                f"`fork` takes the limits {list(RULES)}, not {sorted(unknown)}."
            )
        scratch: Trainer = Trainer(device=self.device, autoload=False, **limits)
        scratch.is_fork = True
        scratch._registry.inherit(self._registry, plugins)
        return scratch

    @property
    def plugins(self) -> Mapping[str, Any]:
        """The active plugins by name, in call order."""
        return {plugin.name: plugin.target for plugin in self._registry.listed}

    def provider(self, hook: str) -> Implementation | None:
        """Return who does an action's work: its `plugin` name and the `arguments` it asks for."""
        return self._bus.provider(hook)

    def listeners(self, hook: str) -> list[Implementation]:
        """Return a hook's wrappers and listeners, in call order."""
        return self._bus.listeners(hook)

    def explain(self, model: nn.Module | None = None) -> str:
        """Return what runs in a step, in order, as text. Before `fit`, pass the model."""
        from trainbus_tools.explain import explain  # noqa: PLC0415 (training needs no tool)

        if model is None or model is self.model:
            return explain(self._bus, self.model)
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"`explain` takes a `torch.nn.Module`, but got {model!r:.80}.")
        if self.stage is not None:
            raise ConfigurationError("A running trainer explains its own model. Call `explain()`.")
        with self._registry.trying(model):
            return explain(self._bus, model)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric. Reading it waits for the device if any is buffered."""
        self.hook.flush_metrics(self._state.training.metrics)
        return self._state.training.metrics

    @property
    def total_steps(self) -> int | None:
        """How many updates the whole training makes if none is skipped; None if unknowable."""
        if "train" not in self.loaders and (self.stage == "train" or not self.optimizers):
            raise ConfigurationError(
                "`total_steps` depends on the training data. Read it in `configure_optimizers` "
                "or a later hook."
            )
        return total_steps(self._state, self._bus)

    def batches(self, stage: str) -> int | None:
        """Return how many batches one pass of `stage` takes in this run; None if unsized."""
        limit = self._state.limits.batches(stage)
        sizes = [length(loader, limit) for loader in self.loaders.get(stage, {}).values()]
        return None if None in sizes else sum(size or 0 for size in sizes)

    def log(
        self,
        name: str,
        value: Any,
        *,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str = "mean",
        batch_size: int | None = None,
        prog_bar: bool = False,
    ) -> None:
        """Hand a value to the plugin that collects metrics.

        Args:
            name: The metric's name.
            value: A number, a vector, a matrix, a torchmetrics object, or a mapping of these.
            on_step: Whether to report it for each update. That is the default inside a training
                step.
            on_epoch: Whether to report it for each epoch or evaluation. That is the default
                elsewhere. With both, the names end in `_step` and `_epoch`.
            reduce_fx: How to join the values of several batches: "mean", "sum", "min" or "max".
            batch_size: The value's weight in a mean. By default it is the batch's number of rows.
            prog_bar: Whether to show it in the progress bar.
        """
        self._logs.log(name, value, on_step, on_epoch, reduce_fx, batch_size, prog_bar)

    def holding_logs(self) -> AbstractContextManager[None]:
        """Return a context in which `log` only lists its calls, which `torch.compile` can trace.

        They are emitted when it is left.
        """
        return self._logs

    def capturing_logs(self) -> AbstractContextManager[list[dict[str, Any]]]:
        """Return a context that yields a list of the `log` calls made in it, and emits none.

        Each is a dict of the call's arguments, which `log(**call)` passes on.
        """
        return self._logs.capturing()

    def notify(self, message: str) -> None:
        """Log `message`, and show it wherever progress is shown."""
        self._bus.notify(message)

    def barrier(self) -> None:
        """Wait for every rank."""
        self.hook.rank_group(self.current_hook).barrier()

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Return rank `source`'s value on every rank."""
        return self.hook.rank_group(self.current_hook).broadcast(value, source)

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order. Tensors keep their gradients."""
        return list(self.hook.rank_group(self.current_hook).all_gather(value))

    def reduce(self, value: Any, op: str = "mean") -> Any:
        """Return the "mean", "sum", "min" or "max" of a number or tensor over the ranks."""
        if op not in ("mean", "sum", "min", "max"):
            raise ConfigurationError(f'op={op!r} is unknown. Use "mean", "sum", "min" or "max".')
        return self.hook.rank_group(self.current_hook).reduce(value, op)

    def configure_optimizers(self, optimizers: object = None) -> None:
        """Replace the optimizers and schedulers; by default, by asking the hook again."""
        if self.window is not None or not self.optimizers or self.stage is None:
            raise ConfigurationError(
                "Optimizers can be replaced only in a fit: in `tune`, or between windows, as in "
                "`step_end`. Between fits, pass `fit(..., optimizers=...)`."
            )
        lifecycle.configure_optimizers(self._state, self._bus, self.updates, optimizers)

    def preserve_random(self, *owners: object) -> AbstractContextManager[None]:
        """Return a context that restores the global random streams, and the owners' generators."""
        named = {str(number): owner for number, owner in enumerate(owners)}
        return self._state.streams_of(named, {}).preserved()

    def remember(self, *others: object, weights: bool = False, deep: bool = False) -> Undo:
        """Return a function that puts the run back as it is now. It is a context too.

        It covers the model's buffers, extra state and modules' attributes, the random streams and
        generators, the counters of updates, and what plugins return from `before_attempt`.

        Args:
            others: More to put back: another model, an optimizer, an object with a `state_dict`,
                any other object's attributes, or the variables that a function names.
            weights: Whether to add the trainable parameters with their gradients, the optimizers,
                the schedulers, and the modules' modes and hooks. The copies are in host memory.
            deep: Whether to follow long containers and your own classes' objects too, and with
                `weights` to add the frozen parameters. Large ones go to a temporary file.
        """
        return Undo(self._state, self._bus, others, weights=weights, deep=deep)

    def state_dict(self, *, copy: bool = False) -> dict[str, Any]:
        """Return all that an exact resume needs.

        Args:
            copy: Whether to copy the tensors. Otherwise training goes on to change them.
        """
        state = self._resuming("state_dict").trainer_state()
        return deepcopy(state) if options.flag().check(copy, "copy") else state

    def rewind(self, state: Mapping[str, Any], *, repeat_data: bool = True) -> None:
        """Go back to `state` once the running window or epoch has ended. Call it on all ranks.

        The weights, optimizers, schedulers, `progress.step` and the plugins' states go back.

        Args:
            state: What `state_dict(copy=True)` returned earlier in this training.
            repeat_data: Whether the data goes back too. With False the data, the random streams,
                the metrics and the logs carry on.
        """
        options.flag().check(repeat_data, "repeat_data")
        self._resuming("rewind").rewind_trainer(state, bool(repeat_data))

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        *,
        replay_workers: bool = True,
        new_schedule: bool = True,
        new_data: bool = False,
    ) -> None:
        """Make `fit` carry on from `state`. Before the first fit, the state waits for its model.

        Inside a fit it repeats the data as `rewind` does. Between windows, as in `step_end`, it
        loads at once; from an epoch's or an evaluation's hook, when that has ended.

        Args:
            state: What `state_dict` returned.
            replay_workers: Whether to replay a loader whose workers draw random numbers. False is
                quicker, but their augmentation then differs for the rest of the epoch.
            new_schedule: Whether the script's rates, options and schedules replace the saved ones
                where they differ. The optimizers keep their moments.
            new_data: Whether the training data may be other data than the saved run's.
        """
        given = {"replay_workers": replay_workers, "new_schedule": new_schedule}
        self._resuming("load_state_dict").load_trainer_state(
            state, given | {"new_data": new_data}, self.current_hook
        )

    def _resuming(self, method: str) -> Hooks:
        if "trainer_state" not in self._bus.provided:
            raise ConfigurationError(
                f"`{method}` needs the plugin 'resume', which is not active. Install the package "
                "trainbus-resume, as with `pip install ./plugins/resume`, and do not disable it."
            )
        return self.hook

    def _evaluate(self, stage: str, model: nn.Module, data: Data) -> list[list[Any]]:
        named = named_loaders(data, stage)
        state, bus = self._state, self._bus
        with self._using(model, stage), lifecycle.evaluation_run(state, bus, stage, named) as ready:
            return evaluate(state, bus, stage, ready)

    @contextlib.contextmanager
    def _using(self, model: nn.Module, stage: str) -> Iterator[None]:
        """Join this trainer and `model` for one run."""
        preflight.check_start(self._state, model, stage)
        if uncompiled(model) is not model and isinstance(uncompiled(model), Module):
            warnings.warn(
                "The steps of a `torch.compile`d Module run on the original, so they are not "
                "compiled. Call `model.compile()`, or compile its submodules.",
                stacklevel=4,
            )
        self._bus.get_trainer = weakref.ref(self)
        self._registry.bind(model)
        try:
            with attached(model, self._attachment):
                yield
        finally:
            self._keep_workers_out_of_cycles()

    def _keep_workers_out_of_cycles(self) -> None:
        """The cycle collector would close workers' queues first, and then wait 5 s for each."""
        loaders = (loader for stage in self.loaders.values() for loader in stage.values())
        if held := [loader for loader in loaders if holds_workers(loader)]:
            if self._keep_workers is not None:
                self._keep_workers.detach()
            self._keep_workers = weakref.finalize(self, held.clear)

    def __del__(self) -> None:
        """Untie the trainer's parts from the model, so that each is freed when its owner goes."""
        if sys.is_finalizing() or "_attachment" not in vars(self):
            return
        state, training = self._state, self._state.training
        models = [
            None if model is None else weakref.ref(model) for model in (state.model, training.model)
        ]
        self._registry.unbind()
        training.model = None
        if self._keep_workers is not None:
            state.loaders, training.val, training.val_sources = {}, {}, {}
            training.cursor.attach(None, ())
        kind, parts = type(self), {k: v for k, v in vars(self).items() if k != "_attachment"}

        def revive(attachment: Attachment) -> Trainer:
            trainer: Trainer = object.__new__(kind)
            vars(trainer).update(parts, _attachment=attachment)
            trainer._bus.get_trainer = weakref.ref(trainer)
            model, training.model = (None if held is None else held() for held in models)
            if training.model is None and models[1] is not None:
                state.training, state.optimizers, state.schedulers = Training(), [], []
                state.progress, trainer.updates.handles = Progress(), ()
            trainer._registry.bind(model)
            return trainer

        self._attachment.revive = revive
