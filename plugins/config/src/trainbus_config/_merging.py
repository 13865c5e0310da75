"""From a command's files and overrides to one nested dict. Nothing is imported or checked yet."""

import io
import re
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

import trainbus as tb
from trainbus.storage import locate

Config = dict[str, Any]

_CLASS_KEYS = ("class_path", "init_args", "dict_kwargs")
_SECTION = re.compile(r"(model|data)(\.init_args)?|trainer|plugins(\.[^.]+)?")


class OptionText(str):
    """A value from the command line. Unlike a file's string, it may stand for a number."""

    __slots__ = ()


def unmarked(value: Any) -> Any:
    """Return a config with an ordinary string in place of each `OptionText`."""
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items()}
    return str(value) if isinstance(value, OptionText) else value


def merged(files: Sequence[str], overrides: Sequence[tuple[str, str]]) -> Config:
    """Merge the files in order, and then the overrides, each a dotted key and a text."""
    config: Config = {}
    for file in files:
        config = _merge(config, _read(file))
    for key, text in overrides:
        config = _merge(config, _override(config, key.split("."), _value_of(key, text)))
    return config


def _read(file: str) -> Config:
    place = locate(file, "config")
    if not place.is_file():
        raise tb.ConfigurationError(f"There is no config file {place}. Check the path.")
    content = _parsed(place.read_bytes(), str(place))
    if not isinstance(content, dict | None):
        raise tb.ConfigurationError(
            f"{place} holds a {type(content).__name__}. Give a mapping, with keys such as `model`."
        )
    return {
        key: _filled(str(key), _with_class_path(key, value))
        for key, value in (content or {}).items()
    }


def _filled(key: str, value: Any) -> Any:
    """Read a section with nothing under it as an empty mapping, so that it erases nothing."""
    if not _is_section(key):
        return value
    if isinstance(value, dict):
        return {name: _filled(f"{key}.{name}", item) for name, item in value.items()}
    return {} if value is None or (value is True and key.startswith("plugins.")) else value


def _is_section(key: str) -> bool:
    return _SECTION.fullmatch(key) is not None


def _parsed(text: bytes | str, source: str) -> Any:
    """Load YAML 1.2 safely. In it `1e-2` is a number, and a repeated key is an error."""
    try:
        return YAML(typ="safe", pure=True).load(
            io.BytesIO(text) if isinstance(text, bytes) else text
        )
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = source if mark is None else f"{source}, line {mark.line + 1},"
        problem = getattr(error, "problem", None) or f"{error}. Save it as UTF-8"
        raise tb.ConfigurationError(
            f"{where} cannot be read as YAML: {' '.join(problem.split())}."
        ) from None


def _value_of(key: str, text: str) -> Any:
    """Leave a single value as text, since only its option's type can say what "007" means."""
    if _is_section(key) or text.lstrip().startswith("{"):
        value = _with_class_path(key, _parsed(text, f"--{key}"))
        return value if value is None else _filled(key, value)
    return OptionText(text)


def _with_class_path(key: str, value: Any) -> Any:
    return {"class_path": value} if key in ("model", "data") and isinstance(value, str) else value


def _override(config: Any, keys: list[str], value: Any) -> Any:
    """Return a nested dict with only that value. `model.hidden` is short for its `init_args`."""
    if not keys:
        return value
    known = config if isinstance(config, dict) else {}
    if "class_path" in known and keys[0] not in _CLASS_KEYS:
        keys = ["init_args", *keys]
    return {keys[0]: _override(known.get(keys[0]), keys[1:], value)}


def _merge(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    if later.get("class_path", earlier.get("class_path")) != earlier.get("class_path"):
        return later if "class_path" in earlier else earlier | later  # Its arguments go with it.
    return earlier | {key: _merge(earlier.get(key), value) for key, value in later.items()}
