"""Running one stage of a config."""

import io
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentParser, set_parsing_settings

import trainbus as tb
from trainbus import settings
from trainbus.storage import locate
from trainbus_config._job import Job
from trainbus_config._merging import merged
from trainbus_config._saving import (
    SavedConfig,
    as_yaml,
    refuse_removed_credentials,
    run_directory,
    write_new,
    writers_of_another_run,
)

_SWITCHES = ("-h", "--help", "--print_config")
_OWN_OPTIONS = {
    "weights": "A checkpoint, or a folder for its best. By default the `checkpoint` plugin's.",
    "output": "The file for the predictions. By default predictions.pt in the run's folder.",
}
_OPTIONS_OF = {"fit": (), "predict": ("weights", "output")}
_DATA_OF = {"validate": ("val",), "test": ("test",), "predict": ("predict", "test")}


def run(stage: str, description: str, arguments: Sequence[str]) -> None:
    set_parsing_settings(unset_sentinel=True)  # Otherwise an empty value would suit every type.
    try:
        _run(stage, description, arguments)
    finally:
        set_parsing_settings(unset_sentinel=False)


def _run(stage: str, description: str, arguments: Sequence[str]) -> None:
    files, overrides, switches = _split(arguments)
    names = _OPTIONS_OF.get(stage, ("weights",))
    own = {key: text for key, text in overrides if key in names}
    sys.path.insert(0, str(Path.cwd()))
    parser = ArgumentParser(
        prog=f"trainbus {stage}", description=description, exit_on_error=False,
        usage="%(prog)s CONFIG.yaml... [--KEY=VALUE]... [--print_config]",
        epilog="Later files win, and options win over files. --model.NAME is short for "
        "--model.init_args.NAME. With a config, this help has its classes' options too.",
    )  # fmt: skip
    job = Job(merged(files, [pair for pair in overrides if pair[0] not in names]), parser)
    if switches & {"-h", "--help"}:
        parser.add_argument("--print_config", action="store_true", help="Print it all, and exit.")
        for name in names:
            parser.add_argument(f"--{name}", help=_OWN_OPTIONS[name])
        job.print_help()
        return
    job.check()
    resolved = job.resolved()
    refuse_removed_credentials(resolved)
    if switches:
        print(as_yaml(resolved, job.help_texts()), end="")
        return
    others = writers_of_another_run(resolved, own["weights"]) if "weights" in own else []
    trainer = job.build_trainer(SavedConfig(resolved), without=others)
    if others:
        trainer.notify(f"These weights are another run's, so {', '.join(others)} will not be used.")
    model, data = job.build("model.init_args"), job.build("data.init_args")
    if not isinstance(model, torch.nn.Module):
        raise tb.ConfigurationError(
            f"`model.class_path` gave a {type(model).__name__}. Name a `torch.nn.Module`."
        )
    if settings.arguments_of(model) is None:
        settings.remember_arguments(model, job.arguments("model.init_args"))
    if stage == "fit":
        trainer.fit(model, _required(data, ["train"]), _loader(data, "val"))
        return
    loader = _required(data, _DATA_OF[stage])
    _load_weights(trainer, model, own.get("weights"))
    if stage == "predict":
        _predict(trainer, model, loader, own.get("output"))
    else:
        getattr(trainer, stage)(model, loader)


def _split(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, str]], set[str]]:
    """Return the files, the overrides and the switches. The files decide which options exist."""
    files, overrides, switches = [], [], set()
    words = iter(arguments)
    for word in words:
        key, equals, text = word.partition("=")
        if key in _SWITCHES:
            switches.add(key)
        elif not word.startswith("-"):
            files.append(word)
        elif (value := text if equals else next(words, "--")).startswith("--") and not equals:
            raise tb.ConfigurationError(f"{word} has no value. Write {word}=VALUE.")
        elif key == "--config":
            files.append(value)
        else:
            overrides.append((key.removeprefix("--"), value))
    return files, overrides, switches


def _loader(data: object, name: str) -> Any:
    found = getattr(data, name, None)
    return found() if callable(found) and not isinstance(found, Iterable) else found


def _required(data: object, names: Sequence[str]) -> Any:
    for name in names:
        if (found := _loader(data, name)) is not None:
            return found
    raise tb.ConfigurationError(
        f"{type(data).__name__} has no `{'` or `'.join(names)}`. Give it that attribute or method, "
        "with a DataLoader or other batches."
    )


def _load_weights(trainer: tb.Trainer, model: torch.nn.Module, source: str | None) -> None:
    saved = trainer.plugins.get("checkpoint")
    if source is not None:
        saved = tb.load_plugin("checkpoint")(source)
    if saved is None:
        trainer.notify("With neither `checkpoint` nor --weights, the model stays as it was built.")
    else:
        trainer.notify(f"The weights are from {saved.load_weights(model)}.")


def _predict(trainer: tb.Trainer, model: torch.nn.Module, loader: Any, output: str | None) -> None:
    usual = (run_directory(trainer) or Path()) / "predictions.pt"
    file = locate(output or usual, "output")
    outputs = trainer.predict(model, loader)
    if trainer.rank == 0:
        torch.save(outputs, data := io.BytesIO())
        write_new(trainer, file, data.getvalue())
        print(file)
