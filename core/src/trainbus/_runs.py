"""Setting a run up, checking what can be checked, and tearing it down."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from trainbus import _data, _state
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._evaluation import STEPS, batch_limit, evaluate, start_training
from trainbus._limits import check_limits
from trainbus._loop import Loop
from trainbus._memory import Memory
from trainbus._module import Module, is_automatic, uncompiled
from trainbus._optimizers import read_optimizers
from trainbus._progress import OptimizerProgress, Progress, forget_unfinished
from trainbus._records import record
from trainbus._traits import Traits

if TYPE_CHECKING:
    from trainbus._trainer import Trainer


def fit(trainer: "Trainer", model: nn.Module, train: Any, val: Any, optimizers: object) -> None:
    if trainer.max_epochs is None and trainer.max_steps is None and not trainer.fast_dev_run:
        raise ConfigurationError("`fit` would never end. Give the trainer max_epochs or max_steps.")
    _data.check_loader(train, "training")
    named = {} if val is None else _data.named_loaders(val, "validation")
    named = {} if trainer.limit_val_batches == 0 else named
    _data.check_separate(train, named)
    if val is None and trainer.validate_every is not None:
        warnings.warn("validate_every is set, but `fit` got no validation data.", stacklevel=3)
    with _running(trainer, model, "fit", optimizers), torch.enable_grad():
        memory, hook = trainer._memory, trainer.hook
        _check_training(trainer, train, named)
        hook.place_model()
        hook.prepare_model()
        start_training(model)
        memory.switches = memory.switches or _state.switches(model)
        loader = hook.prepare_loader(train, "train")
        memory.cursor.attach(train, loader, batch_limit(trainer, "train"))
        memory.val = {name: hook.prepare_loader(data, "validate") for name, data in named.items()}
        trainer.loaders = {"train": {None: loader}, "validate": memory.val}
        lengths = trainer.all_gather(trainer.batches("train"))
        trainer._longest = None if None in lengths else max(lengths)
        if optimizers is not None or not trainer.optimizers:
            configure_optimizers(trainer, optimizers)
        finished = _finished(trainer)
        if memory.waiting is not None:
            trainer.load_state_dict(memory.waiting)
        hook.restore()
        if finished and _finished(trainer):
            warnings.warn(
                f"`fit` has nothing to do: this trainer has reached its {finished}. Raise "
                f"`trainer.{finished}` to carry on.",
                stacklevel=3,
            )
        if trainer._memory.resume is not None and (limit := _limit_reached(trainer)):
            trainer.notify(f"The resumed run is over already: it has reached its {limit}.")
        hook.tune(train)
        trainer._bus.wrap_steps(
            ("training_step", "validation_step") if named else ("training_step",)
        )
        try:
            with trainer.updates._counting():
                Loop(trainer).run()
        finally:
            memory.cursor.pause()


def evaluate_once(trainer: "Trainer", stage: str, model: nn.Module, data: Any) -> list[list[Any]]:
    named = _data.named_loaders(data, stage)
    if batch_limit(trainer, stage) == 0:
        raise ConfigurationError("`validate` would do nothing with limit_val_batches=0. Raise it.")
    with _running(trainer, model, stage):
        hook = trainer.hook
        _require(trainer, STEPS[stage])
        _check_not_empty(trainer, named, stage)
        hook.place_model()
        hook.prepare_model()
        if (waiting := trainer._memory.waiting) is not None:
            _state.apply_weights(model, trainer._bus.plugins, waiting)
        loaders = {name: hook.prepare_loader(loader, stage) for name, loader in named.items()}
        trainer.loaders = {stage: loaders}
        trainer._bus.wrap_steps((STEPS[stage],))
        return evaluate(trainer, stage, loaders)


def configure_optimizers(trainer: "Trainer", given: object) -> None:
    if given is None:
        if trainer.provider("configure_optimizers") is None:
            raise ConfigurationError(
                "There is no optimizer. Define `configure_optimizers` on a `trainbus.Module`, or "
                "pass `fit(..., optimizers=...)`."
            )
        given = trainer.hook.configure_optimizers()
    optimizers, schedulers = read_optimizers(given)
    if schedulers and trainer.provider("step_schedulers") is None:
        raise ConfigurationError(
            "A scheduler was given, but no plugin steps schedulers. Install and enable the "
            "`optim` plugin, or keep the scheduler on the model and step it yourself."
        )
    own = set(trainer.model.parameters())
    held = [p for o in optimizers for group in o.param_groups for p in group["params"]]
    # Bare tensors may be an engine's master copies.
    if own and own.isdisjoint(held) and any(isinstance(p, nn.Parameter) for p in held):
        warnings.warn(
            "No optimizer holds a parameter of this model, so the model will not change. Build "
            "the optimizer from the parameters of the model that is passed to `fit`.",
            stacklevel=4,
        )
    trainer.optimizers, trainer.schedulers = optimizers, schedulers
    trainer.updates._adopt(optimizers)
    counters = trainer.progress.optimizers
    counters[:] = [*counters, *(OptimizerProgress() for _ in optimizers)][: len(optimizers)]


@contextlib.contextmanager
def _running(
    trainer: "Trainer", model: nn.Module, stage: str, optimizers: object = None
) -> Iterator[None]:
    _check_start(trainer, model, stage)
    modules = [module for module in model.modules() if isinstance(module, Module)]
    owners = [module._trainer for module in modules]
    trainer._bind(model)
    error: BaseException | None = None
    try:
        for module in modules:
            module._trainer = trainer
        trainer.stage = "train" if stage == "fit" else stage
        trainer.loaders, trainer._total_steps = {}, ()
        active = {p.name: p.origin for p in trainer._bus.plugins if p.kind in ("plugin", "script")}
        record("run", stage=stage, plugins=active)
        _check_unique(trainer.plugins)
        trainer.hook.join_ranks()
        if stage == "fit":
            _remember(trainer, model)
        trainer.hook.setup(stage, optimizers)
        trainer._bus.check_names(trainer._bus.plugins, last=True)
        yield
    except BaseException as raised:
        error = raised
        if isinstance(error, SkipUpdate):
            error.add_note(
                "trainbus: SkipUpdate was raised with no update left to skip. Raise it before "
                "the parameters change, in `before_optimizer_step` at the latest."
            )
        raise
    finally:
        try:
            trainer._bus.teardown(error)
        finally:
            trainer.stage, error = None, None
            _outlive(trainer)
            for module, owner in zip(modules, owners, strict=True):
                if trainer.is_fork or (owner is not None and owner.stage is not None):
                    module._trainer = owner


def _check_unique(plugins: Any) -> None:
    for plugin in plugins.values():
        if unique := Traits.of(plugin).unique:
            twins = [name for name, other in plugins.items() if isinstance(other, type(plugin))]
            if len(twins) > 1:
                raise ConfigurationError(
                    f"{type(plugin).__name__} is listed twice, as {twins[0]!r} and {twins[1]!r}. "
                    + (unique if isinstance(unique, str) else "List it once.")
                )


def _outlive(trainer: "Trainer") -> None:
    """Keep loaders with workers out of the trainer's reference cycles.

    The cycle collector would close their queues first, and then wait 5 s for each worker.
    """
    loaders = (loader for stage in trainer.loaders.values() for loader in stage.values())
    if held := [loader for loader in loaders if _data.holds_workers(loader)]:
        if trainer._held is not None:
            trainer._held.detach()
        trainer._held = weakref.finalize(trainer, held.clear)


def _remember(trainer: "Trainer", model: nn.Module) -> None:
    """Carry on with the model of the last fit, or start over with another."""
    memory = trainer._memory
    if memory.model is not None and uncompiled(memory.model) is not uncompiled(model):
        trainer._memory = Memory(waiting=memory.offered)
        trainer.progress, trainer.optimizers, trainer.schedulers = Progress(), [], []
        trainer.hook.start_over()
    trainer._memory.model, trainer._memory.offered, trainer._stop = model, None, False
    forget_unfinished(trainer.progress, trainer._memory.batches_done)


def _finished(trainer: "Trainer") -> str | None:
    """Return the limit that an earlier fit of this trainer reached."""
    earlier = trainer._memory.resume is None and trainer._memory.batches_done
    return _limit_reached(trainer) if earlier else None


def _limit_reached(trainer: "Trainer") -> str | None:
    progress = trainer.progress
    reached = {"max_epochs": progress.epoch, "max_steps": progress.step}
    for name, count in reached.items():
        if (limit := getattr(trainer, name)) is not None and count >= limit:
            return None if trainer.fast_dev_run else name
    return None


def _check_start(trainer: "Trainer", model: object, stage: str) -> None:
    if trainer.stage is not None:
        raise ConfigurationError(
            f"`{stage}` was called while this trainer is running. From inside a hook, use a "
            f"scratch trainer: `trainer.fork([]).{stage}(...)`."
        )
    if not isinstance(model, nn.Module):
        raise ConfigurationError(
            f"The model must be an instance of `torch.nn.Module`, but it is {model!r:.80}."
        )
    if uncompiled(model) is not model and isinstance(uncompiled(model), Module):
        warnings.warn(
            "The steps of a `torch.compile`d Module run on the original, so they are not "
            "compiled. Call `model.compile()`, or compile its submodules.",
            stacklevel=6,
        )
    check_limits(trainer)


def _check_training(trainer: "Trainer", train: Any, val: _data.Loaders) -> None:
    step = _require(trainer, "training_step")
    if val:
        _require(trainer, "validation_step")
    if not is_automatic(trainer.model):
        if "optimizer_idx" in step.arguments:
            raise ConfigurationError(
                "`training_step` asks for `optimizer_idx`, but under manual optimization it runs "
                "once a batch. Remove the argument and use `self.optimizers()`."
            )
    elif _require(trainer, "train_batch").plugin == "core":
        raise ConfigurationError(
            "The model uses automatic optimization, but no active plugin provides it. Install and "
            "enable the `optim` plugin, or set `automatic_optimization = False` on the model."
        )
    _check_not_empty(trainer, {None: train}, "training")
    _check_not_empty(trainer, val, "validation")


def _check_not_empty(trainer: "Trainer", loaders: _data.Loaders, what: str) -> None:
    for name, loader in loaders.items():
        # One rank's share may be empty. The loop finds out if all are.
        if trainer.world_size == 1 and _data.length(loader) == 0:
            raise _data.empty(loader, f"{what} data" if name is None else f"{what} loader {name!r}")


def _require(trainer: "Trainer", hook: str) -> Any:
    if provider := trainer.provider(hook):
        return provider
    model = uncompiled(trainer.model)
    name = type(model).__name__
    advice = f"Define it on a `trainbus.Module`, or use `@trainer.provide({hook!r})`."
    if hasattr(model, hook) and not isinstance(model, Module):
        advice = f"{name} has that method, but only a subclass of `trainbus.Module` has hooks."
    elif listeners := trainer.listeners(hook):
        advice = f"{listeners[0].plugin!r} only listens to it: mark that `@trainbus.provides`."
    raise ConfigurationError(f"Nothing provides `{hook}` for {name}. {advice}")
