"""From a command's files and options to one nested dict. Nothing is imported or checked yet."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import trainbus as tb
from trainbus.storage import Location, locate
from trainbus_config import _folders
from trainbus_config._credentials import is_removed
from trainbus_config._reading import Reader, read_file
from trainbus_config._scalars import Unquoted, is_none, reading_of
from trainbus_config._values import CLASS_KEYS

Config = dict[str, Any]

_SECTION = re.compile(r"(model|data)(\.init_args)?|trainer|plugins(\.[^.]+)?")


class Merged(NamedTuple):
    """A config, and which of the model's arguments, or its `class_path`, options have set."""

    config: Config
    insisted: set[str]


def merged(files: Sequence[str], options: Sequence[tuple[str, str]]) -> Merged:
    """Merge the files in order, and then the options, each a dotted key and a text."""
    config: Config = {}
    reader, insisted = Reader(), set()
    for file in files:
        config = _merge(config, read_config(locate(file, "config"), reader))
    for key, text in options:
        value = reader.option(key, text)
        value = None if value is None else _as_section(key, value)
        change = _override(config, [Unquoted(name) for name in key.split(".")], value)
        config = _merge(config, change)
        if isinstance(model := change.get("model"), dict):
            given = model.get("init_args")
            insisted |= {*model.keys() - {"init_args"}, *(given if isinstance(given, dict) else ())}
    return Merged(config, insisted)


def read_config(file: Location, reader: Reader) -> Config:
    """Return one file's config. If a fit saved it, its folders follow the file."""
    text = read_file(file)
    content = reader.document(text, str(file))
    if not isinstance(content, dict | None):
        kind = "list" if isinstance(content, list) else "single value"
        raise tb.ConfigurationError(
            f"{file} holds a {kind}. Give a mapping, with keys such as `model`."
        )
    config = {key: _as_section(key, value) for key, value in (content or {}).items()}
    return _folders.relocated(config, file, text)


def _as_section(key: str, value: Any) -> Any:
    """Spell out a section's short forms. One with nothing under it erases nothing."""
    if not _SECTION.fullmatch(key):
        return value
    if isinstance(value, dict):
        return {name: _as_section(f"{key}.{name}", item) for name, item in value.items()}
    if is_none(value) or value == "":
        return {}
    if key in ("model", "data") and isinstance(value, str):
        return {"class_path": value}
    reading = reading_of(value) if key.startswith("plugins.") and isinstance(value, str) else None
    if reading and isinstance(reading.value, bool):
        return {} if reading.value else False
    return value


def _override(config: Any, keys: list[Unquoted], value: Any) -> Any:
    """Return a nested dict with only that value. `model.hidden` is short for its `init_args`."""
    if not keys:
        return value
    known = config if isinstance(config, dict) else {}
    if "class_path" in known and keys[0] not in CLASS_KEYS:
        keys = [Unquoted("init_args"), *keys]
    return {keys[0]: _override(known.get(keys[0]), keys[1:], value)}


def _merge(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    named = earlier.get("class_path")
    if named is not None and not is_removed(named) and later.get("class_path", named) != named:
        return later  # The earlier class's arguments go with it.
    return earlier | {key: _merge(earlier.get(key), value) for key, value in later.items()}
