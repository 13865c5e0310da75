"""From what the user listed, and what is installed, to an ordered list of named plugins."""

import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trainbus._bus.declarations import check_declarations
from trainbus._bus.discovery import AUTOLOAD, AVAILABLE, ESSENTIAL, Catalogue, describe
from trainbus._bus.plugin import Plugin
from trainbus._errors import ConfigurationError
from trainbus.inspection import uncompiled

_RESERVED = ("core", "model")


def active_plugins(
    listed: Iterable[object],
    *,
    autoload: bool,
    disable: Iterable[str],
    inherited: Sequence[Plugin] | None = None,
) -> list[Plugin]:
    """Return the active plugins: autoloaded or inherited ones first, then the listed ones."""
    catalogue = Catalogue()
    items, disabled = _as_list(listed, "plugins"), _as_list(disable, "disable")
    off = [*disabled, *os.environ.get("TRAINBUS_DISABLE", "").replace(",", " ").split()]
    companions = _Companions(catalogue, off)
    chosen = companions.added_to(
        [_listed(item, catalogue) for item in items if not (isinstance(item, str) and item in off)]
    )
    wanted = catalogue.names(ESSENTIAL, *[AUTOLOAD] * bool(autoload)) if inherited is None else []
    autoloaded = [
        _installed(name, catalogue, "autoloaded")
        for name in wanted
        if name not in (*off, *(plugin.name for plugin in chosen))
    ]
    chosen[:0] = companions.added_to(autoloaded)
    # A plugin that is listed, or is a companion, replaces an implicit one of the same name.
    explicit = {plugin.name for plugin in chosen if plugin not in autoloaded}
    chosen = [p for p in chosen if not (p in autoloaded and p.name in explicit)]
    plugins = [plugin for plugin in inherited or () if plugin.name not in explicit]
    known = catalogue.names(AVAILABLE, AUTOLOAD) if disabled else []
    for name in disabled:
        if name not in (*known, *(plugin.name for plugin in companions.seen)):
            raise ConfigurationError(
                f"disable names {name!r}, which is neither listed nor installed. The installed "
                f"plugins are: {', '.join(known) or 'none'}."
            )
    for plugin in chosen:
        check_declarations(plugin)
        _check_distinct(plugin, plugins)
        plugin.name = free_name(plugin.name, plugins)
        plugins.append(plugin)
    return in_call_order(plugins)


class _Companions:
    """Puts each plugin's companions before it, and leaves out the plugins that are disabled."""

    def __init__(self, catalogue: Catalogue, disabled: Sequence[object]) -> None:
        self.seen: list[Plugin] = []
        self._catalogue = catalogue
        self._disabled = disabled

    def added_to(self, plugins: Sequence[Plugin]) -> list[Plugin]:
        self.seen += plugins
        return [one for plugin in plugins for one in self._with_companions(plugin)]

    def _with_companions(self, plugin: Plugin) -> Iterator[Plugin]:
        if plugin.name in self._disabled:
            return
        for item in plugin.declared("companions"):
            if isinstance(item, str):
                needed = item not in (*self._disabled, *(other.name for other in self.seen))
            else:
                needed = all(item is not other.target for other in self.seen)
            if needed:
                yield from self.added_to([_listed(item, self._catalogue)])
        yield plugin


def check_requirements(plugins: Sequence[Plugin]) -> None:
    for plugin in plugins:
        _warn_of_misspelt_order(plugin, plugins)
        for needed in plugin.declared("requires"):
            if not any(other.answers_to([needed]) for other in plugins):
                raise ConfigurationError(
                    f"The plugin {plugin.name!r} requires {needed!r}, which is not active. Install "
                    f"{needed!r} and add it to the list, or remove {plugin.name!r}."
                )


def _warn_of_misspelt_order(plugin: Plugin, plugins: Sequence[Plugin]) -> None:
    """`before` and `after` may name a plugin that is absent, but a near miss is a slip."""

    def letters(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower()))

    active = [other.name.partition("#")[0] for other in plugins]
    for attribute in ("before", "after"):
        for name in plugin.declared(attribute):
            alike = [other for other in active if letters(other) == letters(name)]
            if alike and name not in active:
                warnings.warn(
                    f"`{attribute}` of the plugin {plugin.name!r} names {name!r}, which is not "
                    f"active, so it has no effect. Did you mean {alike[0]!r}?",
                    stacklevel=5,
                )


def forked(plugins: Sequence[Plugin]) -> list[Plugin]:
    """Return what each plugin sends into a scratch trainer: itself, unless it has `fork`."""
    copies = [(p, p.target.fork() if hasattr(p.target, "fork") else p.target) for p in plugins]
    return [Plugin(p.name, copy, p.origin, p.kind) for p, copy in copies if copy is not None]


def free_name(name: str, plugins: Iterable[Plugin]) -> str:
    taken = {*_RESERVED, *(plugin.name for plugin in plugins)}
    free, number = name, 1
    while free in taken:
        number += 1
        free = f"{name}#{number}"
    return free


def _as_list(items: Iterable[object], argument: str) -> list[object]:
    if isinstance(items, (str, Mapping)) or not isinstance(items, Iterable):
        raise ConfigurationError(f"`{argument}` takes a list, but got {items!r}. Wrap it in [].")
    return list(items)


def _listed(item: object, catalogue: Catalogue) -> Plugin:
    if isinstance(item, str):
        return _installed(item, catalogue, "listed")
    if item is None or type(item) in (bool, int, float, list, tuple):
        raise ConfigurationError(
            f"The plugin list holds {item!r:.60}, which implements no hook. Leave it out, or "
            "unpack it with `*` if it is a list."
        )
    if inspect.isclass(item):
        raise ConfigurationError(
            f"The plugin list holds the class {item.__name__}. Pass an instance: {item.__name__}()."
        )
    if inspect.isroutine(item):
        raise ConfigurationError(
            f"The plugin list holds the function {item.__name__}. Attach a function with "
            "`trainer.on` or `trainer.provide`."
        )
    item = uncompiled(item)
    own = item if inspect.ismodule(item) else type(item)
    name = getattr(item, "name", None)
    if not (name and isinstance(name, str)):
        name = catalogue.name_of(item) or own.__name__
    return Plugin(name, item, f"listed, {getattr(own, '__module__', own.__name__)}")


def _installed(name: str, catalogue: Catalogue, how: str) -> Plugin:
    target = catalogue.load(name)
    if inspect.isclass(target):
        try:
            target = target()
        except Exception as error:
            raise ConfigurationError(
                f"The plugin {name!r} cannot be built with no arguments: {error!r}. List an "
                f"instance, as in load_plugin({name!r})(...), or pass disable=[{name!r}]."
            ) from error
    return Plugin(name, target, f"{how}, {describe(catalogue.find(name))}")


def _check_distinct(plugin: Plugin, others: Sequence[Plugin]) -> None:
    if plugin.stateful and not hasattr(plugin.target, "load_state_dict"):
        raise ConfigurationError(
            f"The plugin {plugin.name!r} has `state_dict` but no `load_state_dict`. Add it."
        )
    for other in others:
        if other.target is plugin.target:
            raise ConfigurationError(f"The plugin {plugin.name!r} is listed twice. List it once.")
        if other.name == plugin.name and (other.stateful or plugin.stateful):
            raise ConfigurationError(
                f"Two plugins are named {plugin.name!r}, and their state is saved by name. Remove "
                "one, or give each its own `name`."
            )


def in_call_order(plugins: Sequence[Plugin]) -> list[Plugin]:
    """Keep list order, except that a plugin waits for those it must come after."""
    waiting, ordered = list(plugins), []
    while waiting:
        free = (p for p in waiting if not any(_precedes(other, p) for other in waiting))
        if (first := next(free, None)) is None:
            stuck = [repr(p.name) for p in waiting if any(_precedes(p, other) for other in waiting)]
            raise ConfigurationError(
                f"The `before` and `after` of the plugins {', '.join(stuck)} form a cycle. Remove "
                "one of those declarations, or one of the plugins."
            )
        waiting.remove(first)
        ordered.append(first)
    return ordered


def _precedes(first: Plugin, second: Plugin) -> bool:
    return first is not second and (
        second.answers_to(first.declared("before")) or first.answers_to(second.declared("after"))
    )
