"""A trainer's hooks: who implements each, in what order, and how they are called."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import pluggy

from trainbus import _adapters, _dispatch, hookspecs
from trainbus._errors import ConfigurationError, SkipUpdate
from trainbus._markers import PROJECT
from trainbus._plugin import Plugin
from trainbus._records import record
from trainbus._signatures import AMBIENT, Implementation, Spec, read_specs
from trainbus._spelling import meant_hook

if TYPE_CHECKING:
    from trainbus._trainer import Trainer

_LOG_ARGUMENTS = (*inspect.signature(hookspecs.log_value).parameters, "trainer")
_NOTE = "trainbus: raised in "
_GRADIENT_HOOKS = (
    "sync_gradients", "prepare_gradients", "transform_gradients", "before_optimizer_step",
    "should_skip",
)  # fmt: skip


class Hooks:
    """`trainer.hook`: one function for each hook, replaced whenever the plugins change."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...


class Live:
    """The same functions, but None for a hook that only the core's own default implements.

    The step's code does such a default's work in line, so that the hook costs nothing.
    """

    gradients: bool
    """Whether any hook between the backward pass and the step is live."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any] | None: ...
        def __setattr__(self, name: str, value: object) -> None: ...


class Bus:
    """Holds the specs and plugins in one pluggy manager, and keeps `hook` resolved."""

    def __init__(self, trainer: "Trainer", *, trace: bool) -> None:
        self.hook, self.live = Hooks(), Live()
        self.manager = pluggy.PluginManager(PROJECT)
        self.specs: dict[str, Spec] = {}
        self.namespaces: list[Any] = []
        self.plugins: Sequence[Plugin] = ()
        self._trainer = trainer
        self._trace, self._fitting = trace, False
        self._chains: dict[str, list[Implementation]] = {}
        self._wrapped: dict[str, Callable[..., Any]] = {}
        self._providers: dict[str, Callable[..., Any]] = {}  # as they were before `wrap_step`
        self._observers: list[Implementation] = []
        self._failures: list[BaseException] = []
        if trace:
            self.manager.add_hookcall_monitoring(self._record_call, lambda *_: None)

    def add_specs(self, namespace: Any) -> None:
        if namespace in self.namespaces:
            return
        specs = read_specs(namespace, self.manager)
        if taken := [spec.name for spec in specs if spec.name in self.specs]:
            raise ConfigurationError(
                f"{namespace!r} declares `{taken[0]}`, which is a hook already. Rename it."
            )
        self.manager.add_hookspecs(_adapters.spec_namespace(specs))
        self.specs.update({spec.name: spec for spec in specs})
        self.namespaces.append(namespace)

    def spec(self, name: str) -> Spec:
        if name in self.specs:
            return self.specs[name]
        meant = meant_hook(name, tuple(self.specs)) if isinstance(name, str) else None
        hint = f"Did you mean `{meant}`?" if meant else f"The hooks are: {', '.join(self.specs)}."
        raise ConfigurationError(f"There is no hook named {name!r}. {hint}")

    def chain(self, name: str) -> list[Implementation]:
        """Return what a call of the hook runs, in order."""
        return self._chains[self.spec(name).name]

    def check_names(self, plugins: Iterable[Plugin], *, last: bool) -> None:
        for plugin in plugins:
            plugin.check_names(tuple(self.specs), self.manager, last)

    def register(self, plugins: Sequence[Plugin], fallback: Plugin | None = None) -> None:
        """Make `plugins` the active set, in this order. If it raises, the old set stays.

        `fallback` joins them if none of them implements its hooks.
        """
        for plugin in plugins:
            plugin.match(self.specs, self.manager)
        if fallback is not None:
            fallback.match(self.specs, self.manager)
            heard = {link.hook for plugin in plugins for link in plugin.implementations}
            if not any(link.hook in heard for link in fallback.implementations):
                plugins = [*plugins, fallback]
        providers = _choose_providers(plugins)
        self.check_names(plugins, last=False)
        self.plugins = plugins
        for name, _ in self.manager.list_name_plugin():
            self.manager.unregister(name=name)
        links = (link for plugin in plugins for link in plugin.implementations)
        self._observers = [link for link in links if link.hook == "wrap_call"]
        self._providers = {link.hook: link.function for link in providers}
        # pluggy calls the last registered first, so providers are registered after all listeners.
        for plugin in reversed(plugins):
            self._add(plugin.name, [i for i in plugin.implementations if i.role != "provider"])
        for link in providers:
            function = self._wrapped.get(link.hook, link.function)
            self._add(f"{link.plugin} ({link.hook})", [attrs.evolve(link, function=function)])
        if self._trace:
            actions = [spec for spec in self.specs.values() if spec.kind == "action"]
            self.manager.register(_adapters.Registered(map(_adapters.single_result, actions)), "-")
        for name, spec in self.specs.items():
            registered = reversed(getattr(self.manager.hook, name).get_hookimpls())
            self._chains[name] = [i.function.link for i in registered if i.plugin_name != "-"]
            setattr(self.hook, name, self._caller(spec))
            setattr(self.live, name, self._if_live(name))
        self.live.gradients = any(getattr(self.live, name) for name in _GRADIENT_HOOKS)
        self._trainer._route_logs()
        if self._fitting:
            self.pass_over_idle()

    def pass_over_idle(self) -> None:
        """Leave the listeners that `idle_hooks` names out of `live`, until the fit ends."""
        self._fitting = True
        idle: dict[str, set[str]] = {}
        for link in self._chains["idle_hooks"]:
            ask = _dispatch.resolve(self.specs[link.hook], [link], self._trainer, self._blame)
            for name in itertools.chain(*ask()):
                idle.setdefault(name, set()).add(link.plugin)
        for name, plugins in idle.items():
            if (spec := self.spec(name)).kind != "event":
                raise ConfigurationError(
                    f"{min(plugins)!r} calls `{name}` idle, but it is no event."
                )
            chain = [link for link in self._chains[name] if link.plugin not in plugins]
            if not self._trace:
                call = _dispatch.resolve(spec, chain, self._trainer, self._blame) if chain else None
                setattr(self.live, name, call)

    def wrap_steps(self, names: Iterable[str]) -> None:
        """Let `wrap_step` replace the providers of these hooks, until `teardown`."""
        for name in names:
            if own := self._providers.get(name):
                step = self.hook.wrap_step(own, name)
                if step is not own:
                    self._wrapped[name] = step
        if self._wrapped:
            self.register(self.plugins)

    def teardown(self, error: BaseException | None) -> None:
        """Emit `teardown`. A listener's failure never hides the error that ended the run."""
        self._failures.clear()
        self._fitting = False
        try:
            self.hook.teardown(error)
        finally:
            if self._wrapped:
                self._wrapped.clear()
                self.register(self.plugins)
        failures = self._failures[:]
        self._failures.clear()
        if first := error or next(iter(failures), None):
            for failure in failures:
                if failure is not first:
                    first.add_note(f"trainbus: teardown also failed: {failure!r}")
            if first is not error:
                raise first

    def _add(self, name: str, links: Sequence[Implementation]) -> None:
        adapters = [
            _adapters.adapt(self._observed(i), self.specs[i.hook], self._blame, self._failures)
            for i in links
        ]
        self.manager.register(_adapters.Registered(adapters), name)

    def _observed(self, link: Implementation) -> Implementation:
        for observer in self._observers if link.hook != "wrap_call" else ():
            offered = attrs.asdict(link, recurse=False)
            offered |= {"trainer": self._trainer, "model": self._trainer.model}
            function = observer.function(*(offered[name] for name in observer.arguments))
            link = attrs.evolve(link, function=function or link.function)
        return link

    def _caller(self, spec: Spec) -> Any:
        call: Callable[..., Any]
        if spec.kind == "chain":
            call = functools.partial(self._pass_along, spec)
        elif self._trace or spec.name == "teardown":
            call = getattr(self.manager.hook, spec.name)
        else:
            return _dispatch.resolve(spec, self._chains[spec.name], self._trainer, self._blame)
        keywords = ", ".join(f"{name}={name}" for name in (*spec.arguments, *AMBIENT))
        return _dispatch.entry_point(spec, self._trainer, [f"return _call({keywords})"], _call=call)

    def _if_live(self, name: str) -> Callable[..., Any] | None:
        chain = self._chains[name]
        # A plugin's default for stepping schedulers is asked whenever there are any.
        least = 1 if name == "step_schedulers" else 2
        watched = self._trace or (self._observers and chain)
        if not watched and all(link.yields >= least for link in chain):
            return None
        lone = len(chain) == 1 and chain[0].role == "listener" and not self._trace
        if name == "log_value" and lone and chain[0].arguments == _LOG_ARGUMENTS:
            return chain[0].function  # a step may log dozens of values, so spare each a frame
        function: Callable[..., Any] = getattr(self.hook, name)
        return function

    def _pass_along(self, spec: Spec, /, **arguments: Any) -> Any:
        passed = spec.arguments[0]
        for impl in reversed(getattr(self.manager.hook, spec.name).get_hookimpls()):
            others = self.manager.get_plugins() - {impl.plugin}
            for result in self.manager.subset_hook_caller(spec.name, others)(**arguments):
                arguments[passed] = result
        return arguments[passed]

    def _record_call(self, name: str, impls: Sequence[pluggy.HookImpl], _arguments: object) -> None:
        called = [i.plugin_name.removesuffix(f" ({name})") for i in reversed(impls)]
        if called := [plugin for plugin in called if plugin != "-"]:
            trainer, at = self._trainer, self._trainer.progress
            place = {
                "rank": trainer.rank,
                "step": at.step,
                "epoch": at.epoch,
                "batch": at.batch_idx,
            }
            record("hook", hook=name, plugins=called, **place)

    def _blame(self, error: BaseException, link: Implementation) -> None:
        """Note where `error` came from, unless a hook further in has done so."""
        notes = getattr(error, "__notes__", ())
        if isinstance(error, SkipUpdate) or any(note.startswith(_NOTE) for note in notes):
            return
        trainer = self._trainer
        progress = trainer.progress
        place = f"epoch {progress.epoch}, batch {progress.batch_idx}"
        if trainer.stage not in (None, "train"):
            place = f"epoch {progress.epoch}, {trainer.stage} batch {progress.eval_batch_idx}"
        error.add_note(f"{_NOTE}hook `{link.hook}` of {link.plugin!r}, at {place}")


def _choose_providers(plugins: Sequence[Plugin]) -> list[Implementation]:
    offers: dict[str, list[Implementation]] = {}
    for plugin in plugins:
        for link in plugin.implementations:
            if link.role == "provider":
                offers.setdefault(link.hook, []).append(link)
    chosen = []
    for hook, links in offers.items():
        first, *rest = sorted(links, key=lambda link: link.yields)
        if rest and rest[0].yields == first.yields:
            raise ConfigurationError(
                f"{first.plugin!r} and {rest[0].plugin!r} both provide `{hook}`, and only one can "
                "do that work. Remove or disable one, or mark the one that should yield "
                "`@trainbus.provides(default=True)`."
            )
        chosen.append(first)
    return chosen
