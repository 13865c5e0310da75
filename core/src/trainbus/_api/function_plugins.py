"""Single functions as plugins, for `trainer.on` and `trainer.provide`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import attrs

from trainbus import options
from trainbus._bus.plugin import Plugin
from trainbus._bus.signatures import Implementation, Precedence, Spec, read_implementation
from trainbus._errors import ConfigurationError
from trainbus._markers import PROJECT
from trainbus._state.progress import Progress
from trainbus._state.run_state import RunState

# On these hooks `every` goes by the trainer's own counters. On the others it counts the calls.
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
    "transform_batch", "loss_terms",
})  # fmt: skip
"""Listeners on these hooks are taken to change the result, so they follow into a fork."""


@attrs.frozen(eq=False)
class AttachedFunction:
    """A function that a script has attached to a hook."""

    function: Callable[..., Any]
    spec: Spec
    provider: bool
    every: int
    follows_into_forks: bool

    def as_plugin(self, name: str, state: RunState) -> Plugin:
        options.count(least=1).check(self.every, "every")
        marks = getattr(self.function, f"{PROJECT}_impl", {})
        precedence = Precedence.EXPLICIT if self.provider else None
        implementation = read_implementation(self.spec, name, self.function, marks, precedence)
        if self.every > 1:
            implementation = _every_nth_call(implementation, self.every, state)
        plugin = Plugin(name, None, "script", "script")
        plugin.implementations.append(implementation)
        return plugin

    def redefines(self, other: "AttachedFunction") -> bool:
        """Return whether this is `other` defined again, as when a notebook's cell is run again.

        Closures from one factory or loop share their code, and two functions of one script are
        compiled together. Both kinds stay distinct.
        """
        new, old = inspect.unwrap(self.function), inspect.unwrap(other.function)
        if self.spec.name != other.spec.name or not (
            hasattr(new, "__code__") and hasattr(old, "__code__")
        ):
            return False
        same_name = (new.__module__, new.__qualname__) == (old.__module__, old.__qualname__)
        if not same_name or new.__code__ is old.__code__ or _compiled_together(new, old):
            return False
        return new.__name__ not in ("<lambda>", "_") or new.__code__ == old.__code__


def _compiled_together(new: Any, old: Any) -> bool:
    code, other, frame = new.__code__, old.__code__, inspect.currentframe()
    if code.co_filename != other.co_filename:
        return False
    if new.__globals__.get("__file__") == code.co_filename:
        return bool(code.co_firstlineno != other.co_firstlineno)
    while frame is not None and not {id(code), id(other)} <= set(map(id, _nested(frame.f_code))):
        frame = frame.f_back
    return frame is not None


def _nested(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _nested(inner)


def _every_nth_call(implementation: Implementation, every: int, state: RunState) -> Implementation:
    if implementation.role == "wrapper":
        raise ConfigurationError(f"The wrapper {implementation} cannot skip calls. Remove `every`.")
    hook, function, wanted = implementation.hook, implementation.function, implementation.arguments
    key = f"{hook} {implementation.plugin}"
    arguments = (*wanted, "applied") if hook == "step_end" and "applied" not in wanted else wanted

    @functools.wraps(function)
    def sometimes(*values: Any) -> Any:
        if hook == "step_end" and not values[arguments.index("applied")]:
            return None
        if hook in _COUNTERS:
            count = _COUNTERS[hook](state.progress)
        else:
            count = state.call_counts[key] = state.call_counts.get(key, 0) + 1
        return None if count % every else function(*values[: len(wanted)])

    return attrs.evolve(implementation, function=sometimes, arguments=arguments)
