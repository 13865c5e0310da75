"""Finding Lightning, which has two import names, and recognising its classes under either."""

import functools
import importlib
import sys
from typing import Any

import attrs

import trainbus as tb

_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_PREFIXES = tuple(f"{package}." for package in _FABRICS)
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
    """Return the package that these objects come from, else one that is imported or installed."""
    kinds = (kind for user in users for kind in type(user).__mro__)
    used = [p for kind in kinds for p in _FABRICS if kind.__module__.startswith(f"{p}.")]
    imported = [package for package in _FABRICS if sys.modules.get(package)]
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
    raise tb.ConfigurationError(
        "Neither `lightning` nor `pytorch_lightning` is installed. Install one, or install "
        "trainbus with its `lightning` extra."
    )


def is_a(thing: object, *names: str) -> bool:
    """Return whether `thing` is an instance of one of the Lightning classes with these names."""
    return any(
        k.__name__ in names and k.__module__.startswith(_PREFIXES) for k in type(thing).__mro__
    )


def overrides(owner: object, hook: str) -> bool:
    """Return whether `owner` has a `hook` other than the one of Lightning's base class."""
    method = getattr(owner, hook, None)
    if not callable(method):
        return False
    definer = next((kind for kind in type(owner).__mro__ if hook in vars(kind)), None)
    if definer is None or definer.__module__ not in _BASE_MODULES:
        return True
    # It may be set on the instance, and `torch.compile` sets a wrapper of the base's own there.
    while hasattr(method, "_torchdynamo_orig_callable"):
        method = method._torchdynamo_orig_callable  # noqa: SLF001
    return getattr(method, "__func__", method) is not vars(definer)[hook]


def unsupported(what: str, advice: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(f"{what} is not supported by trainbus_lightning. {advice}")
