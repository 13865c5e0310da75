"""A plugin that writes down each hook call."""

import inspect
from collections.abc import Generator, Mapping
from typing import Any

import attrs

from trainbus import hookspecs as core_hookspecs
from trainbus._api.trainer import Trainer
from trainbus._bus.signatures import Spec, read_specs
from trainbus._bus.suggestions import meant_hook
from trainbus._errors import ConfigurationError
from trainbus._markers import hookimpl


@attrs.frozen
class HookCall:
    """One call, and where the trainer stood. `arguments` are the live objects, less `closure`."""

    hook: str
    arguments: Mapping[str, Any]
    stage: str | None
    epoch: int
    batch_idx: int
    step: int


class HookRecorder:
    """A plugin that records each call of some hooks as it begins, and changes nothing.

    Args:
        hooks: The hooks' names. With none, it records all.
        hookspecs: A plugin's `hookspecs`, to record its hooks too.
    """

    def __init__(self, *hooks: str, hookspecs: object = ()) -> None:
        self.calls: list[HookCall] = []
        self.hookspecs = tuple(hookspecs) if isinstance(hookspecs, (list, tuple)) else (hookspecs,)
        specs = {
            spec.name: spec
            for namespace in (core_hookspecs, *self.hookspecs)
            for spec in read_specs(namespace)
        }
        for hook in hooks or specs:
            if hook not in specs:
                meant = meant_hook(hook, tuple(specs))
                hint = f"Did you mean `{meant}`?" if meant else "For a plugin's, pass `hookspecs=`."
                raise ConfigurationError(f"There is no hook named {hook!r}. {hint}")
            setattr(self, f"record_{hook}", self._listener(specs[hook]))

    @property
    def names(self) -> list[str]:
        """The hook of each call."""
        return [call.hook for call in self.calls]

    def fork(self) -> None:
        """Stay out of scratch runs."""

    def _listener(self, spec: Spec) -> Any:
        names = [name for name in spec.arguments if name != "closure"]

        def listen(trainer: Trainer, *values: Any) -> None:
            progress = trainer.progress
            place = trainer.stage, progress.epoch, progress.batch_idx, progress.step
            self.calls.append(HookCall(spec.name, dict(zip(names, values, strict=True)), *place))

        # A listener would hear of an action only after the hooks inside it, and not if it raised.
        def wrap(*values: Any) -> Generator[None, Any, Any]:
            listen(*values)
            return (yield)

        function: Any = listen if spec.kind == "chain" else wrap
        function.__signature__ = inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.POSITIONAL_ONLY) for n in ("trainer", *names)]
        )
        return hookimpl(function, specname=spec.name, wrapper=function is wrap, tryfirst=True)
