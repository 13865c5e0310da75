"""Running one stage of a config."""

import codecs
import io
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

import trainbus as tb
from trainbus.inspection import printable
from trainbus.storage import Location, locate
from trainbus_config import _folders, _help, _trained
from trainbus_config._credentials import refuse_removed
from trainbus_config._job import Job, calls_in
from trainbus_config._merging import merged
from trainbus_config._saving import SavedConfig, run_directory, saved_text, write_new
from trainbus_config._writing import as_yaml

_FIT = {"--print_config": "Print the merged config with every default, and exit."}
_EVALUATE = _FIT | {
    "--weights PATH": "A checkpoint, or a folder for its best. By default `checkpoint`'s folder.",
    "--as_built": "Load no checkpoint, for a model that is pretrained when it is built.",
}
_PREDICT = _EVALUATE | {
    "--output FILE": "The file for the predictions. By default predictions.pt in the run's folder."
}
_OPTIONS_OF = {"fit": _FIT, "validate": _EVALUATE, "test": _EVALUATE, "predict": _PREDICT}
_DATA_OF = {"validate": ("val",), "test": ("test",), "predict": ("predict", "test")}


def run(stage: str, description: str, arguments: Sequence[str]) -> None:
    usages = _OPTIONS_OF[stage]
    files, options, switches = _split(arguments, ["-h", "--help", *usages])
    names = [usage.split()[0].removeprefix("--") for usage in usages]
    own = {key: text for key, text in options if key in names}
    sys.path.insert(0, str(Path.cwd()))
    config, insisted = merged(files, [pair for pair in options if pair[0] not in names])
    if switches & {"-h", "--help"}:
        print(_help.help_text(stage, description, calls_in(config), usages), end="")
        return
    refuse_removed(config)
    job = Job(config)
    if "--print_config" in switches:
        # In any other encoding the output could not be printed, or not be read as a config.
        is_utf8 = codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8"
        comments = _help.comments(job.calls.values())
        print(as_yaml(job.resolved, comments, only_ascii=not is_utf8), end="")
        return
    as_built = "--as_built" in switches
    _folders.refuse_the_originals(config, uses_checkpoints=not (as_built or "weights" in own))
    if stage == "fit":
        trainer = job.build_trainer(SavedConfig(job.resolved, saved_text(job.resolved)))
        model, data = job.build_model({})[0], job.build("data.init_args")
        trainer.fit(model, _required(data, ["train"]), _loader(data, "val"))
        return
    source = _source(job, own.get("weights"), as_built=as_built)
    if source is None:
        trainer, model = _trained.as_built(job)
    else:
        trainer, model = _trained.with_weights(job, source, insisted)
    loader = _required(job.build("data.init_args"), _DATA_OF[stage])
    if stage == "predict":
        _predict(trainer, model, loader, own.get("output"))
    else:
        getattr(trainer, stage)(model, loader)


def _split(
    arguments: Sequence[str], known: Collection[str]
) -> tuple[list[str], list[tuple[str, str]], set[str]]:
    """Return the files, the options and the switches. The files decide which options exist."""
    files, options, switches = [], [], set()
    words = iter(arguments)
    for word in words:
        key, equals, text = word.partition("=")
        if key in known and equals and key != "--print_config":
            raise tb.ConfigurationError(f"{key} takes no value. Give it alone, or leave it out.")
        if key in known:
            switches.add(key)
        elif not word.startswith("-"):
            files.append(word)
        elif (value := text if equals else next(words, "--")).startswith("--") and not equals:
            raise tb.ConfigurationError(f"{word} has no value. Write {word}=VALUE.")
        elif key == "--config":
            files.append(value)
        else:
            options.append((key.removeprefix("--"), value))
    return files, options, switches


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


def _source(job: Job, weights: str | None, *, as_built: bool) -> Location | None:
    """Return where the weights to evaluate are, or None if the model is to keep its own."""
    if as_built and weights is not None:
        raise tb.ConfigurationError("--as_built loads no weights. Give it or --weights, not both.")
    if as_built:
        return None
    if weights is not None:
        return locate(weights, "weights")
    if (folder := _folders.directories(job.resolved).get(_folders.weights_keeper())) is None:
        problem = "The config has no `checkpoint` plugin"
    elif not folder.exists():
        problem = f"There is no checkpoint in {folder}"
    else:
        return folder
    raise tb.ConfigurationError(
        f"{problem}, so the model would be untrained. Fit it with `checkpoint`, or give "
        "--weights=PATH. If it is pretrained when it is built, give --as_built."
    )


def _predict(trainer: tb.Trainer, model: torch.nn.Module, loader: Any, output: str | None) -> None:
    usual = (run_directory(trainer) or Path()) / "predictions.pt"
    file = locate(output or usual, "output")
    if file.is_dir():
        raise tb.ConfigurationError(f"{file} is a folder. Give --output the name of a file.")
    outputs = trainer.predict(model, loader)
    if trainer.rank == 0:
        torch.save(outputs, data := io.BytesIO())
        write_new(trainer, file, data.getvalue())
        print(printable(file))
