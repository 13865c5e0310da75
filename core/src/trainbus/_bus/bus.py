"""A trainer's hooks: who implements each, in what order, and how they are called."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import attrs

from trainbus._bus import dispatch
from trainbus._bus.hooks import ActiveHooks, Hooks
from trainbus._bus.plugin import Plugin
from trainbus._bus.signatures import Implementation, Precedence, Spec, in_hook_order, read_specs
from trainbus._bus.suggestions import meant_hook
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._logging import record
from trainbus._markers import ONLY_FOR

_NOTE = "trainbus: raised in "


class Place(dispatch.Ambient, Protocol):
    """Where the run stands, for traces and for the notes on errors."""

    rank: int
    stage: str | None
    progress: Any


class Bus:
    """Holds the specs and the plugins, and makes `hook` and `active` from them.

    `get_trainer` returns what implementations get as `trainer`. The bus never looks inside it.
    A new `get_trainer` takes effect at the next `register`.
    """

    def __init__(self, place: Place, get_trainer: Callable[[], Any]) -> None:
        self.hook = Hooks()
        self.active = ActiveHooks()
        self.provided: set[str] = set()
        """The actions that have a provider."""
        self.specs: dict[str, Spec] = {}
        self.namespaces: list[Any] = []
        self.plugins: Sequence[Plugin] = ()
        self.result_watchers: dict[str, Callable[[Any], None]] = {}
        """By action, who is told a plugin's provider's result before any listener can fail."""
        self._teardown_errors: list[BaseException] = []
        self.error_handlers: dict[str, Any] = {"teardown": self._teardown_errors.append}
        """By event, who gets a listener's error. Unless that raises, the other listeners run."""
        self._place = place
        self.get_trainer = get_trainer
        self._trace = os.environ.get("TRAINBUS_TRACE", "0") not in ("", "0")
        self._call_order: dict[str, list[Implementation]] = {}
        self._chosen: list[Implementation] = []  # These are as they were before `wrap_step`.
        self._wrapped_steps: dict[str, Callable[..., Any]] = {}
        self._call_wrappers: list[Implementation] = []

    def add_specs(self, namespace: Any) -> None:
        if namespace in self.namespaces:
            return
        specs = read_specs(namespace)
        if taken := [spec.name for spec in specs if spec.name in self.specs]:
            raise ConfigurationError(
                f"{namespace!r} declares `{taken[0]}`, which is a hook already. Rename it."
            )
        self.specs.update({spec.name: spec for spec in specs})
        self.namespaces.append(namespace)

    def spec(self, name: str) -> Spec:
        if name in self.specs:
            return self.specs[name]
        meant = meant_hook(name, tuple(self.specs)) if isinstance(name, str) else None
        hint = f"Did you mean `{meant}`?" if meant else f"The hooks are: {', '.join(self.specs)}."
        raise ConfigurationError(f"There is no hook named {name!r}. {hint}")

    def provider(self, name: str) -> Implementation | None:
        return next((i for i in self._call_order[self.spec(name).name] if i.is_provider), None)

    def listeners(self, name: str) -> list[Implementation]:
        return [i for i in self._call_order[self.spec(name).name] if not i.is_provider]

    def notify(self, message: str) -> None:
        record("notice", message=message)
        self.hook.notice(message)

    def check_names(self, plugins: Iterable[Plugin], *, final: bool) -> None:
        for plugin in plugins:
            plugin.check_names(tuple(self.specs), final=final)

    def register(self, plugins: Sequence[Plugin]) -> None:
        """Make `plugins` the active set, in this order. If that fails, the old set stays."""
        for plugin in plugins:
            plugin.match(self.specs)
        offered = [i for plugin in plugins for i in plugin.implementations]
        used = {i.hook for i in offered if i.role != "wrapper"}
        implementations = [i for i in offered if used & getattr(i.function, ONLY_FOR, used)]
        providers = _choose_providers(implementations)
        self.check_names(plugins, final=False)
        self.plugins = plugins
        self._chosen = [*providers, *(i for i in implementations if not i.is_provider)]
        self.provided = {provider.hook for provider in providers}
        self._call_wrappers = [i for i in implementations if i.hook == "wrap_call"]
        self._rebuild()

    def wrap_steps(self, *names: str) -> None:
        """Let `wrap_step` replace the providers of these hooks, until `teardown`."""
        providers = {i.hook: i.function for i in self._chosen if i.is_provider}
        for name in filter(providers.__contains__, names):
            step = self.hook.wrap_step(providers[name], name)
            if step is not providers[name]:
                self._wrapped_steps[name] = step
        if self._wrapped_steps:
            self._rebuild()

    def teardown(self, error: BaseException | None) -> None:
        """Emit `teardown`. A listener's failure never hides the error that ended the run."""
        self._teardown_errors.clear()
        try:
            self.hook.teardown(error)
        except Exception as raised:  # It is a wrapper's, since the listeners' are collected.
            self._teardown_errors.append(raised)
        finally:
            if self._wrapped_steps:
                self._wrapped_steps.clear()
                self._rebuild()
        failures = self._teardown_errors[:]
        self._teardown_errors.clear()
        if first := error or next(iter(failures), None):
            for failure in failures:
                if failure is not first:
                    first.add_note(f"trainbus: teardown also failed: {failure!r}")
            if first is not error:
                raise first

    def clear(self) -> None:
        """Let go of every plugin, until the next `register`."""
        self.plugins, self._chosen, self._call_wrappers, self._call_order = (), [], [], {}
        vars(self.hook).clear()
        vars(self.active).update(dict.fromkeys(self.specs, False))

    def _rebuild(self) -> None:
        listed: dict[str, list[Implementation]] = {name: [] for name in self.specs}
        for each in self._chosen:
            ready = self._after_wrap_call(self._in_full(each) if each.is_provider else each)
            listed[each.hook].append(self._handling_errors(ready))
        for name, spec in self.specs.items():
            order = self._call_order[name] = in_hook_order(listed[name])
            observed = self._trace or (self._call_wrappers and order)
            active = observed or any(i.precedence is not Precedence.CORE for i in order)
            setattr(self.hook, name, self._caller(spec, listed[name]))
            setattr(self.active, name, bool(active))

    def _in_full(self, provider: Implementation) -> Implementation:
        function = self._wrapped_steps.get(provider.hook, provider.function)
        if provider.hook in self.result_watchers and provider.precedence != Precedence.CORE:
            function = _reporting(function, self.result_watchers[provider.hook])
        same = function is provider.function
        return provider if same else attrs.evolve(provider, function=function)

    def _handling_errors(self, listener: Implementation) -> Implementation:
        caught: Any = BaseException if listener.hook == "teardown" else Exception
        if listener.role != "listener" or not (handle := self.error_handlers.get(listener.hook)):
            return listener

        def call(*arguments: Any) -> Any:
            try:
                return listener.function(*arguments)
            except caught as error:
                self._add_note(error, listener)
                return handle(error)

        return attrs.evolve(listener, function=call)

    def _after_wrap_call(self, implementation: Implementation) -> Implementation:
        for wrapper in self._call_wrappers if implementation.hook != "wrap_call" else ():
            offered = attrs.asdict(implementation, recurse=False)
            offered |= {"trainer": self.get_trainer(), "model": self._place.model}
            if function := wrapper.function(*(offered[name] for name in wrapper.arguments)):
                implementation = attrs.evolve(implementation, function=function)
        return implementation

    def _caller(self, spec: Spec, listed: Sequence[Implementation]) -> Any:
        ambient = self._place, self.get_trainer
        if not self._trace:
            return dispatch.resolve(spec, self._call_order[spec.name], self._add_note, *ambient)
        from trainbus_tools.tracing import traced  # noqa: PLC0415 (training needs no tool)

        return dispatch.forward(spec, traced(spec, listed, self._add_note, self._place), *ambient)

    def _add_note(self, error: BaseException, source: Implementation) -> None:
        """Note where `error` came from, unless a hook further in has done so."""
        notes = getattr(error, "__notes__", ())
        if isinstance(error, SkipUpdate) or any(note.startswith(_NOTE) for note in notes):
            return
        progress, stage = self._place.progress, self._place.stage
        batch = f"batch {progress.batch_idx}"
        if stage not in (None, "train"):
            batch = f"{stage} batch {progress.eval_batch_idx}"
        error.add_note(f"{_NOTE}hook {source}, at epoch {progress.epoch}, {batch}")


def _reporting(function: Callable[..., Any], report: Callable[[Any], None]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        result = function(*arguments)
        report(result)
        return result

    return call


def _choose_providers(implementations: Iterable[Implementation]) -> list[Implementation]:
    offers: dict[str, list[Implementation]] = {}
    for provider in (each for each in implementations if each.is_provider):
        offers.setdefault(provider.hook, []).append(provider)
    chosen = []
    for hook, candidates in offers.items():
        first, *rest = sorted(candidates, key=lambda candidate: candidate.precedence)
        if first.precedence is Precedence.PLUGIN_DEFAULT:  # Plugins may inherit one and the same.
            own = getattr(first.function, "__func__", first)
            rest = [other for other in rest if getattr(other.function, "__func__", None) is not own]
        if rest and rest[0].precedence == first.precedence:
            raise ConfigurationError(
                f"{first.plugin!r} and {rest[0].plugin!r} both provide `{hook}`, and only one can "
                "do that work. Remove or disable one, or mark the one that should yield "
                "`@trainbus.provides(default=True)`."
            )
        chosen.append(first)
    return chosen
