"""Checkpoints in Lightning's format."""

import copy
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

import trainbus as tb
from trainbus.inspection import is_automatic
from trainbus_lightning import _counters
from trainbus_lightning._callbacks import of_kind
from trainbus_lightning._library import unsupported
from trainbus_lightning._session import Session

Checkpoint = dict[str, Any]

_SCALER = "MixedPrecision"
_PLUGINS = "trainbus_plugins"


def dump(session: Session, weights_only: bool) -> Checkpoint:
    module, datamodule, counters = session.module, session.trainer.datamodule, session.counters
    loaders = [loader.state_dict() for loader in session.sources["train"].stateful()]
    checkpoint: Checkpoint = {
        "epoch": counters.epoch,
        "global_step": counters.global_step,
        "pytorch-lightning_version": session.library.get("__version__"),
        "state_dict": module.state_dict(),
        "loops": _counters.as_loops(counters, is_automatic(module), loaders),
    }
    if not weights_only:
        states = ((c.state_key, c.state_dict()) for c in session.trainer.callbacks)
        checkpoint["callbacks"] = {key: state for key, state in states if state}
        checkpoint["optimizer_states"] = [o.state_dict() for o in session.optimizers.raw]
        checkpoint["lr_schedulers"] = [c.scheduler.state_dict() for c in session.optimizers.configs]
        if (mixed := session.precision.plugin) is not None and (scaler := mixed.state_dict()):
            checkpoint[_SCALER] = scaler
    if plugins := {name: p.state_dict() for name, p in _stateful_plugins(session).items()}:
        checkpoint[_PLUGINS] = plugins
    for owner in (module, datamodule):
        if owner is not None and owner.hparams:
            checkpoint |= _hyperparameters(owner)
    if datamodule is not None and (state := datamodule.state_dict()):
        checkpoint[type(datamodule).__qualname__] = state
    session.calls.emit("on_save_checkpoint", checkpoint, to="module" if weights_only else "all")
    return checkpoint


def _hyperparameters(owner: Any) -> Checkpoint:
    values, omegaconf = owner.hparams, sys.modules.get("omegaconf")
    found = {owner.CHECKPOINT_HYPER_PARAMS_KEY: values}
    if omegaconf is not None and isinstance(values, omegaconf.Container):
        found[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(values)
    else:
        found[owner.CHECKPOINT_HYPER_PARAMS_KEY] = dict(values)
    if hasattr(owner, "_hparams_name"):
        found[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name  # noqa: SLF001
    return found


def _stateful_plugins(session: Session) -> dict[str, Any]:
    """Return the user's trainbus plugins that training depends on. A logger is not one."""
    return {
        name: plugin
        for name, plugin in session.engine.plugins.items()
        if any(given is plugin or given == name for given in session.plugins)
        and hasattr(plugin, "state_dict")
        and not tb.Traits.of(plugin).state_optional
    }


def checkpoint_io(session: Session) -> Any:
    return session.library.get("plugins.io.TorchCheckpointIO")()


def save(session: Session, path: Any, weights_only: bool) -> None:
    checkpoint = dump(session, weights_only)
    if session.engine.rank == 0 and "://" in str(path):
        checkpoint_io(session).save_checkpoint(checkpoint, path)
    elif session.engine.rank == 0:
        _write(checkpoint, Path(path).expanduser())
    session.trainer.strategy.barrier()


def _write(checkpoint: Checkpoint, path: Path) -> None:
    """Replace the file whole, or raise and leave it as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def locate(session: Session, wanted: Any) -> Any:
    """Return the path that `ckpt_path` stands for, if there is one."""
    trainer = session.trainer
    if wanted == "best":
        if path := getattr(trainer.checkpoint_callback, "best_model_path", None):
            return path
        raise tb.ConfigurationError(
            'ckpt_path="best" needs a ModelCheckpoint that has saved a file, and there is none. '
            "Pass a path, or pass the model to use the weights that it has."
        )
    if wanted == "last":
        paths = [c.ckpt_path for c in of_kind(trainer.callbacks, "OnExceptionCheckpoint")]
        for callback in of_kind(trainer.callbacks, "ModelCheckpoint"):
            paths += callback._find_last_checkpoints(trainer)  # noqa: SLF001
        system = session.library.fabric("utilities.cloud_io.get_filesystem")
        if found := [path for path in paths if system(path).exists(path)]:
            return max(found, key=lambda path: system(path).modified(path))
        warnings.warn(
            'ckpt_path="last" found no checkpoint, so none is loaded. ModelCheckpoint writes one '
            "with save_last=True.",
            stacklevel=5,
        )
        return None
    if wanted == "hpc" or str(wanted).partition(":")[0] == "registry":
        raise unsupported(f"ckpt_path={wanted!r}", 'Give a path, "best" or "last".')
    return wanted


def read(session: Session, path: Any, weights_only: bool | None) -> Checkpoint:
    options = {} if weights_only is None else {"weights_only": weights_only}
    with session.library.get("utilities.migration.pl_legacy_patch")():
        checkpoint = checkpoint_io(session).load_checkpoint(path, **options)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise tb.ConfigurationError(
            f'{path} is not a Lightning checkpoint: it has no "state_dict". To load plain weights, '
            "call `model.load_state_dict`."
        )
    migrate = session.library.get("utilities.migration.migrate_checkpoint")
    migrated: Checkpoint = migrate(checkpoint)[0]
    return migrated


def restore_objects(session: Session, checkpoint: Checkpoint) -> None:
    """Load the module, the data module and the callbacks."""
    module, trainer = session.module, session.trainer
    datamodule, callbacks = trainer.datamodule, trainer.callbacks
    session.calls.emit("on_load_checkpoint", checkpoint, to="module")
    module.load_state_dict(checkpoint["state_dict"], strict=getattr(module, "strict_loading", True))
    if datamodule is not None and (key := type(datamodule).__qualname__) in checkpoint:
        datamodule.load_state_dict(checkpoint[key])
    session.plugin_states = checkpoint.get(_PLUGINS, {})
    if (states := checkpoint.get("callbacks")) is None:
        return
    if session.fitting and (absent := set(states) - {c.state_key for c in callbacks}):
        warnings.warn(
            f"The checkpoint holds the state of {sorted(map(str, absent))}, which this trainer "
            "does not have. Add those callbacks to carry on with them.",
            stacklevel=5,
        )
    session.calls.emit("on_load_checkpoint", checkpoint, to="callbacks")
    for callback in callbacks:
        if state := states.get(callback.state_key):
            callback.load_state_dict(copy.deepcopy(state))


def restore_plugins(session: Session) -> None:
    """Load the user's trainbus plugins, once the run has set them up."""
    states, session.plugin_states = session.plugin_states, {}
    plugins = _stateful_plugins(session) if states else {}
    for name, state in states.items():
        if name in plugins:
            plugins[name].load_state_dict(state)
        else:
            warnings.warn(
                f"The checkpoint holds the state of the plugin {name!r}, which is not in "
                "`plugins=`. Add it to carry on with it.",
                stacklevel=2,
            )


def restore_training(session: Session, checkpoint: Checkpoint) -> None:
    """Load the optimizers, the schedulers and the counters."""
    trainer, optimizers = session.trainer, session.optimizers
    if "optimizer_states" not in checkpoint:
        raise tb.ConfigurationError(
            f"{trainer.ckpt_path} holds weights only, so training cannot resume from it. Start "
            "afresh from `load_from_checkpoint`, or save with save_weights_only=False."
        )
    counters = _counters.from_checkpoint(checkpoint, by_steps=trainer.max_steps != -1)
    if trainer.max_epochs != -1 and checkpoint["epoch"] > trainer.max_epochs:
        raise tb.ConfigurationError(
            f"The checkpoint is from epoch {checkpoint['epoch']}, beyond "
            f"max_epochs={trainer.max_epochs}. Raise the limit."
        )
    schedulers = [config.scheduler for config in optimizers.configs]
    for key, targets in (("optimizer_states", optimizers.raw), ("lr_schedulers", schedulers)):
        if len(saved := checkpoint.get(key, ())) != len(targets):
            warnings.warn(
                f"The checkpoint has {len(saved)} {key}, and this run has {len(targets)}. They "
                "are matched in order.",
                stacklevel=5,
            )
        for target, state in zip(targets, saved, strict=False):
            target.load_state_dict(state)
    if session.precision.plugin is not None and _SCALER in checkpoint:
        session.precision.plugin.load_state_dict(checkpoint[_SCALER])
    session.counters = counters
