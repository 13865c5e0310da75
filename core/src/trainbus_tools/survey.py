"""What the installed plugins implement, read in another process.

An import may print, exit, crash or hang, and none of that may cost the listing. No plugin is
built, since that may need arguments or hardware.
"""

import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import attrs

from trainbus import hookspecs
from trainbus._api.trainer import Trainer
from trainbus._bus.discovery import AUTOLOAD, AVAILABLE, Catalogue
from trainbus._bus.ordering import in_call_order
from trainbus._bus.plugin import Plugin
from trainbus._bus.signatures import Implementation, Spec, in_hook_order, read_specs
from trainbus._errors import ConfigurationError

_PATIENCE = 60.0  # One plugin's import may take this many seconds.


@attrs.define
class Installed:
    """One entry point. `hooks` is None if `error` kept it from being read."""

    name: str
    distribution: str
    version: str
    autoload: bool
    entry_point: str
    hooks: list[str] | None = None
    error: str | None = None


@attrs.frozen
class Implementer:
    plugin: str
    role: str  # It is "wrapper", "provider", "default provider" or "listener".


@attrs.frozen
class Hook:
    name: str
    kind: str
    arguments: tuple[str, ...]
    declared_by: str
    summary: str
    tier: str
    implementers: list[Implementer] = attrs.Factory(list)


def survey() -> tuple[list[Installed], list[Hook]]:
    """Return the plugins by name, and every hook with its implementers in call order."""
    plugins = _installed()
    while True:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        reader = multiprocessing.Process(target=_work, args=(plugins, theirs))
        reader.start()
        theirs.close()
        at, fault = None, f"Importing it took more than {_PATIENCE:g} s."
        try:
            while ours.poll(_PATIENCE):
                if isinstance(message := ours.recv(), tuple):
                    return message
                at = message
        except EOFError:
            fault = "Importing it ended the process."
        finally:
            reader.kill()
            reader.join()
            ours.close()
        if at is None:
            raise OSError("The process that reads the installed plugins failed.")
        plugins[at].error = fault


def _installed() -> list[Installed]:
    found: dict[tuple[str, str], Installed] = {}
    points = [p for group in (AUTOLOAD, AVAILABLE) for p in metadata.entry_points(group=group)]
    # A plugin installed beside the bundle is listed by both, and its own files win.
    for point in sorted(points, key=lambda p: p.dist is not None and p.dist.name == "trainbus"):
        package = (point.dist.name, point.dist.version) if point.dist else ("unknown", "unknown")
        new = Installed(point.name, *package, False, point.value)
        found.setdefault((point.name, point.value), new).autoload |= point.group == AUTOLOAD
    return [found[key] for key in sorted(found)]


def _work(plugins: list[Installed], pipe: Any) -> None:
    with open(os.devnull, "r+") as nowhere:  # noqa: PTH123
        sys.stdin = sys.stdout = sys.stderr = nowhere
        for descriptor in (0, 1, 2):
            os.dup2(nowhere.fileno(), descriptor)
        pipe.send((plugins, _Reader(pipe.send).read(plugins)))


class _Reader:
    def __init__(self, announce: Callable[[int | None], None]) -> None:
        self._announce = announce
        self._catalogue = Catalogue()
        self._namespaces: list[object] = []
        self._specs: dict[str, Spec] = {}
        self._hooks: dict[str, Hook] = {}
        self._plugins: dict[str, Plugin] = {}

    def read(self, installed: list[Installed]) -> list[Hook]:
        self._declare(hookspecs, "core")
        # Two passes, because one plugin may implement the hooks of a later one.
        for step in (self._load, self._match):
            for at, entry in enumerate(installed):
                self._announce(at)
                try:
                    if entry.error is None:
                        step(entry)
                except BaseException as error:
                    own = isinstance(error, ConfigurationError)
                    entry.error = str(error) if own else f"It failed to load: {error!r}"
        self._announce(None)
        whole = sorted((e for e in installed if e.error is None), key=lambda e: not e.autoload)
        plugins = [self._plugins[entry.name] for entry in whole]
        try:
            plugins = in_call_order(plugins)
        except ConfigurationError as error:
            for entry in whole:
                entry.error = str(error) if repr(entry.name) in str(error) else None
        core = Trainer(autoload=False, device="cpu")
        for name, hook in self._hooks.items():
            found = [i for plugin in plugins for i in plugin.implementations if i.hook == name]
            if hook.declared_by == "core":
                defaults = (core.provider(name), *core.listeners(name))
                found[:0] = [i for i in defaults if i and i.plugin == "core"]
            hook.implementers.extend(_implementers(found))
        return list(self._hooks.values())

    def _load(self, entry: Installed) -> None:
        target = self._catalogue.find(entry.name).load()
        if inspect.isclass(target):
            target = target.__new__(target)  # Its methods bind, and `__init__` does not run.
        plugin = self._plugins[entry.name] = Plugin(entry.name, target, "")
        for namespace in plugin.declared("hookspecs"):
            self._declare(namespace, entry.name)

    def _match(self, entry: Installed) -> None:
        plugin = self._plugins[entry.name]
        for declaration in ("before", "after"):
            plugin.declared(declaration)  # A property that raises is this plugin's fault.
        plugin.match(self._specs)
        implemented = {implementation.hook for implementation in plugin.implementations}
        entry.hooks = [name for name in self._specs if name in implemented]

    def _declare(self, namespace: object, owner: str) -> None:
        if namespace in self._namespaces:
            return
        specs = {spec.name: spec for spec in read_specs(namespace)}
        # A namespace keeps the order of its source, which for the core is the order of a run.
        for name in dict.fromkeys([*(n for n in vars(namespace) if n in specs), *specs]):
            if name in self._specs:
                raise ConfigurationError(
                    f"It declares `{name}`, and so does {self._hooks[name].declared_by!r}."
                )
            spec = self._specs[name] = specs[name]
            summary = (inspect.getdoc(getattr(namespace, name)) or "").partition("\n")[0]
            self._hooks[name] = Hook(name, spec.kind, spec.arguments, owner, summary, spec.tier)
        self._namespaces.append(namespace)


def _implementers(found: list[Implementation]) -> list[Implementer]:
    """Return one hook's implementations in the order in which they are called."""
    ordered = in_hook_order(found)
    return [Implementer(i.plugin, "default provider" if i.precedence else i.role) for i in ordered]
