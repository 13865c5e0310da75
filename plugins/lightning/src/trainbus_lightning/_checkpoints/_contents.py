"""Checkpoints in Lightning's format."""

import copy
import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import trainbus as tb
from trainbus.inspection import is_automatic
from trainbus_lightning._bridge import _counters, _deepspeed
from trainbus_lightning._checkpoints import _slurm
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._flags._callbacks import of_kind
from trainbus_lightning._session import Session

Checkpoint = dict[str, Any]

_SCALER = "MixedPrecision"
_PLUGINS, _DRAWS = "trainbus_plugins", "trainbus_random"


def loops(session: Session) -> dict[str, Any]:
    loaders = [loader.state_dict() for loader in session.sources["train"].stateful()]
    return _counters.as_loops(session.counters, is_automatic(session.module), loaders)


def dump(session: Session, weights_only: bool | None = None) -> Checkpoint:
    module, datamodule, counters = (session.module, session.trainer.datamodule, session.counters)
    strategy = session.strategy
    checkpoint: Checkpoint = {
        "epoch": counters.epoch,
        "global_step": counters.global_step,
        "pytorch-lightning_version": session.library.get("__version__"),
        "state_dict": strategy.lightning_module_state_dict(),
        "loops": loops(session),
    }
    if not weights_only:
        states = ((c.state_key, c.state_dict()) for c in session.trainer.callbacks)
        checkpoint["callbacks"] = {key: state for key, state in states if state}
        if session.progress.deepspeed is None:
            checkpoint["optimizer_states"] = [
                *map(strategy.optimizer_state, session.optimizers.raw)
            ]
        checkpoint["lr_schedulers"] = [c.scheduler.state_dict() for c in session.optimizers.configs]
        if (mixed := session.precision.plugin) is not None and (scaler := mixed.state_dict()):
            checkpoint[_SCALER] = scaler
        # Several ranks take their order from the epoch's number.
        source = session.sources["train"]
        if source.draws[1:] and not counters.is_last_batch and session.engine.world_size == 1:
            checkpoint[_DRAWS] = [*source.draws, source.streams().capture()]
    if plugins := {name: p.state_dict() for name, p in stateful_plugins(session).items()}:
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


def stateful_plugins(session: Session) -> dict[str, Any]:
    """Return the user's trainbus plugins that training depends on. A logger is not one."""
    return {
        name: plugin
        for name, plugin in session.engine.plugins.items()
        if any(given is plugin or given == name for given in session.plugins)
        and hasattr(plugin, "state_dict")
        and not tb.Traits.of(plugin).state_optional
    }


def save(session: Session, path: Any, weights_only: bool, storage_options: Any) -> None:
    checkpoint, first = dump(session, weights_only), session.trainer.is_global_zero
    if session.state.status == "running":
        _refuse_diverged(session, checkpoint["state_dict"], path)
    beside = session.progress.deepspeed is not None and not weights_only
    if beside:
        checkpoint[_deepspeed.KEY] = _deepspeed.save_state(session, path)
    session.strategy.save_checkpoint(checkpoint, path, storage_options=storage_options)
    if session.state.status != "running":  # No end of a run will report a failure.
        session.files.wait()
    if beside and first:
        _deepspeed.remove_state(path, keep=checkpoint[_deepspeed.KEY]["tag"])
    session.strategy.barrier()


def _refuse_diverged(session: Session, weights: Mapping[str, Any], path: Any) -> None:
    """A ModelCheckpoint would remove its last good file. A weight of -inf may be a mask."""
    names = [name for name, _ in session.module.named_parameters() if name in weights]
    lost = [
        n for n in names if weights[n].is_floating_point() and not (weights[n] < math.inf).all()
    ]
    if lost := session.strategy.broadcast(lost[:1]):
        raise FloatingPointError(
            f"The weight {lost[0]!r} is not finite, so {path} is not written. Resume from an "
            "earlier checkpoint, with a lower rate or with clipping."
        )


def locate(session: Session, wanted: Any) -> Any:
    """Return the path that `ckpt_path` stands for, if there is one."""
    trainer = session.trainer
    if wanted == "best":
        if path := getattr(trainer.checkpoint_callback, "best_model_path", None):
            return path
        raise refusal(
            'ckpt_path="best" needs a ModelCheckpoint that has saved a file, and there is none. '
            "Pass a path, or pass the model to use the weights that it has."
        )
    if wanted == "last":
        paths = [c.ckpt_path for c in of_kind(trainer.callbacks, "OnExceptionCheckpoint")]
        for callback in of_kind(trainer.callbacks, "ModelCheckpoint"):
            paths += _last_checkpoints(callback, trainer)
        system = session.library.fabric("utilities.cloud_io.get_filesystem")
        if found := [path for path in paths if system(path).exists(path)]:
            return max(found, key=lambda path: system(path).modified(path))
        if not session.fitting:
            raise refusal(
                'ckpt_path="last" found no checkpoint, so the model would be untrained. Give a '
                "path, or train with ModelCheckpoint(save_last=True)."
            )
        warnings.warn(
            'ckpt_path="last" found no checkpoint, so none is loaded. ModelCheckpoint writes one '
            "with save_last=True.",
            stacklevel=5,
        )
        return None
    if wanted == "hpc":
        if path := _slurm.latest_checkpoint(trainer.default_root_dir):
            return path
        raise refusal(
            f'ckpt_path="hpc" found no hpc_ckpt_*.ckpt in {trainer.default_root_dir}. Leave it '
            "out: a job that SLURM has requeued resumes by itself."
        )
    if str(wanted).partition(":")[0] == "registry":
        raise unsupported(f"ckpt_path={wanted!r}", 'Give a path, a URL, "best" or "last".')
    return wanted


def _last_checkpoints(callback: Any, trainer: Any) -> list[str]:
    """Lightning finds these in the callback's file system, but drops the scheme of a URL."""
    found, system = callback._find_last_checkpoints(trainer), callback._fs  # noqa: SLF001
    local = "file" in system.protocol
    return [path if local else system.unstrip_protocol(path) for path in found]


def read(session: Session, path: Any, weights_only: bool | None) -> Checkpoint:
    with session.library.get("utilities.migration.pl_legacy_patch")():
        checkpoint = session.strategy.load_checkpoint(path, weights_only=weights_only)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise refusal(
            f'{path} is not a Lightning checkpoint: it has no "state_dict". To load plain weights, '
            "call `model.load_state_dict`."
        )
    migrate = session.library.get("utilities.migration.migrate_checkpoint")
    migrated: Checkpoint = migrate(checkpoint)[0]
    return migrated


def restore(session: Session, checkpoint_path: Any, weights_only: bool | None = None) -> None:
    """Be `_checkpoint_connector.restore`, which loads a checkpoint outside a run."""
    _check_idle(session)
    session.trainer.ckpt_path = session.progress.loaded_path = checkpoint_path
    checkpoint = read(session, checkpoint_path, weights_only)
    restore_objects(session, checkpoint)
    if session.fitting:
        restore_training(session, checkpoint)


def restore_loop(session: Session, state_dict: Checkpoint) -> None:
    """Be `fit_loop.load_state_dict`."""
    _check_idle(session)
    session.progress.counters = _counters.from_loop(state_dict, session.trainer.max_steps != -1)


def _check_idle(session: Session) -> None:
    if session.engine.stage is not None:
        raise unsupported("Restoring the trainer while its loop runs", "Pass `ckpt_path` to `fit`.")


def restore_objects(session: Session, checkpoint: Checkpoint) -> None:
    """Load the module, the data module and the callbacks."""
    module, trainer = session.module, session.trainer
    datamodule, callbacks = trainer.datamodule, trainer.callbacks
    session.calls.emit("on_load_checkpoint", checkpoint, to="module")
    session.strategy.load_model_state_dict(checkpoint, getattr(module, "strict_loading", True))
    if datamodule is not None and (key := type(datamodule).__qualname__) in checkpoint:
        datamodule.load_state_dict(checkpoint[key])
    session.run.plugin_states = checkpoint.get(_PLUGINS, {})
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
    states, session.run.plugin_states = session.run.plugin_states, {}
    plugins = stateful_plugins(session) if states else {}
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
    if session.hardware.plugin == "deepspeed" and "lr_schedulers" in checkpoint:
        session.run.deepspeed_to_load = _deepspeed.find_state(session, checkpoint)
    elif _deepspeed.KEY in checkpoint:
        raise refusal(
            f"The optimizer's state for {trainer.ckpt_path} is in DeepSpeed's own files. Resume "
            "with the same `strategy`, or start afresh from `load_from_checkpoint`."
        )
    elif "optimizer_states" not in checkpoint:
        raise refusal(
            f"{trainer.ckpt_path} holds weights only, so training cannot resume from it. Start "
            "afresh from `load_from_checkpoint`, or save with save_weights_only=False."
        )
    counters = _counters.from_checkpoint(checkpoint, by_steps=trainer.max_steps != -1)
    if trainer.max_epochs not in (-1, None) and checkpoint["epoch"] > trainer.max_epochs:
        raise refusal(
            f"The checkpoint is from epoch {checkpoint['epoch']}, beyond "
            f"max_epochs={trainer.max_epochs}. Raise the limit."
        )
    if session.run.deepspeed_to_load is None:
        _check_count(checkpoint, "optimizer_states", optimizers.raw)
        session.strategy.load_optimizer_state_dict(checkpoint)
    # StochasticWeightAveraging takes its scheduler out, and restores it by itself.
    if optimizers.configs or not of_kind(trainer.callbacks, "StochasticWeightAveraging"):
        _check_count(checkpoint, "lr_schedulers", optimizers.configs)
    for config, state in zip(optimizers.configs, checkpoint.get("lr_schedulers", ()), strict=False):
        config.scheduler.load_state_dict(state)
    if session.precision.plugin is not None and _SCALER in checkpoint:
        session.precision.plugin.load_state_dict(checkpoint[_SCALER])
    session.progress.counters = counters
    session.run.draws = checkpoint.get(_DRAWS, []) if session.engine.world_size == 1 else []


def _check_count(checkpoint: Checkpoint, key: str, targets: list[Any]) -> None:
    if len(saved := checkpoint.get(key, ())) != len(targets):
        warnings.warn(
            f"The checkpoint has {len(saved)} {key}, and this run has {len(targets)}. They are "
            "matched in order.",
            stacklevel=6,
        )
