"""One registered plugin: what it declares, and which hooks its functions implement."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import attrs

from trainbus._bus.signatures import (
    MARKS,
    Implementation,
    Precedence,
    Spec,
    functions_of,
    read_implementation,
)
from trainbus._bus.suggestions import meant_hook
from trainbus._errors import ConfigurationError
from trainbus._markers import PROVIDES
from trainbus._traits import Traits

_PLUGIN_API = frozenset({"state_dict", "load_state_dict", "migrate_state", "fork"})
# The core and the model provide an action by having the method. A plugin has to mark it.
_UNMARKED_PROVIDERS = {"core": Precedence.CORE, "model": Precedence.EXPLICIT}


@attrs.define(eq=False)
class Plugin:
    """A plugin object under its name.

    `origin` says where it came from, and `reserved` lists its methods that are never hooks.
    """

    name: str
    target: Any
    origin: str
    kind: Literal["core", "model", "plugin", "script"] = "plugin"
    reserved: frozenset[str] = _PLUGIN_API
    implementations: list[Implementation] = attrs.field(factory=list, init=False)
    _unmatched: dict[str, Callable[..., Any]] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._unmatched = dict(functions_of(self.target, self.reserved))

    @property
    def stateful(self) -> bool:
        return self.kind == "plugin" and hasattr(self.target, "state_dict")

    @property
    def traits(self) -> Traits:
        return Traits.of(self.target if self.kind == "plugin" else None)

    def answers_to(self, names: Collection[str]) -> bool:
        """Return whether `names` has its name, or one of its traits as in "trait:autocasts"."""
        traits = (name.removeprefix("trait:") for name in names if str(name).startswith("trait:"))
        # Stateless plugins of one name are told apart as `name#2`, and a name means them all.
        return self.name.partition("#")[0] in names or any(map(self.traits.has, traits))

    def declared(self, attribute: str) -> tuple[Any, ...]:
        """Return a declaration such as `before` or `hookspecs`, which is one item or several."""
        value = getattr(self.target, attribute, ()) if self.kind == "plugin" else ()
        if isinstance(value, (list, tuple, set, frozenset)):
            return tuple(value)
        if attribute in ("hookspecs", "companions"):
            return () if value is None or inspect.isroutine(value) else (value,)
        return (value,) if isinstance(value, str) else ()

    def match(self, specs: Mapping[str, Spec]) -> None:
        """Attach the functions that are named after a hook. The rest wait for more specs."""
        for name, function in list(self._unmatched.items()):
            options = self._options(name)
            spec = specs.get(options.get("specname") or name)
            if spec is None or (not options and self._imported(function)):
                continue
            precedence = None
            if marked := getattr(function, PROVIDES, None):
                precedence = Precedence.PLUGIN_DEFAULT if marked["default"] else Precedence.EXPLICIT
            elif spec.kind == "action" and not options.get("wrapper"):
                precedence = _UNMARKED_PROVIDERS.get(self.kind)
            implementation = read_implementation(spec, self.name, function, options, precedence)
            owner = None if self.kind == "model" else self.target
            self.implementations.append(attrs.evolve(implementation, owner=owner))
            del self._unmatched[name]

    def check_names(self, hooks: tuple[str, ...], *, final: bool) -> None:
        """Report functions that look like hooks but are none.

        Until the `final` check a marked name that resembles no hook may still get its spec.
        """
        waiting = False
        for name, function in list(self._unmatched.items()):
            options = self._options(name)
            marked = bool(options) or hasattr(function, PROVIDES)
            hook = options.get("specname") or name
            meant = None if hook in hooks else meant_hook(hook, hooks)
            waiting |= marked
            if marked and not options.get("optionalhook") and (meant or final):
                raise ConfigurationError(
                    f"{self.name!r} marks `{hook}` as a hook, but there is no such hook. "
                    + (f"Did you mean `{meant}`?" if meant else "Add the plugin that declares it.")
                    + " If that hook is optional, use `@trainbus.hookimpl(optionalhook=True)`."
                )
            if meant and not marked and not self._imported(function):
                warnings.warn(
                    f"`{name}` of {self.name!r} is not a hook and is never called by the trainer. "
                    f"Did you mean `{meant}`? If it is a helper, start its name with `_`.",
                    stacklevel=2,
                )
                del self._unmatched[name]
        useful = self.implementations or waiting or self.stateful or self.declared("hookspecs")
        if self.kind == "plugin" and not useful:
            raise ConfigurationError(
                f"The plugin {self.name!r} implements no hook, so it would do nothing. Name a "
                "method after a hook, such as `batch_end`; `trainbus.hookspecs` lists them."
            )

    def _options(self, name: str) -> Mapping[str, Any]:
        return MARKS.parse_hookimpl_opts(self.target, name) or {}

    def _imported(self, function: Callable[..., Any]) -> bool:
        """Whether a plugin module took `function` from another package, as a tool."""
        if not inspect.ismodule(self.target) or hasattr(function, PROVIDES):
            return False
        home = getattr(function, "__module__", None) or ""
        return home.partition(".")[0] != self.target.__name__.partition(".")[0]
