"""A config, checked against the signatures of the classes that it names, and then built."""

import argparse
import contextlib
import copy
import difflib
import functools
import inspect
import operator
import pkgutil
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_dumper
from ruamel.yaml import YAML
from torch import nn

import trainbus as tb
from trainbus_config._merging import Config, OptionText, unmarked
from trainbus_config._saving import as_yaml

_PARTS = ("model", "data")
_WRONG_TYPE = (
    r"Expected an? (?P<types>\w+)\. Got value: ?(?P<value>.*)",
    r"Does not validate .*? Subtypes: \[(?P<types>[\w, ]*)\] .* Given value: (?P<value>.*)",
)
_MODULE_INIT = nn.Module.__init__  # It has `**kwargs`, only to refuse them.
_NO_TEXT_FORM = "Unable to serialize instance"

# jsonargparse's own dumper writes YAML 1.1, in which the text "08" needs no quotes.
set_dumper("yaml-1.2", as_yaml)


class Job:
    """Knows the options of everything that `config` names. Only `build` calls any of it."""

    def __init__(self, config: Config, parser: ArgumentParser) -> None:
        self._parser = parser
        self._factories: dict[str, Any] = {}  # The keys are those of their arguments.
        self._untyped: dict[str, Config] = {}  # jsonargparse would turn their "1.10" into 1.1.
        self._keys = ["seed", "trainer", "plugins", *_PARTS]
        plugins = _section(config, "plugins")
        self._disabled = [name for name, options in plugins.items() if options is False]
        # argparse spells a name such as run-record with an underscore.
        self._plugins = {n: str(n).replace("-", "_") for n in plugins if n not in self._disabled}
        self._config = {
            key: value for key, value in config.items() if key not in ("plugins", "trainer")
        }
        parser.add_argument(
            "--seed", type=int, default=0, help="The seed of Python, numpy and torch."
        )
        for part in _PARTS:
            self._add_part(part)
        self._add("trainer", tb.Trainer, _section(config, "trainer"), skip={"plugins", "disable"})
        for name, key in self._plugins.items():
            options = _section(plugins, name, "plugins.")
            self._add(f"plugins.{key}", tb.load_plugin(str(name)), options)
        self._values: Any = None
        self._built: Any = None

    def check(self) -> None:
        self._refuse_unknown_keys(self._config, "")
        if missing := [part for part in _PARTS if f"{part}.init_args" not in self._factories]:
            raise tb.ConfigurationError(
                f"The config names no {missing[0]}. Add a line such as `{missing[0]}: "
                f"{{class_path: job.{missing[0].title()}}}`, for a class in job.py."
            )
        with self._reported():
            self._values = self._parser.parse_object(unmarked(self._config))

    def resolved(self) -> Config:
        """Return the config with every default filled in, as plain data."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", rf"\s*{_NO_TEXT_FORM}")
            text = self._parser.dump(self._values, format="yaml-1.2", skip_unset=True)
        dumped = _without_objects(YAML(typ="safe", pure=True).load(text))
        for key, values in self._untyped.items():
            if values:
                functools.reduce(operator.getitem, key.split("."), dumped).update(values)
        listed = {n: dumped.get("plugins", {}).get(key, {}) for n, key in self._plugins.items()}
        return {**dumped, "plugins": listed | dict.fromkeys(self._disabled, False)}

    def help_texts(self) -> dict[str, str]:
        """Return what the docstrings say of each key."""
        return {
            self._as_typed(action.dest): action.help
            for action in self._options()
            if action.help and action.dest not in self._factories
        }

    def print_help(self) -> None:
        for action in self._options():  # jsonargparse adds options that these commands lack.
            if action.dest in self._factories or action.dest.endswith(".help"):
                action.help = argparse.SUPPRESS
        print(self._as_typed(self._parser.format_help()), end="")

    def _as_typed(self, text: str) -> str:
        for name, key in self._plugins.items():
            text = re.sub(rf"\bplugins\.{re.escape(key)}\b", f"plugins.{name}", text)
        return text

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            raise tb.ConfigurationError(self._as_typed(_plainer(str(error)))) from None

    def _options(self) -> list[argparse.Action]:
        return self._parser._actions  # noqa: SLF001 (argparse has no public list of them)

    def build_trainer(self, *own_plugins: object, without: Collection[str]) -> tb.Trainer:
        tb.seed_everything(self._values.seed)
        with self._reported():
            self._built = self._parser.instantiate(self._values)
        plugins = [
            self.build(f"plugins.{key}") for n, key in self._plugins.items() if n not in without
        ]
        options = self.arguments("trainer")
        return tb.Trainer([*plugins, *own_plugins], disable=self._disabled, **options)

    def build(self, key: str) -> Any:
        factory = self._factories[key]
        return factory if inspect.ismodule(factory) else factory(**self.arguments(key))

    def arguments(self, key: str) -> dict[str, Any]:
        found = self._built.get(key, {})
        parsed = found.as_dict() if isinstance(found, Namespace) else found
        return {**parsed, **copy.deepcopy(self._untyped.get(key, {}))}

    def _add_part(self, part: str) -> None:
        given = _section(self._config, part)
        self._parser.add_argument(
            f"--{part}.class_path",
            type=str,
            help=f"The class of the {part}, or a function that returns it, as `module.Name`.",
        )
        self._keys.append(f"{part}.class_path")
        if (path := given.get("class_path")) is not None:
            arguments = _section(given, "init_args", f"{part}.")
            self._config[part] = {key: value for key, value in given.items() if key != "init_args"}
            self._add(f"{part}.init_args", _imported(path, f"{part}.class_path"), arguments)

    def _add(
        self, key: str, factory: Any, given: Mapping[str, Any], skip: set[str | int] | None = None
    ) -> None:
        self._factories[key] = factory
        self._keys.append(key)
        if given:
            outer, _, last = key.rpartition(".")
            (self._config.setdefault(outer, {}) if outer else self._config)[last] = given
        if inspect.ismodule(factory):
            return
        if hasattr(factory, "__attrs_attrs__"):
            added = self._parser.add_function_arguments(
                _as_function(factory), key, fail_untyped=False
            )
        elif inspect.isclass(factory):
            added = self._parser.add_class_arguments(
                factory, key, skip=skip, instantiate=False, fail_untyped=False
            )
        else:
            added = self._parser.add_function_arguments(factory, key, fail_untyped=False)
        self._keys += added
        if _takes_any_keyword(factory, {name.split(".")[key.count(".") + 1] for name in added}):
            for name in given:
                if f"{key}.{name}" not in added:
                    self._parser.add_argument(f"--{key}.{name}", type=Any)
                    self._keys.append(f"{key}.{name}")
        self._untyped[key] = {
            name: value
            for name, value in given.items()
            if f"{key}.{name}" not in added or _is_untyped(factory, name)
            if not isinstance(value, OptionText) and "'class_path'" not in repr(value)
        }

    def _refuse_unknown_keys(self, section: Mapping[Any, Any], prefix: str) -> None:
        """jsonargparse does this too, but it passes over an empty mapping, and suggests nothing."""
        known = {
            key.removeprefix(prefix).split(".")[0] for key in self._keys if key.startswith(prefix)
        }
        for name, value in section.items():
            if name not in known:
                close = difflib.get_close_matches(str(name), known, 1)
                advice = f"Did you mean {close[0]!r}?" if close else f"There are: {sorted(known)}."
                raise tb.ConfigurationError(
                    f"The key `{self._as_typed(prefix)}{name}` is unknown. {advice}"
                )
            if f"{prefix}{name}" in (*self._factories, *_PARTS, "plugins"):
                self._refuse_unknown_keys(value or {}, f"{prefix}{name}.")


def _section(config: Mapping[str, Any], key: str, prefix: str = "") -> dict[str, Any]:
    found = config.get(key)
    if not isinstance(found, dict | None):
        raise tb.ConfigurationError(
            f"`{prefix}{key}` is {found!r:.60}. Give a mapping from names to values, as in "
            f"`{key}: {{name: ...}}`."
        )
    return found or {}


def _imported(path: object, key: str) -> Any:
    try:
        found = pkgutil.resolve_name(str(path))
    except (AttributeError, ImportError, ValueError) as error:
        raise tb.ConfigurationError(
            f"`{key}` is {path!r}, which cannot be imported: {error}. Give `module.Name`, for a "
            "module that is installed or in the working directory."
        ) from error
    if not callable(found):
        raise tb.ConfigurationError(f"`{key}` is {path!r}. Give a class or a function.")
    return found


def _as_function(kind: type) -> Any:
    """Return a function with an attrs class's signature.

    jsonargparse would read the fields' types, which are those that a converter returns.
    """

    def stand_in() -> None: ...

    vars(stand_in)["__signature__"] = inspect.signature(kind, eval_str=True)
    stand_in.__doc__ = kind.__doc__
    return stand_in


def _takes_any_keyword(factory: Any, found: set[str]) -> bool:
    """Return whether it has `**options` that jsonargparse could not trace to a signature."""
    parameters = inspect.signature(factory).parameters
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return is_open and found <= parameters.keys() and factory.__init__ is not _MODULE_INIT


def _is_untyped(factory: Any, name: str) -> bool:
    """Return whether neither an annotation nor a default says what the argument is."""
    found = inspect.signature(factory).parameters.get(name)
    if found is None or found.annotation not in (found.empty, Any):
        return False
    return found.default is None or found.default is found.empty


def _without_objects(value: Any) -> Any:
    """Leave out each default that is an object. A later run gets it from the signature again."""
    if not isinstance(value, dict):
        return value
    return {
        key: _without_objects(item)
        for key, item in value.items()
        if isinstance(item, dict) or _NO_TEXT_FORM not in repr(item)
    }


def _plainer(message: str) -> str:
    message = " ".join(message.split())
    message = re.sub(r"<class '(?:[\w.]*\.)?(\w+)'>", r"\1", message).replace("NoneType", "null")
    for pattern in _WRONG_TYPE:
        if found := re.fullmatch(rf'Parser key "(?P<key>[^"]*)": {pattern}', message):
            types = found["types"].replace(", ", " or ")
            return f"`{found['key']}` is {found['value']}, which has the wrong type. Give {types}."
    return message
