"""A run's folders, and making a saved config follow its run when that is copied or moved."""

import contextlib
import functools
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any

import trainbus as tb
from trainbus.files import parse_json
from trainbus.settings import without_credentials
from trainbus.storage import Location, locate
from trainbus_config._reading import read_file
from trainbus_config._scalars import Unquoted, is_none, reading_of

FILE = "config.yaml"
_WRITTEN_TO = ("directory", "trace")  # These options of a plugin say where it writes.
_HEADING = "# trainbus saved this config with a run, and knows its folders by:"
_HEADING_LINE = re.compile(rf"{_HEADING}((?: [0-9a-f]{{8}})+)")
_SAVED_NAME = re.compile(r"config(\.\d+)?\.yaml")
_MADE_BY_A_RUN = re.compile(r"run\.json|step-\d+\.ckpt|metrics\.(csv|jsonl)|events\.out\..*")
_TRAINER_OPTIONS = {
    "max_epochs", "max_steps", "validate_every", "limit_train_batches", "limit_val_batches",
    "fast_dev_run", "device", "autoload",
}  # fmt: skip


class _Original(str):
    """A place that may belong to the run from which the config was copied."""

    __slots__ = ()


def with_run_directory(names: Iterable[str]) -> list[str]:
    """Return the plugins that can hold a run, by the `folder_rank` that each declares."""
    ranks = {}
    for name in names:
        with contextlib.suppress(tb.ConfigurationError, AttributeError):
            ranks[name] = tb.load_plugin(name).folder_rank
    return sorted(ranks, key=ranks.__getitem__)


@functools.cache
def weights_keeper() -> str:
    """Return the installed plugin that says that its folder holds trained weights, or ""."""
    return min(metadata.entry_points(group="trainbus.weights").names, default="")


def directories(config: Mapping[str, Any]) -> dict[str, Location]:
    """Return the folders of the record, the checkpoints and the logs. The first is the run's."""
    places = {name: place for (name, _), place in _places(config, ("directory",)).items()}
    return {name: locate(str(places[name]), "directory") for name in with_run_directory(places)}


def is_complete(config: Mapping[str, Any]) -> bool:
    """Return whether the config has every default filled in, as one that a fit saved does."""
    trainer = config.get("trainer")
    return isinstance(trainer, dict) and trainer.keys() >= _TRAINER_OPTIONS


def is_within(place: Location, folder: Location) -> bool:
    return f"{place.resolve()}/".startswith(f"{str(folder.resolve()).removesuffix('/')}/")


def heading(config: Mapping[str, Any]) -> str:
    """Return a saved config's first line, by which a later edit of its folders can be told.

    It has checksums, since a search and replace would change the paths there too.
    """
    return f"{_HEADING} {' '.join(map(_checksum, _written_places(config)))}\n"


def relocated(config: dict[str, Any], file: Location, text: bytes) -> dict[str, Any]:
    """Return a saved config with the places in its run's folder moved to where `file` now is.

    A place that cannot follow is marked, for `refuse_the_originals`.
    """
    if isinstance(file, Path) and file.is_symlink():
        file = file.resolve()
    noted, written = _noted_checksums(text), _written_places(config)
    if not (written and (noted or is_complete(config))):
        return config
    saved = noted or list(map(_checksum, written))
    old = next((locate(p, "directory") for p in written if _checksum(p) == saved[0]), None)
    new, follows = file.parent, False
    if old is not None:
        if old.resolve() == new.resolve():
            return config
        is_run = bool(_SAVED_NAME.fullmatch(file.name)) and _holds_a_run(new)
        if not (is_run or _has_config(old, None if noted else text)):
            return config  # It is a template, and the run that it came from is not in the way.
        follows = is_run and bool(noted or _was_saved_in(old, new, text))
    plugins = dict(config["plugins"])
    for (name, option), place in _places(config, (*_WRITTEN_TO, "resume")).items():
        is_written = option in _WRITTEN_TO
        if is_written and _checksum(place) not in saved:
            continue  # The user has edited it.
        moved = _moved(locate(str(place), option), old, new) if old and follows else None
        if moved is not None or is_written:
            plugins[name] = plugins[name] | {option: moved or _Original(place)}
    return config | {"plugins": plugins}


def refuse_the_originals(config: Mapping[str, Any], *, uses_checkpoints: bool) -> None:
    """Refuse to use the folders of the run from which a config was copied."""
    found = {
        f"--plugins.{name}.{option}": place
        for (name, option), place in _places(config, _WRITTEN_TO).items()
        if isinstance(place, _Original) and (uses_checkpoints or name != weights_keeper())
    }
    if found:
        places = ", ".join(dict.fromkeys(str(locate(p, "directory")) for p in found.values()))
        raise tb.ConfigurationError(
            f"This config is a copy of one that a fit saved, and would use that fit's "
            f"{places}. Say which to use, with {' '.join(f'{key}=PATH' for key in found)}."
        )


def _places(config: Mapping[str, Any], options: tuple[str, ...]) -> dict[tuple[str, str], str]:
    plugins = config.get("plugins")
    return {
        (name, option): place
        for name, given in (plugins.items() if isinstance(plugins, dict) else ())
        for option in (options if isinstance(given, dict) else ())
        if isinstance(place := given.get(option), str) and place and not is_none(place)
        if not (option == "resume" and isinstance(place, Unquoted) and reading_of(place))
    }


def _written_places(config: Mapping[str, Any]) -> list[str]:
    """Return where the plugins write, with the run's folder first. Without one, return nothing."""
    places = _places(config, _WRITTEN_TO)
    holders = with_run_directory(name for name, option in places if option == "directory")
    own = [places[name, "directory"] for name in holders]
    return list(dict.fromkeys(map(str, [*own, *places.values()]))) if own else []


def _checksum(place: str) -> str:
    return f"{zlib.crc32(without_credentials(str(place)).encode(errors='replace')):08x}"


def _noted_checksums(text: bytes) -> list[str]:
    encoding = "utf-16" if text.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    found = _HEADING_LINE.search(text.decode(encoding, "replace"))
    return found[1].split() if found else []


def _holds_a_run(folder: Location) -> bool:
    return any(_MADE_BY_A_RUN.fullmatch(entry.name) for entry in folder.iterdir())


def _has_config(folder: Location, text: bytes | None) -> bool:
    """Return whether the folder has a saved config, and with `text` whether it has that one."""
    return (folder / FILE).is_file() and (text is None or read_file(folder / FILE) == text)


def _was_saved_in(old: Location, new: Location, text: bytes) -> bool:
    """Return whether a config without a heading still names the folder in which it was saved."""
    if _working_directory(old, new) is not None or _has_config(old, text):
        return True
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        recorded = parse_json((new / "run.json").read_bytes())["outputs"]["config"]
        return f"/{recorded}".endswith(f"/{old / FILE}")
    return False


def _working_directory(old: Location, new: Location) -> Path | None:
    """Return the folder from which the relative path `old` leads to `new`, if there is one."""
    if not (isinstance(old, Path) and isinstance(new, Path) and old.parts):
        return None
    parts = Path(os.path.abspath(new)).parts  # noqa: PTH100 (`resolve` would follow links)
    start = parts[: -len(old.parts)]
    return Path(*start) if start and parts[len(start) :] == old.parts else None


def _moved(place: Location, old: Location, new: Location) -> str | None:
    """Return where a place of the run is, now that the run's folder is `new`."""
    if is_within(place, old):
        inner = PurePath(str(place.resolve())).relative_to(str(old.resolve()))
        return str(new / str(inner) if inner.parts else new)
    start = _working_directory(old, new)
    if start and isinstance(place, Path) and not (place.is_absolute() or ".." in place.parts):
        return str(start / place) if (start / place).exists() else None
    return None
