"""Giving a trainer its module and its data, for a run or for code that does so ahead of one."""

from typing import Any

from trainbus.inspection import is_automatic, uncompiled
from trainbus_lightning._bridge import _profiling
from trainbus_lightning._bridge._hook_caller import HookCaller
from trainbus_lightning._data._source import PREFIXES, Source
from trainbus_lightning._errors import refusal
from trainbus_lightning._library import find_library, is_a, overrides
from trainbus_lightning._session import Session


def connect(session: Session, module: Any, caller: str = "strategy.connect") -> None:
    """Make `module` the trainer's, with the data that its own hooks give."""
    if uncompiled(module) is not module and is_a(uncompiled(module), "LightningModule"):
        module = find_library(uncompiled(module)).get("utilities.compile.from_compiled")(module)
    if not is_a(module, "LightningModule"):
        raise refusal(
            f"`{caller}` needs a LightningModule, but got {module!r:.80}. For any other model, "
            "use `trainbus.Trainer`.",
            TypeError,
        )
    earlier, session.module, module.trainer = session.module, module, session.trainer
    _use_library_of(session, module)
    make_caller(session)
    if earlier is not module:
        session.progress.deepspeed = None
        _set_sources(session, {}, None)
        if earlier is not None:
            session.engine.hook.start_over()


def make_caller(session: Session) -> None:
    kind = _profiling.ProfiledCaller if _profiling.is_on(session.trainer) else HookCaller
    session.calls = kind(session.trainer, session.module, session.precision)


def attach_data(
    session: Session,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    test_dataloaders: Any = None,
    predict_dataloaders: Any = None,
    datamodule: Any = None,
    caller: str = "attach_data",
) -> None:
    """Connect the module, and say where each stage's data comes from."""
    given = (train_dataloaders, val_dataloaders, test_dataloaders, predict_dataloaders)
    if datamodule is not None and not is_a(datamodule, "LightningDataModule"):
        raise refusal(f"datamodule={datamodule!r:.80} is no LightningDataModule.")
    if datamodule is not None and any(data is not None for data in given):
        raise refusal(f"`{caller}` got both loaders and a data module. Give one.")
    connect(session, model, caller)
    _set_sources(session, dict(zip(PREFIXES.values(), given, strict=True)), datamodule)


def inspect_module(session: Session) -> None:
    """Record what the module does itself, so that no step has to look it up."""
    module, clipping = session.module, ("configure_gradient_clipping", "clip_gradients")
    session.automatic = is_automatic(module)
    session.clips_itself = any(overrides(module, hook) for hook in clipping)
    session.validates = session.sources["val"].defined and overrides(module, "validation_step")


def prepare_data(session: Session) -> None:
    trainer = session.trainer
    for owner in (trainer.datamodule, session.module):
        if overrides(owner, "prepare_data"):
            per_node = getattr(owner, "prepare_data_per_node", True)
            if not (trainer.local_rank if per_node else trainer.global_rank):
                session.calls.on(owner, "prepare_data")
            trainer.strategy.barrier()


def _set_sources(session: Session, loaders: dict[str, Any], datamodule: Any) -> None:
    session.run_datamodule = datamodule
    if datamodule is not None:
        session.trainer.datamodule, datamodule.trainer = datamodule, session.trainer
    owner = session.module if datamodule is None else datamodule
    total = session.sources["train"].total  # `num_training_batches` outlasts a later test.
    session.sources = {p: Source(p, loaders.get(p), owner) for p in PREFIXES.values()}
    session.sources["train"].total = total
    inspect_module(session)


def _use_library_of(session: Session, module: Any) -> None:
    """Switch to the module's Lightning package, if the trainer had guessed the other one."""
    library = find_library(module)
    defaults = vars(session.trainer).pop("_defaults", ())  # It made these loggers and callbacks.
    if library != session.library:
        session.library = session.precision.library = session.files.library = library
        for default in defaults:  # The user may hold these already, so they are changed in place.
            family = "callbacks" if is_a(default, "Callback") else "loggers"
            default.__class__ = library.get(f"{family}.{type(default).__name__}")
