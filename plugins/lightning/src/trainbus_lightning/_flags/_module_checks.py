"""What a module's methods ask for, and the checks of a module that come before a run."""

import inspect
import warnings
from typing import Any

from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._library import overrides
from trainbus_lightning._session import Session

STAGES = {"train": "training", "val": "validation", "test": "test", "predict": "predict"}
"""For each prefix of data, this gives the stage as it is spelt in the names of steps and hooks."""

_REFUSED = {
    "training_epoch_end": "Keep the outputs on the module, and use `on_train_epoch_end`.",
    "validation_epoch_end": "Keep the outputs on the module, and use `on_validation_epoch_end`.",
    "test_epoch_end": "Keep the outputs on the module, and use `on_test_epoch_end`.",
}
# Lightning 2 silently ignores these hooks.
_LIGHTNING_1_HOOKS = (
    "training_step_end", "validation_step_end", "test_step_end", "on_epoch_start", "on_epoch_end",
    "on_batch_start", "on_batch_end", "tbptt_split_batch", "get_progress_bar_dict",
)  # fmt: skip


def _parameters(method: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(method).parameters.values())


def takes(method: Any, count: int) -> bool:
    """Return whether `method` accepts that many arguments by position."""
    kinds = [parameter.kind for parameter in _parameters(method)]
    positional = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
    return positional >= count or inspect.Parameter.VAR_POSITIONAL in kinds


def wants_batch_idx(step: Any) -> bool:
    second = [parameter.name for parameter in _parameters(step)[1:2]]
    return takes(step, 2) and second != ["dataloader_idx"]


def check_module(session: Session, prefix: str) -> None:
    module, trainer = session.module, session.trainer
    name = type(module).__name__
    needed = {"train": ["training_step", "configure_optimizers"], "predict": []}
    for hook in needed.get(prefix, [f"{STAGES[prefix]}_step"]):
        if not overrides(module, hook):
            raise refusal(f"{name} has no `{hook}`, which this run needs. Define it.")
    if prefix == "predict" and not any(overrides(module, h) for h in ("predict_step", "forward")):
        raise refusal(f"{name} cannot predict. Define `predict_step` or `forward`.")
    for hook, advice in _REFUSED.items():
        if overrides(module, hook) and (prefix == "test" or hook != "test_epoch_end"):
            raise unsupported(f"The hook `{hook}` of {name}", advice, NotImplementedError)
    for owner in (module, *trainer.callbacks):
        if retired := [hook for hook in _LIGHTNING_1_HOOKS if overrides(owner, hook)]:
            warnings.warn(
                f"`{retired[0]}` of {type(owner).__name__} was a hook in Lightning 1, and is never "
                "called. Move its code into a hook of Lightning 2.",
                stacklevel=5,
            )
    steps = (f"{stage}_step" for stage in STAGES.values())
    for step in filter(lambda step: overrides(module, step), steps):
        for parameter in _parameters(getattr(module, step)):
            if parameter.name in ("dataloader_iter", "optimizer_idx"):
                raise unsupported(
                    f"The argument `{parameter.name}` of `{step}`",
                    "Take `batch` and `batch_idx`. Several optimizers need manual optimization.",
                    RuntimeError,
                )
    if prefix == "train":
        _check_training(session)


def _check_training(session: Session) -> None:
    module, trainer = session.module, session.trainer
    for flag, idle in (("gradient_clip_val", (None, 0)), ("accumulate_grad_batches", (1,))):
        if not session.automatic and (value := getattr(trainer, flag)) not in idle:
            raise refusal(
                f"{flag}={value} needs automatic optimization, but the module steps its own "
                "optimizers. Remove the flag, and do that work in `training_step`."
            )
    has_step, has_data = overrides(module, "validation_step"), session.sources["val"].defined
    if has_data and not has_step and trainer.limit_val_batches:
        warnings.warn(
            "There is validation data but no `validation_step`, so nothing is validated.",
            stacklevel=6,
        )


def check_loader_argument(module: Any, prefix: str, loaders: int) -> None:
    """Check that the batch hooks take `dataloader_idx` exactly when there are several loaders."""
    stage = STAGES[prefix]
    for hook in (f"{stage}_step", f"on_{stage}_batch_start", f"on_{stage}_batch_end"):
        if not overrides(module, hook):
            continue
        method = getattr(module, hook)
        named = [p for p in _parameters(method) if p.name == "dataloader_idx"]
        if loaders > 1 and not named and not takes(method, 3 + hook.endswith("_end")):
            fault = f"has no `dataloader_idx`, but there are {loaders} loaders"
        elif loaders == 1 and named and named[0].default is inspect.Parameter.empty:
            fault = "requires `dataloader_idx`, but there is one loader"
        else:
            continue
        raise refusal(f"`{hook}` {fault}. End its arguments with dataloader_idx=0.", RuntimeError)
