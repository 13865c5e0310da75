"""Writing the resolved config and the predictions with the run."""

import contextlib
from typing import Any

import trainbus as tb
from trainbus.files import replacing
from trainbus.settings import hyperparameters_of
from trainbus.storage import Location, locate, unused_name
from trainbus_config._credentials import marked
from trainbus_config._folders import FILE, heading, with_run_directory
from trainbus_config._merging import Config
from trainbus_config._reading import Reader
from trainbus_config._writing import as_yaml


def run_directory(trainer: tb.Trainer) -> Location | None:
    """Return the folder of the record, or else that of the checkpoints or of a log."""
    plugins = trainer.plugins
    for name in with_run_directory(plugins):
        if (directory := getattr(plugins.get(name), "directory", None)) is not None:
            return locate(directory, "directory")
    return None


def saved_text(resolved: Config) -> bytes:
    """Return the file that a fit saves. One that could not be read again is refused."""
    text = (heading(resolved) + as_yaml(marked(resolved))).encode()
    Reader().document(text, "The config with its defaults")
    return text


def write_new(trainer: tb.Trainer, file: Location, data: bytes) -> None:
    """Write a file. Another one of that name is moved aside, once the new one is written."""
    if file.exists() and file.read_bytes() == data:
        return
    aside: Any = unused_name(file) if file.exists() else None
    try:
        with replacing(file) as opened:
            opened.write(data)
            opened.flush()
            if aside is not None:
                file.rename(aside)
    except BaseException:
        with contextlib.suppress(OSError):
            if aside is not None and not file.exists():
                aside.rename(file)
        raise
    if aside is not None:
        trainer.notify(f"The earlier {file.name} is now {aside}.")


class SavedConfig:
    """Saves the config once the fit has begun, and tells the record what the config gave.

    Args:
        resolved: The config with its defaults.
        text: What a fit is to save.
    """

    name = "config"

    def __init__(self, resolved: Config, text: bytes = b"") -> None:
        self._config, self._text = resolved, text
        self._file: Location | None = None

    def fork(self) -> None:
        """Take no part in trial runs."""

    def fit_start(self, trainer: tb.Trainer) -> None:
        if trainer.rank != 0 or trainer.fast_dev_run:
            return
        if (directory := run_directory(trainer)) is None:
            trainer.notify("Nothing of this run is kept. Add `run-record` or `checkpoint`.")
            return
        write_new(trainer, directory / FILE, self._text)
        self._file = directory / FILE

    def teardown(self, trainer: tb.Trainer, error: BaseException | None) -> None:
        """Save it again if the run's folder was removed. That must not hide the fit's error."""
        with contextlib.suppress(*(() if error is None else (OSError,))):
            if self._file is not None and not self._file.exists():
                write_new(trainer, self._file, self._text)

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
