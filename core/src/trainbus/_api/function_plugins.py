"""Single functions as plugins, for `trainer.on` and `trainer.provide`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import attrs

from trainbus import options
from trainbus._bus.plugin import Plugin
from trainbus._bus.signatures import Implementation, Precedence, Spec, read_implementation
from trainbus._errors import ConfigurationError
from trainbus._markers import PROJECT
from trainbus._state.progress import Progress

# Counting by the trainer's own counters keeps the rhythm across a resume.
_COUNTERS: dict[str, Callable[[Progress], int]] = {
    "batch_start": lambda progress: progress.batches.ready,
    "batch_end": lambda progress: progress.batches.ready,
    "step_end": lambda progress: progress.step,
    "epoch_start": lambda progress: progress.epoch + 1,
    "epoch_end": lambda progress: progress.epoch + 1,
}

SHAPING = frozenset({
    "prepare_model", "prepare_loader", "wrap_step", "before_zero_grad", "before_backward",
    "after_backward", "sync_gradients", "prepare_gradients", "transform_gradients",
})  # fmt: skip
"""Listeners on these hooks are taken to change the result, so they follow into a fork."""


def script_plugin(
    name: str, spec: Spec, function: Callable[..., Any], *, provider: bool, every: int = 1
) -> Plugin:
    options.count(least=1).check(every, "every")
    marks = getattr(function, f"{PROJECT}_impl", {})
    implementation = read_implementation(
        spec, name, function, marks, Precedence.EXPLICIT if provider else None
    )
    if every > 1:
        if implementation.role == "wrapper":
            raise ConfigurationError(
                f"The wrapper {implementation} cannot skip calls. Remove `every`."
            )
        implementation = _every_nth_call(implementation, every)
    plugin = Plugin(name, None, "script", "script")
    plugin.implementations.append(implementation)
    return plugin


def _every_nth_call(implementation: Implementation, every: int) -> Implementation:
    calls = itertools.count(1)
    counter = _COUNTERS.get(implementation.hook, lambda _: next(calls))
    extra = ("trainer", "applied") if implementation.hook == "step_end" else ("trainer",)
    arguments = (
        *implementation.arguments,
        *(name for name in extra if name not in implementation.arguments),
    )
    trainer_at, wanted = arguments.index("trainer"), len(implementation.arguments)
    applied_at = arguments.index("applied") if implementation.hook == "step_end" else None

    @functools.wraps(implementation.function)
    def sometimes(*values: Any) -> Any:
        progress = values[trainer_at].progress
        if counter(progress) % every == 0 and (applied_at is None or values[applied_at]):
            return implementation.function(*values[:wanted])
        return None

    return attrs.evolve(implementation, function=sometimes, arguments=arguments)
