"""Reading hook specifications and implementations, and refusing the mistaken ones."""

import enum
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import attrs
import pluggy
from torch import nn

from trainbus._errors import ConfigurationError
from trainbus._markers import KIND, PROJECT, TIER, Kind, Tier
from trainbus._traits import Traits

AMBIENT = ("trainer", "model")
"""The arguments that every hook offers."""
MARKS = pluggy.PluginManager(PROJECT)
"""It reads pluggy's marks, and holds no plugin."""
_SIGNATURES: weakref.WeakKeyDictionary[object, inspect.Signature] = weakref.WeakKeyDictionary()


@attrs.frozen
class Spec:
    """A hook. `arguments` leaves out the ambient ones; `defaults` belong to the last few."""

    name: str
    kind: Kind
    arguments: tuple[str, ...]
    defaults: tuple[Any, ...] = ()
    firstresult: bool = False
    tier: Tier = "advanced"


class Precedence(enum.IntEnum):
    """Among the providers of one action, the lowest does the work."""

    EXPLICIT = 0
    PLUGIN_DEFAULT = 1
    CORE = 2


@attrs.frozen(eq=False)
class Implementation:
    """One function of one plugin, attached to one hook."""

    hook: str
    plugin: str
    function: Callable[..., Any]
    arguments: tuple[str, ...]
    role: Literal["provider", "listener", "wrapper"]
    precedence: Precedence = Precedence.EXPLICIT
    options: Mapping[str, Any] = attrs.field(factory=dict)
    _owner: object = attrs.field(default=None, kw_only=True, repr=False)

    @property
    def is_provider(self) -> bool:
        return self.role == "provider"

    @functools.cached_property
    def traits(self) -> Traits:
        """The traits of the plugin that the function belongs to."""
        return Traits.of(self._owner)

    def __str__(self) -> str:
        return f"`{self.hook}` of {self.plugin!r}"


def in_hook_order(listed: Sequence[Implementation]) -> list[Implementation]:
    """Return one hook's implementations in pluggy's order, with providers before listeners."""

    def place(at: int) -> tuple[int, ...]:
        options = listed[at].options
        # Of pluggy's `trylast` implementations, the earliest in the list is called last.
        turn = (2, -at) if options.get("trylast") else (not options.get("tryfirst"), at)
        role = ("wrapper", "provider", "listener").index(listed[at].role)
        return (role, listed[at].precedence, *turn)

    return [listed[at] for at in sorted(range(len(listed)), key=place)]


def functions_of(owner: object, skip: frozenset[str] = frozenset()) -> Iterator[tuple[str, Any]]:
    """Yield the public functions and methods of `owner`, without running any property."""
    for name in dir(owner):
        if name.startswith("_") or name in skip:
            continue
        found = inspect.getattr_static(owner, name, None)
        if isinstance(found, (type, nn.Module)):
            continue
        if callable(found) or isinstance(found, (classmethod, functools.partialmethod)):
            yield name, getattr(owner, name)


def read_specs(namespace: Any) -> list[Spec]:
    """Return the hooks that a class or module declares."""
    if inspect.ismodule(namespace):
        return _specs_of_module(
            namespace, tuple(filter(inspect.isfunction, vars(namespace).values()))
        )
    return _specs(namespace)


@functools.lru_cache(maxsize=64)
def _specs_of_module(module: object, _functions: object) -> list[Spec]:
    """The functions are in the key, since a notebook may load the module again."""
    return _specs(module)


def _specs(namespace: Any) -> list[Spec]:
    specs = []
    for name, function in functions_of(namespace):
        options = MARKS.parse_hookspec_opts(namespace, name)
        if options is None:
            continue
        if options["historic"]:
            raise ConfigurationError(f"The hookspec `{name}` is historic. Declare a plain event.")
        own = [
            parameter
            for parameter in _parameters(function, f"The hookspec `{name}`")
            if parameter.name not in ("self", *AMBIENT)
        ]
        defaults = tuple(p.default for p in own if p.default is not p.empty)
        kind: Kind = getattr(function, KIND, "event")
        if kind == "chain" and not own:
            raise ConfigurationError(f"The chain `{name}` needs an argument to pass along.")
        tier: Tier = getattr(function, TIER, "advanced")
        names = tuple(p.name for p in own)
        specs.append(Spec(name, kind, names, defaults, options["firstresult"], tier))
    if not specs:
        raise ConfigurationError(
            f"{namespace!r} declares no hook. Mark its functions with `@trainbus.hookspec`."
        )
    return specs


def read_implementation(
    spec: Spec,
    plugin: str,
    function: Callable[..., Any],
    options: Mapping[str, Any],
    precedence: Precedence | None,
) -> Implementation:
    """Check `function` against `spec`. `precedence` is None unless it is a provider."""
    what = f"`{spec.name}` of {plugin!r}"
    arguments = tuple(parameter.name for parameter in _parameters(function, what))
    known = (*spec.arguments, *AMBIENT)
    if unknown := [name for name in arguments if name not in known]:
        raise ConfigurationError(
            f"{what} asks for `{unknown[0]}`, which that hook does not offer. It may ask for: "
            f"{', '.join(known)}. If it is not meant as a hook, rename it."
        )
    wrapper = bool(options.get("wrapper"))
    if fault := _shape_fault(spec, function, options):
        raise ConfigurationError(f"{what} {fault}")
    if precedence is not None and (wrapper or spec.kind != "action"):
        raise ConfigurationError(
            f"{what} is marked as a provider, but only a plain function on an action can be one. "
            "Remove `provides`, or use `trainer.on` in place of `trainer.provide`."
        )
    if precedence is None and spec.kind == "action" and "closure" in arguments:
        raise ConfigurationError(
            f"{what} asks for `closure`, but it does not provide the action, so the work would "
            "be done twice. Mark it `@trainbus.provides` (or use `trainer.provide`) to take over."
        )
    if precedence is not None:
        return Implementation(spec.name, plugin, function, arguments, "provider", precedence)
    role: Literal["wrapper", "listener"] = "wrapper" if wrapper else "listener"
    return Implementation(spec.name, plugin, function, arguments, role, options=options)


def _shape_fault(spec: Spec, function: Callable[..., Any], options: Mapping[str, Any]) -> str:
    inner = inspect.unwrap(function)
    generator = inspect.isgeneratorfunction(function)
    if inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner):
        return "is `async`, and nothing would await it. Make it a plain function."
    if options.get("hookwrapper"):
        return "uses the old `hookwrapper=True`. Use `wrapper=True` and `return (yield)`."
    if options.get("wrapper") and spec.kind == "chain":
        return "is a wrapper on a chained hook. Make it a plain function that returns the value."
    if options.get("wrapper") and not (generator or inspect.isgeneratorfunction(inner)):
        return "has `wrapper=True` but never yields. Write `return (yield)` where the hook runs."
    if generator and not options.get("wrapper"):
        return (
            "is a generator, so its body would never run. Add `@trainbus.hookimpl(wrapper=True)`."
        )
    return ""


def _parameters(function: Callable[..., Any], what: str) -> list[inspect.Parameter]:
    if not (inspect.ismethod(function) and inspect.isfunction(function.__func__)):
        signature = inspect.signature(function)
    elif (signature := _SIGNATURES.get(function.__func__)) is None:  # type: ignore[assignment]
        signature = _SIGNATURES[function.__func__] = inspect.signature(function)
    parameters = list(signature.parameters.values())
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            raise ConfigurationError(
                f"{what} has the {parameter.kind.description} parameter `{parameter}`, which "
                "would never be filled. Name each argument as an ordinary parameter."
            )
    return parameters
