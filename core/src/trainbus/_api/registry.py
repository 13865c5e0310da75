"""Which plugins a trainer has: the core's, the model, the listed ones and single functions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from trainbus import hookspecs
from trainbus._api.function_plugins import AttachedFunction
from trainbus._api.module import Module
from trainbus._bus import ordering
from trainbus._bus.bus import Bus
from trainbus._bus.plugin import Plugin
from trainbus._errors import ConfigurationError
from trainbus._loops.default_providers import Defaults
from trainbus._state.run_state import RunState
from trainbus.inspection import uncompiled

F = TypeVar("F", bound=Callable[..., Any])
_MODULE_API = frozenset(dir(Module))


class Registry:
    """Keeps the plugins in their order, and registers them with the bus whenever they change."""

    def __init__(self, state: RunState, bus: Bus) -> None:
        self.listed: list[Plugin] = []
        self._state, self.bus = state, bus
        self._core = Plugin("core", Defaults(state, bus), "core", "core")
        self._model: list[Plugin] = []
        self.functions: dict[Plugin, AttachedFunction] = {}
        bus.add_specs(hookspecs)

    def activate(
        self, plugins: Iterable[object], *, autoload: bool, disable: Iterable[str]
    ) -> None:
        self.listed = ordering.active_plugins(plugins, autoload=autoload, disable=disable)
        ordering.check_requirements(self.listed)
        self.register()

    def inherit(self, parent: "Registry", plugins: Iterable[object]) -> None:
        """Take over what a scratch trainer gets from its parent, and add `plugins`."""
        for namespace in parent.bus.namespaces:
            self.bus.add_specs(namespace)
        inherited = ordering.forked(parent.listed)
        self.listed = ordering.active_plugins(
            plugins, autoload=False, disable=(), inherited=inherited
        )
        self.functions = {
            attached.as_plugin(plugin.name, self._state): attached
            for plugin, attached in parent.functions.items()
            if attached.follows_into_forks
        }
        self.register()

    def decorator(
        self, hook: str, *, provider: bool, every: int, follows: bool
    ) -> Callable[[F], F]:
        """Return a decorator that adds a function as a plugin of its own."""
        spec = self.bus.spec(hook)

        def add(function: F) -> F:
            new, before = AttachedFunction(function, spec, provider, every, follows), self.functions
            replaced = [plugin for plugin, old in before.items() if new.redefines(old)]
            others = (plugin for plugin in self.bus.plugins if plugin not in replaced)
            name = ordering.free_name(getattr(function, "__name__", "script"), others)
            entries = [entry for entry in before.items() if entry[0] not in replaced]
            place = list(before).index(replaced[0]) if replaced else len(entries)
            entries.insert(place, (new.as_plugin(name, self._state), new))
            self.functions = dict(entries)
            try:
                self.register()
            except ConfigurationError:
                self.functions = before
                raise
            return function

        return add

    def bind(self, model: nn.Module | None) -> None:
        """Make `model` the one that hooks are given, and add its own hooks."""
        before = self._state.model, self._model
        original = uncompiled(model)
        self._state.model, self._model = model, []
        try:
            if isinstance(original, Module):
                self._model = [Plugin("model", original, "", "model", _MODULE_API)]
            self.register()
        except BaseException:
            self._state.model, self._model = before
            raise

    @contextlib.contextmanager
    def trying(self, model: nn.Module) -> Iterator[None]:
        """Bind `model` for the length of the block."""
        before = self._state.model, self._model
        self.bind(model)
        try:
            yield
        finally:
            self._state.model, self._model = before
            self.register()

    def unbind(self) -> None:
        """Let go of the model. No hook can be emitted until the next `bind`."""
        self._state.model, self._model = None, []
        self.bus.clear()

    def register(self) -> None:
        for plugin in self.listed:
            for namespace in plugin.declared("hookspecs"):
                self.bus.add_specs(namespace)
        self.bus.register([self._core, *self._model, *self.listed, *self.functions])
