"""Finding installed plugins by their entry points."""

import functools
import sys
from difflib import get_close_matches
from importlib import metadata
from pathlib import Path
from typing import Any

from trainbus._errors import ConfigurationError

AVAILABLE = "trainbus.plugins"
AUTOLOAD = "trainbus.autoload"
ESSENTIAL = "trainbus.essential"  # These are active even with `autoload=False`.

# The bundle is reached through a .pth file, which Python reads only at start-up and only in site
# folders. A notebook's `%pip install` and `pip install --target` get neither.
_BUNDLE = Path(__file__).parents[2] / "trainbus_bundled"
if _BUNDLE.is_dir() and str(_BUNDLE) not in sys.path:
    sys.path.append(str(_BUNDLE))


class Catalogue:
    """The installed entry points, read on first use. Nothing is imported until it is loaded."""

    @functools.cached_property
    def _installed(self) -> dict[str, metadata.EntryPoints]:
        return _entry_points(tuple(map(_version, sys.path)), len(sys.meta_path))

    def names(self, *groups: str) -> list[str]:
        return sorted({point.name for point in self._points(*groups)})

    def find(self, name: str) -> metadata.EntryPoint:
        points = [point for point in self._points(AVAILABLE, AUTOLOAD) if point.name == name]
        if not points:
            names = self.names(AVAILABLE, AUTOLOAD)
            meant = "".join(
                f" Did you mean {n!r}?" for n in get_close_matches(str(name), names, 1, 0.8)
            )
            raise ConfigurationError(
                f"No plugin named {name!r} is installed.{meant} Install its package, or use one of "
                f"the installed plugins: {', '.join(names) or 'none'}."
            )
        # A plugin installed beside the bundle is listed by both, and its own files win.
        points.sort(key=lambda point: _package(point.dist).startswith("trainbus "))
        for other in points[1:]:
            if (other.module, other.attr) != (points[0].module, points[0].attr):
                raise ConfigurationError(
                    f"Two plugins are installed as {name!r}: {describe(points[0])} and "
                    f"{describe(other)}. Uninstall one, or import the one you want and list it."
                )
        return points[0]

    def load(self, name: str) -> Any:
        point = self.find(name)
        try:
            return point.load()
        except Exception as error:
            raise ConfigurationError(
                f"The plugin {name!r}, {describe(point)}, failed to load: {error!r}. Repair or "
                f"uninstall that package, or pass disable=[{name!r}]."
            ) from error

    def name_of(self, plugin: object) -> str | None:
        """Return the name under which `plugin`, or its class, is installed."""
        for point in self._points(AUTOLOAD, AVAILABLE):
            found: object = sys.modules.get(point.module)
            for part in point.attr.split(".") if point.attr else ():
                found = getattr(found, part, None)
            if found is plugin or found is type(plugin):
                return point.name
        return None

    def _points(self, *groups: str) -> list[metadata.EntryPoint]:
        return [point for group in groups for point in self._installed[group]]


@functools.lru_cache(maxsize=1)
def _entry_points(*_path: object) -> dict[str, metadata.EntryPoints]:
    """Every package is read, so that is done again only after a folder of the path has changed."""
    points = metadata.entry_points()
    return {group: points.select(group=group) for group in (AVAILABLE, AUTOLOAD, ESSENTIAL)}


def _version(folder: str) -> tuple[object, ...]:
    try:
        found = Path(folder).stat()
    except OSError:
        return ()
    return folder, found.st_ino, found.st_mtime_ns, found.st_nlink


def describe(point: metadata.EntryPoint) -> str:
    return f"{point.value} from {_package(point.dist)}"


@functools.lru_cache(maxsize=32)
def _package(distribution: metadata.Distribution | None) -> str:
    """Return its name and version. Each look at them parses the package's whole description."""
    if distribution is None:
        return "an unknown package"
    fields = distribution.metadata
    return f"{fields['Name']} {fields['Version']}"


def load_plugin(name: str) -> Any:
    """Import the plugin installed as `name`, and return its class (or its module)."""
    return Catalogue().load(name)
