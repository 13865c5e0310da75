"""The resolved config as YAML, and the plugin that saves it with the run."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

import trainbus as tb
from trainbus.settings import hyperparameters_of, without_credentials
from trainbus.storage import Location, locate, unused_name
from trainbus_config._merging import Config

_FILE = "config.yaml"
_REMOVED = "*** removed"
_WITH_RUN_DIRECTORY = ("run-record", "checkpoint", "csv-log", "json-log", "tensorboard")


def as_yaml(config: Config, comments: Mapping[str, str] | None = None) -> str:
    """Return `config` as text, with a comment over each dotted key that `comments` has."""

    def commented(value: Any, prefix: str) -> Any:
        if not isinstance(value, dict):
            return value
        mapping = CommentedMap({k: commented(v, f"{prefix}{k}.") for k, v in value.items()})
        for key in value:
            if text := (comments or {}).get(f"{prefix}{key}"):
                line = " ".join(text.replace("%%", "%").split())
                mapping.yaml_set_comment_before_after_key(key, line, 2 * prefix.count("."))
        return mapping

    YAML().dump(commented(config, ""), stream := io.StringIO())
    return stream.getvalue()


def _marked(value: Any, cleaned: Any) -> Any:
    """Return `cleaned`, with each string that has lost a credential marked as unfit to run."""
    if isinstance(value, dict):
        return {key: _marked(item, cleaned[key]) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_marked, value, cleaned))
    if isinstance(value, str) and value != cleaned:
        return f"{_REMOVED}: {cleaned}".removesuffix(": ***")
    return value


def refuse_removed_credentials(value: Any, key: str = "") -> None:
    if isinstance(value, (dict, list)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            refuse_removed_credentials(item, f"{key}.{name}" if isinstance(value, dict) else key)
    elif isinstance(value, str) and value.startswith(_REMOVED):
        raise tb.ConfigurationError(
            f"`{key[1:]}` may have held a credential, so it was not saved. Give it again, as "
            f"--{key[1:]}=VALUE."
        )


def run_directory(trainer: tb.Trainer) -> Location | None:
    """Return the folder of the record, or else that of the checkpoints or of a log."""
    plugins = trainer.plugins
    for name in _WITH_RUN_DIRECTORY:
        if (directory := getattr(plugins.get(name), "directory", None)) is not None:
            return locate(directory, "directory")
    return None


def writers_of_another_run(config: Config, weights: str) -> list[str]:
    """Return the record and the logs that belong to a fit which did not make these weights."""
    folders = {
        name: locate(directory, "directory").resolve()
        for name in _WITH_RUN_DIRECTORY
        if (directory := (config["plugins"].get(name) or {}).get("directory"))
    }
    source = locate(weights, "weights").resolve()
    if any(f"{source}/".startswith(f"{folder}/") for folder in folders.values()):
        return []
    fitted = [(folder / _FILE).is_file() for folder in folders.values()]
    # A fit saves its config only in the first of the folders.
    return [
        name
        for name, own in zip(folders, fitted, strict=True)
        if name != "checkpoint" and (own or fitted[0])
    ]


def write_new(trainer: tb.Trainer, file: Location, data: bytes) -> None:
    """Write a file. Another one of that name is moved aside."""
    if file.exists():
        if file.read_bytes() == data:
            return
        aside: Any = unused_name(file)
        file.rename(aside)
        trainer.notify(f"The earlier {file.name} is now {aside}.")
    if isinstance(file, Path):
        file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)


class SavedConfig:
    """Saves the config once the fit has begun, and tells the record what the config gave."""

    name = "config"

    def __init__(self, resolved: Config) -> None:
        self._config = resolved
        self._file: Location | None = None

    def fork(self) -> None:
        """Take no part in trial runs."""

    def fit_start(self, trainer: tb.Trainer) -> None:
        if trainer.rank != 0 or trainer.fast_dev_run:
            return
        if (directory := run_directory(trainer)) is None:
            trainer.notify("Nothing of this run is kept. Add `run-record` or `checkpoint`.")
            return
        self._file = directory / _FILE
        write_new(
            trainer,
            self._file,
            as_yaml(_marked(self._config, without_credentials(self._config))).encode(),
        )

    @tb.hookimpl(optionalhook=True)
    def extra_hyperparameters(self, model: object) -> dict[str, Any]:
        """The model's own values win, since a search may have changed one, except for objects."""
        own = hyperparameters_of(model)
        given, data = (self._config[part].get("init_args", {}) for part in ("model", "data"))
        classes = {
            f"{part}.class_path": self._config[part]["class_path"] for part in ("model", "data")
        }
        given = {k: v for k, v in given.items() if k not in own or isinstance(v, (dict, list))}
        return given | {f"data.{name}": value for name, value in data.items()} | classes

    @tb.hookimpl(optionalhook=True)
    def output_locations(self) -> dict[str, Location]:
        return {} if self._file is None else {self.name: self._file}
