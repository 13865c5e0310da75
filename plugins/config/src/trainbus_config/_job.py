"""A config, checked against the signatures of the classes that it names, and then built."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

import trainbus as tb
from trainbus import settings
from trainbus_config._merging import Config
from trainbus_config._mistakes import refuse_unknown, section
from trainbus_config._reading import Reader
from trainbus_config._signatures import Parameter, imported, signature_of
from trainbus_config._values import (
    Value,
    built,
    data_of,
    read_argument,
    read_arguments,
)

PARTS = ("model", "data")
SEED = Parameter(int, 0, "The seed of Python, numpy and torch.")


class Call(NamedTuple):
    """A class or a function that the config names, with the arguments as they were typed."""

    key: str
    factory: Any
    given: dict[str, Any]
    skip: tuple[str, ...] = ()


def calls_in(config: Config) -> Iterator[Call]:
    """Import all that the config names."""
    for part in PARTS:
        given = section(config, part)
        if (path := given.get("class_path")) is not None:
            factory = _factory(path, f"{part}.class_path")
            yield Call(f"{part}.init_args", factory, section(given, "init_args", f"{part}."))
    yield Call("trainer", tb.Trainer, section(config, "trainer"), ("plugins", "disable"))
    plugins = section(config, "plugins")
    for name, options in plugins.items():
        if options is False:
            continue
        key, given = f"plugins.{name}", section(plugins, name, "plugins.")
        if "class_path" in given:
            refuse_unknown(given, ("class_path", "init_args"), f"{key}.")
            factory = _factory(given["class_path"], f"{key}.class_path")
            yield Call(f"{key}.init_args", factory, section(given, "init_args", f"{key}."))
        elif "." in str(name):
            raise tb.ConfigurationError(
                f"A plugin of your own goes under any name, as in `mine: {{class_path: {name}}}`."
            )
        else:
            yield Call(key, tb.load_plugin(str(name)), given)


def parameters_of(call: Call) -> dict[str, Parameter]:
    """Return what a config may give to the call, by dotted key."""
    found = signature_of(call.factory).parameters
    return {f"{call.key}.{name}": found[name] for name in found if name not in call.skip}


class Job:
    """A checked config. Only its `build` methods call anything that it names.

    Attributes:
        calls: All that the config names, by the key of its arguments.
        values: The checked arguments of each of them.
        resolved: The config with every default filled in, as plain data.
    """

    def __init__(self, config: Config) -> None:
        refuse_unknown(config, ("seed", *PARTS, "trainer", "plugins"), "")
        self.calls = {call.key: call for call in calls_in(config)}
        for part in PARTS:
            refuse_unknown(section(config, part), ("class_path", "init_args"), f"{part}.")
            if f"{part}.init_args" not in self.calls:
                raise tb.ConfigurationError(
                    f"The config names no {part}. Add a line such as `{part}: "
                    f"{{class_path: job.{part.title()}}}`, for a class in job.py."
                )
        self.values: dict[str, dict[str, Value]] = {
            key: read_arguments(call.factory, call.given, key, call.skip)
            for key, call in self.calls.items()
        }
        self.resolved = self._resolved(config)
        Reader().measure(self.resolved, "The config with its defaults")

    def _resolved(self, config: Config) -> Config:
        resolved = {"seed": read_argument(config.get("seed", "0"), SEED, "seed").data}
        resolved |= {part: self._resolved_call(part, config[part]) for part in PARTS}
        plugins = {
            str(name): given is not False and self._resolved_call(f"plugins.{name}", given)
            for name, given in section(config, "plugins").items()
        }
        return resolved | {"trainer": data_of(self.values["trainer"]), "plugins": plugins}

    def _resolved_call(self, key: str, given: Any) -> Config:
        if key in self.values:
            return data_of(self.values[key])
        arguments = data_of(self.values[f"{key}.init_args"])
        return {"class_path": str(given["class_path"])} | (
            {"init_args": arguments} if arguments else {}
        )

    def build_trainer(self, *own_plugins: object, without: Collection[str] = ()) -> tb.Trainer:
        tb.seed_everything(self.resolved["seed"])
        listed = self.resolved["plugins"]
        disabled = [name for name, options in listed.items() if options is False]
        keys = [f"plugins.{name}" for name in listed if name not in (*disabled, *without)]
        plugins = [self.build(key if key in self.calls else f"{key}.init_args") for key in keys]
        options = built(self.values["trainer"])
        return tb.Trainer([*plugins, *own_plugins], disable=disabled, **options)

    def build(self, key: str) -> Any:
        factory = self.calls[key].factory
        return factory(**built(self.values[key])) if callable(factory) else factory

    def build_model(self, replaced: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
        """Return the model, and the arguments that it was given."""
        values = self.values["model.init_args"]
        arguments = built({n: v for n, v in values.items() if n not in replaced}) | replaced
        model = self.calls["model.init_args"].factory(**arguments)
        if not isinstance(model, nn.Module):
            raise tb.ConfigurationError(
                f"`model.class_path` gave a {type(model).__name__}. Name a `torch.nn.Module`."
            )
        if settings.arguments_of(model) is None:
            settings.remember_arguments(model, arguments)
        return model, arguments


def _factory(path: object, key: str) -> Any:
    try:
        found = imported(str(path))
    except ImportError as error:
        raise tb.ConfigurationError(
            f"`{key}` is {path!r:.200}, which cannot be imported: {error!s:.200}. Give "
            "`module.Name`, for a module that is installed or in the working directory."
        ) from error
    if not callable(found):
        raise tb.ConfigurationError(f"`{key}` is {path!r}. Give a class or a function.")
    return found
