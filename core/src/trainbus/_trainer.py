"""The trainer: the object that scripts call and plugins cooperate through."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from trainbus import _lineup, _runs, _state, hookspecs
from trainbus._bus import Bus
from trainbus._data import Loaders, length
from trainbus._defaults import Defaults, Uncollected
from trainbus._errors import ConfigurationError
from trainbus._evaluation import batch_limit
from trainbus._explain import explain
from trainbus._held_logs import HeldLogs, drop
from trainbus._limits import LEAST, check_limits, choose_device
from trainbus._loop import Window
from trainbus._memory import Memory
from trainbus._module import Module, uncompiled
from trainbus._optimizers import Schedule
from trainbus._plugin import Plugin
from trainbus._progress import Progress
from trainbus._randomness import Streams
from trainbus._records import record
from trainbus._resume import place_of
from trainbus._scripts import SHAPING, script_plugin
from trainbus._signatures import Implementation
from trainbus._updates import Updates

F = TypeVar("F", bound=Callable[..., Any])
Data = Iterable[Any] | Mapping[str, Iterable[Any]]


class Trainer:
    """Runs the loop and emits the hooks.

    Args:
        plugins: Plugin objects, modules, or the names of installed plugins.
        max_epochs: Stop after this many epochs in all. Like every limit it is an attribute, which
            can be raised before another `fit`.
        max_steps: Stop after this many updates in all.
        validate_every: Validate after every so many updates, in place of each epoch's end.
        limit_train_batches: End each epoch after this many batches.
        limit_val_batches: Take this many batches from each validation loader; 0 turns it off.
        fast_dev_run: Run one epoch, with one batch (or this many) from each loader.
        device: "auto" takes CUDA, then MPS, then the CPU.
        autoload: Whether installed plugins that ask to be active are.
        disable: Names of plugins to leave out.
    """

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
        self.max_epochs = max_epochs
        self.max_steps = max_steps
        self.validate_every = validate_every
        self.limit_train_batches = limit_train_batches
        self.limit_val_batches = limit_val_batches
        self.fast_dev_run = fast_dev_run
        check_limits(self)
        self.device = choose_device(device)
        self.rank = 0
        self.world_size = 1
        self.is_fork = False
        self.model: Any = None
        self.stage: str | None = None
        """"train", "validate", "test" or "predict"; None outside a run."""
        self.current_hook: str | None = None
        self.window: Window | None = None
        self.loaders: Mapping[str, Loaders] = {}
        """The run's prepared loaders, by stage and then by name. A single one's name is None."""
        self.progress = Progress()
        self.optimizers: Sequence[Optimizer] = []
        self.schedulers: Sequence[Schedule] = []
        self._memory = Memory()
        self._stop = False
        self._longest: int | None = None  # the most batches that any rank has in an epoch
        self._held: Any = None
        self._total_steps: tuple[int | None, ...] = ()
        self._log: Callable[..., object] = drop
        self._held_logs = HeldLogs(self)
        self._bus = Bus(self, trace=os.environ.get("TRAINBUS_TRACE", "0") not in ("", "0"))
        self.hook = self._bus.hook
        self.updates = Updates(self)
        self._bus.add_specs(hookspecs)
        self._own = [Plugin("core", Defaults(self), "core", "core")]
        self._uncollected = Plugin("core (log)", Uncollected(), "core", "core")
        self._scripts: list[tuple[Plugin, bool]] = []  # each with whether it follows into a fork
        self._listed = _lineup.line_up(plugins, autoload=autoload, disable=disable)
        _lineup.check_requirements(self._listed)
        self._register()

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
        `optimizers` takes the place of `configure_optimizers`, in any of its forms.
        """
        _runs.fit(self, model, train, val, optimizers)
        return dict(self.metrics)

    def validate(self, model: nn.Module, data: Data) -> dict[str, float]:
        """Run `validation_step` over a loader or a dict of them, and return the latest metrics."""
        _runs.evaluate_once(self, "validate", model, data)
        return dict(self.metrics)

    def test(self, model: nn.Module, data: Data) -> dict[str, float]:
        """Run `test_step` over a loader or a dict of them, and return the latest metrics."""
        _runs.evaluate_once(self, "test", model, data)
        return dict(self.metrics)

    def predict(self, model: nn.Module, data: Data) -> Any:
        """Return a list of each batch's output, on the CPU; for named loaders, a dict of lists."""
        outputs = _runs.evaluate_once(self, "predict", model, data)
        return dict(zip(data, outputs, strict=True)) if isinstance(data, Mapping) else outputs[0]

    def stop(self) -> None:
        """End the fit after the running window."""
        self._stop = True

    def on(self, hook: str, *, every: int = 1, fork: bool | None = None) -> Callable[[F], F]:
        """Return a decorator that makes a function listen to `hook`, on every `every`-th call.

        `fork` says whether it follows into scratch trainers. By default it does if it listens
        to a hook that prepares the run or changes gradients.
        """
        return self._attach(hook, False, every, hook in SHAPING if fork is None else fork)

    def provide(self, hook: str) -> Callable[[F], F]:
        """Return a decorator that makes a function the provider of the action `hook`."""
        return self._attach(hook, True, 1, True)

    def add_hookspecs(self, namespace: object) -> None:
        """Add the hooks that a class or module declares with `hookspec`."""
        self._bus.add_specs(namespace)
        self._register()

    def fork(self, plugins: Iterable[object] = (), **limits: Any) -> "Trainer":
        """Return a scratch trainer with the plugins that shape training, plus `plugins`."""
        if unknown := set(limits) - {*LEAST, "fast_dev_run"}:
            raise ConfigurationError(
                f"`fork` takes the limits {list(LEAST)}, not {sorted(unknown)}."
            )
        scratch = Trainer(device=self.device, autoload=False, **limits)
        scratch.is_fork = True
        for namespace in self._bus.namespaces:
            scratch._bus.add_specs(namespace)
        inherited = _lineup.forked(self._listed)
        scratch._listed = _lineup.line_up(plugins, autoload=False, disable=(), inherited=inherited)
        scratch._scripts = [(plugin, True) for plugin, follows in self._scripts if follows]
        scratch._register()
        return scratch

    @property
    def plugins(self) -> Mapping[str, Any]:
        """The active plugins by name, in call order."""
        return {plugin.name: plugin.target for plugin in self._listed}

    def provider(self, hook: str) -> Implementation | None:
        """Return who does an action's work: its `plugin` name and the `arguments` it asks for."""
        return next((link for link in self._bus.chain(hook) if link.role == "provider"), None)

    def listeners(self, hook: str) -> list[Implementation]:
        """Return a hook's wrappers and listeners, in call order."""
        return [link for link in self._bus.chain(hook) if link.role != "provider"]

    def explain(self, model: nn.Module | None = None) -> str:
        """Return what runs in a step, in order, as text. Before `fit`, pass the model."""
        return explain(self, model)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric. Reading it waits for the device if any is buffered."""
        self.hook.flush_metrics(self._memory.metrics)
        return self._memory.metrics

    @property
    def total_steps(self) -> int | None:
        """How many updates the whole training makes if none is skipped; None if unknowable."""
        if not self._total_steps:
            if "train" not in self.loaders:
                raise ConfigurationError(
                    "`total_steps` depends on the training data. Read it in `configure_optimizers` "
                    "or a later hook."
                )
            totals = [] if self.max_steps is None else [self.max_steps]
            epochs = 1 if self.fast_dev_run else self.max_epochs
            batches = self._longest
            if epochs is not None and batches is not None:
                # Each epoch makes a step at least, so later ones than `max_steps` cannot matter.
                sizes = map(self.hook.window_size, range(min([epochs, *totals])))
                totals.append(sum(-(-batches // size) for size in sizes))
            self._total_steps = (min(totals, default=None),)
        return self._total_steps[0]

    def batches(self, stage: str) -> int | None:
        """Return how many batches one pass of `stage` takes in this run; None if unsized."""
        limit = batch_limit(self, stage)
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
        """Hand a value to the plugin that collects metrics."""
        self._log(
            name, value, on_step, on_epoch, reduce_fx, batch_size, prog_bar, self.current_hook, self
        )

    def holding_logs(self) -> AbstractContextManager[None]:
        """Return a context in which `log` only lists its calls, which `torch.compile` can trace.

        They are emitted when it is left.
        """
        return self._held_logs

    def notify(self, message: str) -> None:
        """Log `message`, and show it wherever progress is shown."""
        record("notice", message=message)
        self.hook.notice(message)

    def barrier(self) -> None:
        """Wait for every rank."""
        self.hook.ranks_barrier()

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Return rank `source`'s value on every rank."""
        return self.hook.ranks_broadcast(value, source)

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order."""
        return list(self.hook.ranks_all_gather(value))

    def reduce(self, value: Any, op: str = "mean") -> Any:
        """Return the "mean", "sum", "min" or "max" of a number or tensor over the ranks."""
        if op not in ("mean", "sum", "min", "max"):
            raise ConfigurationError(f'op={op!r} is unknown. Use "mean", "sum", "min" or "max".')
        return self.hook.ranks_reduce(value, op)

    def configure_optimizers(self, optimizers: object = None) -> None:
        """Replace the optimizers and schedulers, from `tune`; by default, by asking the hook."""
        if self.current_hook != "tune":
            raise ConfigurationError("Optimizers can be replaced only in the `tune` hook.")
        _runs.configure_optimizers(self, optimizers)

    def preserve_random(self, *owners: object) -> AbstractContextManager[None]:
        """Return a context that restores the global random streams, and the owners' generators."""
        return Streams(self.device, {str(n): owner for n, owner in enumerate(owners)}).preserved()

    def state_dict(self) -> dict[str, Any]:
        """Return all that an exact resume needs. As in torch, its tensors are the live ones."""
        memory = self._memory
        if memory.waiting is not None:
            return dict(memory.waiting)
        if memory.model is None or self.window is not None:
            raise ConfigurationError(
                "A trainer has a state between windows, once `fit` has begun. Take it in "
                "`save_point`, or after `fit`."
            )
        metrics = dict(self.metrics)
        state = _state.gather(self, memory.model, self._listed)
        if memory.resume is not None:
            random, data = memory.resume["random"], memory.resume["data"]
        else:
            random, data = (
                memory.streams(self.device, memory.model).capture(),
                place_of(memory.cursor, self.world_size),
            )
        return state | {"metrics": metrics, "random": random, "data": data}

    def load_state_dict(self, state: Mapping[str, Any], *, replay_workers: bool = True) -> None:
        """Make `fit` carry on from `state`. Before the first fit, the state waits for its model.

        A loader with workers is replayed up to its place even if it has a `state_dict`, which
        leaves out the workers' random states. `replay_workers=False` trades those for speed.
        """
        _state.check_keys(state)
        memory = self._memory
        if not replay_workers:
            state = {**state, "data": {**state["data"], "replay_workers": False}}
        if self.window is not None:
            raise ConfigurationError("A state cannot be loaded inside a window. Use `restore`.")
        if memory.model is None or not self.optimizers:
            memory.waiting = state
            return
        _state.apply(self, memory.model, self._listed, state)
        memory.cursor.release()
        memory.resume = {"random": state["random"], "data": state["data"]}
        memory.waiting, memory.metrics = None, dict(state["metrics"])
        memory.offered = state if self.stage is None else None
        memory.batches_done = self.progress.batches.completed

    def _route_logs(self) -> None:
        if self._held_logs.depth:
            self._log = self._held_logs.hold
        else:
            self._log = drop if self.updates.replaying else self._bus.live.log_value or drop

    def _attach(self, hook: str, provider: bool, every: int, fork: bool) -> Callable[[F], F]:
        spec = self._bus.spec(hook)

        def attach(function: F) -> F:
            name = _lineup.free_name(getattr(function, "__name__", "script"), self._bus.plugins)
            plugin = script_plugin(name, spec, function, provider=provider, every=every)
            self._scripts.append((plugin, fork))
            try:
                self._register()
            except ConfigurationError:
                self._scripts.pop()
                raise
            return function

        return attach

    def _bind(self, model: nn.Module) -> None:
        """Make `model` the one that hooks are given, and attach its own hooks."""
        before = self.model, self._own
        original = uncompiled(model)
        hooks = [Plugin("model", original, "", "model")] if isinstance(original, Module) else []
        self.model, self._own = model, [self._own[0], *hooks]
        try:
            self._register()
        except BaseException:
            self.model, self._own = before
            raise

    def _register(self) -> None:
        for plugin in self._listed:
            for namespace in plugin.declared("hookspecs"):
                self._bus.add_specs(namespace)
        plugins = [*self._own, *self._listed, *(plugin for plugin, _ in self._scripts)]
        self._bus.register(plugins, fallback=None if self.is_fork else self._uncollected)
