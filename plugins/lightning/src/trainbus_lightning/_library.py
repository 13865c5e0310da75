"""Finding Lightning, which has two import names, and recognising its classes under either."""

import contextlib
import functools
import importlib
import sys
from typing import Any

import attrs

import trainbus as tb

_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
PACKAGES = tuple(_FABRICS)
_PREFIXES = tuple(f"{package}." for package in (*_FABRICS, *_FABRICS.values()))
_BASES = ("core.hooks", "core.module", "core.datamodule", "callbacks.callback")
_BASE_MODULES = frozenset(prefix + base for prefix in _PREFIXES for base in _BASES)

# Each look-up reads every installed package's entry points, and each run builds a trainer.
plugin_named = functools.cache(tb.load_plugin)


@attrs.frozen
class Library:
    """Gives access to one of the two packages. Their classes are alike but distinct."""

    package: str

    def get(self, path: str) -> Any:
        """Return a name inside the package, such as "callbacks.Timer"."""
        return _resolve(f"{self.package}.{path}")

    def fabric(self, path: str) -> Any:
        """Return a name inside the package's own Fabric."""
        return _resolve(f"{_FABRICS[self.package]}.{path}")


def _resolve(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def find_library(*users: object) -> Library:
    """Return the package that these objects come from, else the first imported or installed."""
    kinds = (kind for user in users for kind in type(user).__mro__)
    used = [p for kind in kinds for p in _FABRICS if kind.__module__.startswith(f"{p}.")]
    imported = [name for name in list(sys.modules) if name in _FABRICS and sys.modules[name]]
    for package in (*used, *imported, *_FABRICS):
        try:
            version = importlib.import_module(package).__version__
        except ModuleNotFoundError as error:
            if error.name is None or not package.startswith(error.name):
                raise
            continue
        if not version.startswith("2."):
            raise tb.ConfigurationError(f"{package} is version {version}. Install a 2.x release.")
        return Library(package)
    raise no_lightning_error()


def no_lightning_error() -> tb.ConfigurationError:
    return tb.ConfigurationError(
        "Neither `lightning` nor `pytorch_lightning` is installed. Install one, or install "
        "trainbus with its `lightning` extra."
    )


def import_installed() -> None:
    for package in PACKAGES:
        with contextlib.suppress(ImportError):
            importlib.import_module(package)


def lightning_trainer(package: str) -> Any:
    """Return the package's own Trainer, also while `install` has given its name to ours."""
    home = f"{package}.trainer.trainer"
    named = getattr(sys.modules.get(home), "Trainer", object)
    return next((kind for kind in named.__mro__ if kind.__module__ == home), None)


def extend_lightning(ours: type) -> None:
    """Make `ours` a subclass of the Trainer of each package that is imported.

    LightningCLI and libraries check for that. The bases cannot be written in the class statement,
    because either package may be absent, and listing the plugins must not import them.
    """
    found = filter(None, map(lightning_trainer, PACKAGES))
    if new := [kind for kind in found if kind not in ours.__bases__]:
        ours.__bases__ = (*ours.__bases__, *new)


@functools.cache
def inserted(kind: type, base: type) -> type:
    """Return a class like `kind` in which `base` comes ahead of the Lightning class both extend."""
    if issubclass(kind, base) or issubclass(base, kind):
        return kind if issubclass(kind, base) else base
    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "_stands_for": kind,
    }
    return type(kind.__name__, (kind, base), members)


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.startswith(_PREFIXES)


def lightning_base(kind: type, name: str) -> type:
    return next(base for base in kind.__mro__ if base.__name__ == name and _is_lightnings(base))


def is_a(thing: object, *names: str) -> bool:
    """Return whether `thing` is an instance of one of the Lightning classes with these names."""
    return any(k.__name__ in names and _is_lightnings(k) for k in thing.__class__.__mro__)


def is_exactly(thing: object, *names: str) -> bool:
    return type(thing).__name__ in names and _is_lightnings(type(thing))


def is_from_lightning(thing: object) -> bool:
    """Return whether a class, or an object's class, is Lightning's or extends one of those."""
    return any(map(_is_lightnings, (thing if isinstance(thing, type) else thing.__class__).__mro__))


def overrides(owner: object, hook: str) -> bool:
    """Return whether `owner` has a `hook` other than the one of Lightning's base class."""
    method = getattr(owner, hook, None)
    if not callable(method):
        return False
    # It may be set on the instance, and `torch.compile` sets a wrapper of the base's own there.
    while hasattr(method, "_torchdynamo_orig_callable"):
        method = method._torchdynamo_orig_callable  # noqa: SLF001
    bases = (vars(kind) for kind in type(owner).__mro__ if kind.__module__ in _BASE_MODULES)
    return not any(getattr(method, "__func__", method) is base.get(hook) for base in bases)
