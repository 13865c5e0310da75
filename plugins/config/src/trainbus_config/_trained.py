"""Building the model that some weights were trained in, and saying how a config differs from it."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import nn

import trainbus as tb
from trainbus.settings import arguments_of, is_credential, without_credentials
from trainbus.storage import Location
from trainbus_config._credentials import filled_in
from trainbus_config._folders import FILE, directories, is_complete, is_within, weights_keeper
from trainbus_config._job import Job
from trainbus_config._merging import Config, read_config
from trainbus_config._mistakes import section
from trainbus_config._plain import as_typed, same
from trainbus_config._reading import Reader
from trainbus_config._saving import SavedConfig
from trainbus_config._signatures import Parameter, signature_of, without_imports
from trainbus_config._values import default_of, read_argument

_MODEL = "model.init_args"


class _Fit(NamedTuple):
    """The config that a fit saved. It is only compared with, since it may be a stranger's."""

    file: Location
    config: Config


def as_built(job: Job) -> tuple[tb.Trainer, nn.Module]:
    """Return a trainer and a model that is to keep its own weights."""
    unused = list(_writers_of_a_fit(job))
    trainer, model, _ = _build(job, {}, unused)
    _say_unused(trainer, unused)
    return trainer, model


def with_weights(job: Job, source: Location, insisted: set[str]) -> tuple[tb.Trainer, nn.Module]:
    """Return a trainer and the trained model.

    The arguments that the checkpoint records replace the files', but not those that options have
    `insisted` on. A difference that the checkpoint cannot mend is refused.
    """
    if not weights_keeper():
        raise tb.ConfigurationError("No plugin reads checkpoints. Install trainbus-checkpoint.")
    checkpoint = tb.load_plugin(weights_keeper())(source)
    recorded = checkpoint.model_arguments()
    fit, writers = _fit_of(source, job), _writers_of_a_fit(job)
    unused = [name for name, folder in writers.items() if not _made(folder, source, fit)]
    changed = ["class_path"] if fit and _has_other_class(job, fit, "model") else []
    _refuse(changed, insisted, source, fit)

    # A constructor may change its arguments before it records them, so only a built model tells.
    trainer, model, given = _build(job, {}, unused)
    intact = _recorded_as_given(job, model, given, recorded)
    if fit and not changed:
        changed = [name for name in _unlike_saved(job, fit, "model") if name not in intact]
        _refuse(changed, insisted, source, fit)
    unlike = _unlike(model, recorded, intact)
    taken = {name: recorded[name] for name in unlike if name in intact - insisted}
    if taken:
        del trainer, model, given  # Two models may not fit in memory.
        trainer, model, given = _build(job, taken, unused)
        unlike = _unlike(model, recorded, intact)
    if not (insisted - intact or insisted & set(unlike)):  # No option accounts for them.
        _refuse(unlike, (), source, fit, option="class_path")
    changed = list(dict.fromkeys(changed + unlike))
    if changed and len(unused) < len(writers):
        del trainer, model, given
        trainer, model, given = _build(job, taken, unused := list(writers))

    trainer.notify(f"The weights are from {checkpoint.load_weights(model)}.")
    if taken:
        trainer.notify(
            f"The model is built as it was trained, with {_listed(taken)}, and not as the config "
            f"says. To change that, give an option such as --model.{min(taken)}=VALUE."
        )
    if changed:
        trainer.notify(f"The options make the model unlike the trained one in {_keys(changed)}.")
    _say_what_is_unchecked(trainer, job, fit, recorded)
    _say_unused(trainer, unused)
    return trainer, model


def _build(
    job: Job, taken: dict[str, Any], unused: list[str]
) -> tuple[tb.Trainer, nn.Module, dict[str, Any]]:
    """Start from the seed each time, so that the data then gets the fit's random numbers."""
    trainer = job.build_trainer(SavedConfig(_without(job.resolved, taken)), without=unused)
    return trainer, *job.build_model(taken)


def _unlike(model: nn.Module, recorded: Mapping[str, Any], intact: set[str]) -> list[str]:
    """Return the recorded arguments that the model has otherwise, or lacks but could be given."""
    own = _own(model)
    return [n for n in recorded if (not _alike(own[n], recorded[n]) if n in own else n in intact)]


def _own(model: nn.Module) -> dict[str, Any]:
    return arguments_of(model) or {}


def _alike(one: Any, other: Any) -> bool:
    """A script may have given 1 where a config gives 1.0."""
    return same(one, other) or ({type(one), type(other)} == {int, float} and one == other)


def _recorded_as_given(
    job: Job, model: nn.Module, given: Mapping[str, Any], recorded: Mapping[str, Any]
) -> set[str]:
    """Return the recorded arguments that the config's class can be given as they are."""
    own, values = _own(model), job.values[_MODEL]
    signature = signature_of(job.calls[_MODEL].factory)

    def is_intact(name: str) -> bool:
        if name not in given and name in signature.parameters:
            return not same(signature.parameters[name].default, recorded[name])
        if name not in given:
            return signature.is_open and name not in own
        if type(given[name]) in (dict, list) and "class_path" not in repr(values[name].data):
            return same(own.get(name), values[name].build())  # Constructors `pop` from theirs.
        return name in own and same(own[name], given[name])

    return set(filter(is_intact, recorded))


def _unlike_saved(job: Job, fit: _Fit, part: str) -> list[str]:
    """Return the arguments of the model or the data that differ from those of the fit."""
    key = f"{part}.init_args"
    saved, values = section(fit.config[part], "init_args"), job.values[key]
    signature = signature_of(job.calls[key].factory)

    def is_same(name: str) -> bool:
        parameter, now = signature.parameters.get(name, Parameter()), values.get(name)
        if name not in saved:
            then = default_of(parameter)
        else:
            try:
                typed = filled_in(saved[name], as_typed(now and now.data))
                then = read_argument(typed, parameter, name)
            except tb.ConfigurationError:
                return False
        if now is None and then is not None and isinstance(then.data, str):
            return same(then.build(), parameter.default)  # The fit's config spelt the default out.
        return now is not None and then is not None and same(now.data, then.data)

    names = [*values, *(n for n in saved if signature.is_open or n in signature.parameters)]
    with without_imports():
        return [str(name) for name in dict.fromkeys(names) if not is_same(name)]


def _has_other_class(job: Job, fit: _Fit, part: str) -> bool:
    return not same(str(fit.config[part].get("class_path")), job.resolved[part]["class_path"])


def _refuse(
    names: list[str],
    insisted: Collection[str],
    source: Location,
    fit: _Fit | None,
    option: str = "",
) -> None:
    if names := [name for name in names if name not in insisted]:
        usual = f"Run that fit's own config, {fit.file}" if fit else "Give what it was trained with"
        raise tb.ConfigurationError(
            f"The model differs in {_keys(names)} from the one that was trained in {source}. "
            f"{usual}. If the change is meant, say so with --model.{option or names[0]}=VALUE."
        )


def _fit_of(source: Location, job: Job) -> _Fit | None:
    """Find the config that was saved with `source`: beside it, above it, or in the job's run."""
    folder = source if source.is_dir() else source.parent
    for place in (folder, folder.absolute().parent, *directories(job.resolved).values()):
        with contextlib.suppress(tb.ConfigurationError, OSError):
            config = read_config(place / FILE, Reader())
            named = directories(config)
            is_saved = is_complete(config) and section(config, "model") and section(config, "data")
            if not (is_saved and weights_keeper() in named):
                continue
            is_home = place.resolve() == next(iter(named.values())).resolve()
            if place is folder or (is_home and is_within(source, named[weights_keeper()])):
                return _Fit(place / FILE, config)
    return None


def _writers_of_a_fit(job: Job) -> dict[str, Location]:
    """Return the record and the logs that belong to a fit, each with that fit's folder."""
    folders, found = directories(job.resolved), {}
    for name, own in folders.items():
        # A fit saves its config only in the first of the folders.
        fitted = [f for f in (own, next(iter(folders.values()))) if (f / FILE).is_file()]
        if fitted and name != weights_keeper():
            found[name] = fitted[0]
    return found


def _made(folder: Location, source: Location, fit: _Fit | None) -> bool:
    """Return whether the fit in `folder` made the weights, so that their score belongs to it."""
    return fit.file.parent.resolve() == folder.resolve() if fit else is_within(source, folder)


def _without(resolved: Config, names: Collection[str]) -> Config:
    given = resolved["model"].get("init_args", {})
    kept = {name: data for name, data in given.items() if name not in names}
    return resolved | {"model": resolved["model"] | {"init_args": kept}}


def _say_unused(trainer: tb.Trainer, names: list[str]) -> None:
    if names:
        trainer.notify(f"This model is not the fit's own, so {', '.join(names)} will not be used.")


def _say_what_is_unchecked(
    trainer: tb.Trainer, job: Job, fit: _Fit | None, recorded: Mapping[str, Any]
) -> None:
    if fit is None:
        unknown = [n for n in job.values[_MODEL] if n not in recorded and not is_credential(n)]
        trainer.notify(
            f"These weights have no saved config, so {_keys(['class_path', *unknown])} cannot be "
            "checked."
        )
        return
    keys = [f"`data.{name}`" for name in _unlike_saved(job, fit, "data")]
    if _has_other_class(job, fit, "data"):
        keys = ["`data.class_path`"]
    keys += ["`seed`"] * (fit.config.get("seed", "0") != str(job.resolved["seed"]))
    if keys:
        trainer.notify(f"The data may not be the fit's: {fit.file} differs in {', '.join(keys)}.")


def _keys(names: list[str]) -> str:
    return ", ".join(f"`model.{name}`" for name in names)


def _listed(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{n}={value!r:.60}" for n, value in without_credentials(arguments).items())
