"""The `profiler` flag: Lightning's own profilers time the run, under Lightning's names."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import trainbus as tb
from trainbus_lightning._bridge._hook_caller import HookCaller
from trainbus_lightning._errors import refusal
from trainbus_lightning._library import Library, is_exactly, overrides

Wrapper = Generator[None, Any, Any]

_NAMED = {"simple": "SimpleProfiler", "advanced": "AdvancedProfiler", "pytorch": "PyTorchProfiler"}
_FETCHES = {
    "train": "[_TrainingEpochLoop].train_dataloader_next",
    "val": "[_EvaluationLoop].val_next",
    "test": "[_EvaluationLoop].test_next",
    "predict": "[_PredictionLoop].predict_next",
}


def choose(library: Library, flag: Any) -> Any:
    if not flag:
        return library.get("profilers.PassThroughProfiler")()
    if isinstance(flag, str) and flag.lower() in _NAMED:
        return library.get(f"profilers.{_NAMED[flag.lower()]}")()
    if not hasattr(flag, "profile"):
        raise refusal(
            f"profiler={flag!r:.80} is not allowed. Give one of {list(_NAMED)}, or an instance of "
            "Lightning's `Profiler`."
        )
    return flag


def is_on(trainer: Any) -> bool:
    return not is_exactly(trainer.profiler, "PassThroughProfiler")


def timed_batches(trainer: Any, prefix: str, batches: Iterator[Any]) -> Iterator[Any]:
    while True:
        with trainer.profiler.profile(_FETCHES[prefix]):
            try:
                batch = next(batches)
            except StopIteration:
                return
        yield batch


def _strategy_action(trainer: Any, name: str) -> str:
    return f"[Strategy]{trainer.strategy.__class__.__name__}.{name}"


class ProfiledCaller(HookCaller):
    """Times each hook that someone has overridden."""

    def module(self, hook: str, *arguments: Any, **options: Any) -> Any:
        with self._trainer.profiler.profile(self._action(self._module, hook)):
            return super().module(hook, *arguments, **options)

    def step(self, hook: str, *arguments: Any) -> Any:
        # PyTorchProfiler counts each action that ends in a step's name, so there is only this one.
        action = _strategy_action(self._trainer, hook)
        with self._trainer.profiler.profile(action), self._precision.forward_context():
            return super().module(hook, *arguments)

    def _bound(self, owner: Any, hook: str, *first: Any) -> Callable[..., Any]:
        function, action = super()._bound(owner, hook, *first), self._action(owner, hook)

        def timed(*arguments: Any, **options: Any) -> Any:
            with self._trainer.profiler.profile(action):
                return function(*arguments, **options)

        return timed

    def _action(self, owner: Any, hook: str) -> str:
        if hasattr(owner, "state_key"):
            return f"[Callback]{owner.state_key}.{hook}"
        family = "LightningModule" if owner is self._module else "LightningDataModule"
        return f"[{family}]{type(owner).__name__}.{hook}"


def _timing(action: Callable[[Any], str]) -> Any:
    def timed(self: "Profiling") -> Wrapper:
        with self._trainer.profiler.profile(action(self._trainer)):
            return (yield)

    return tb.hookimpl(wrapper=True)(timed)


class Profiling:
    """Times the parts of the loop that are no hook of Lightning's."""

    name = "lightning-profiling"
    traits = tb.Traits(skips_alike=True)

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._epoch = contextlib.ExitStack()

    def fork(self) -> "Profiling":
        return Profiling(self._trainer)

    @tb.hookimpl(wrapper=True)
    def epoch_start(self, trainer: tb.Trainer) -> Wrapper:
        result = yield
        if not trainer.is_fork:  # A finder's trial may run inside an epoch that is being timed.
            self._epoch.enter_context(self._trainer.profiler.profile("run_training_epoch"))
        return result

    @tb.hookimpl(wrapper=True)
    def epoch_end(self) -> Wrapper:
        self._epoch.close()
        return (yield)

    fit_end = teardown = epoch_end

    train_batch = _timing(lambda _: "run_training_batch")
    transfer_batch = _timing(lambda trainer: _strategy_action(trainer, "batch_to_device"))
    backward = _timing(lambda trainer: _strategy_action(trainer, "backward"))

    @tb.hookimpl(wrapper=True)
    def optimizer_step(self, model: Any) -> Wrapper:
        if overrides(model, "optimizer_step"):  # Then it is timed as a hook, under the same name.
            return (yield)
        action = f"[LightningModule]{type(model).__name__}.optimizer_step"
        with self._trainer.profiler.profile(action):
            return (yield)
