"""The four commands. They import their libraries late, since `trainbus --help` loads them all."""

import importlib
from collections.abc import Callable, Sequence

import trainbus as tb

_LIBRARIES = ("jsonargparse", "ruamel.yaml", "yaml")


def fit(arguments: Sequence[str]) -> None:
    """Train the model that YAML files describe."""
    _run(fit, arguments)


def validate(arguments: Sequence[str]) -> None:
    """Evaluate a config's best checkpoint on its validation data."""
    _run(validate, arguments)


def test(arguments: Sequence[str]) -> None:
    """Evaluate a config's best checkpoint on its test data."""
    _run(test, arguments)


def predict(arguments: Sequence[str]) -> None:
    """Save the predictions of a config's best checkpoint."""
    _run(predict, arguments)


def _run(command: Callable[..., None], arguments: Sequence[str]) -> None:
    try:
        for library in _LIBRARIES:
            importlib.import_module(library)
    except ImportError as error:
        raise tb.ConfigurationError(
            f"Configs need {error.name}. Install trainbus with its `config` extra, "
            'as with `pip install ".[config]"` in a clone.'
        ) from error
    running = importlib.import_module("trainbus_config._running")
    running.run(command.__name__, command.__doc__, arguments)
