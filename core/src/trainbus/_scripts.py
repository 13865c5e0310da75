"""Single functions as plugins, for `trainer.on` and `trainer.provide`."""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainbus._errors import ConfigurationError
from trainbus._limits import check_count
from trainbus._markers import PROJECT
from trainbus._plugin import Plugin
from trainbus._progress import Progress
from trainbus._signatures import Implementation, Spec, read_implementation

if TYPE_CHECKING:
    from trainbus._trainer import Trainer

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
    check_count("every", every, least=1)
    options = getattr(function, f"{PROJECT}_impl", {})
    link = read_implementation(spec, name, function, options, 0 if provider else None)
    if every > 1:
        if link.role == "wrapper":
            raise ConfigurationError(f"The wrapper {link} cannot skip calls. Remove `every`.")
        link = _thinned(link, every)
    plugin = Plugin(name, None, "script", "script")
    plugin.implementations.append(link)
    return plugin


def _thinned(link: Implementation, every: int) -> Implementation:
    calls = itertools.count(1)
    counter = _COUNTERS.get(link.hook, lambda _: next(calls))
    extra = ("trainer", "applied") if link.hook == "step_end" else ("trainer",)
    arguments = (*link.arguments, *(name for name in extra if name not in link.arguments))
    trainer_at, wanted = arguments.index("trainer"), len(link.arguments)
    applied_at = arguments.index("applied") if link.hook == "step_end" else None

    @functools.wraps(link.function)
    def sometimes(*values: Any) -> Any:
        trainer: Trainer = values[trainer_at]
        if counter(trainer.progress) % every == 0 and (applied_at is None or values[applied_at]):
            return link.function(*values[:wanted])
        return None

    return Implementation(link.hook, link.plugin, sometimes, arguments, link.role, 0, link.options)
