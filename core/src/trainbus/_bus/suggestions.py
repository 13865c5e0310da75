"""Which hook a method's name was probably meant to be."""

import difflib
import functools

_OTHER_NAMES = {
    "on_train_start": "fit_start",
    "on_train_end": "fit_end",
    "on_train_epoch_start": "epoch_start",
    "on_train_epoch_end": "epoch_end",
    "training_epoch_end": "epoch_end",
    "on_train_batch_start": "batch_start",
    "on_train_batch_end": "batch_end",
    "training_step_end": "batch_end",
    "validation_epoch_end": "evaluation_end",
    "test_epoch_end": "evaluation_end",
    "on_exception": "teardown",
    "on_load_checkpoint": "restore",
    "on_save_checkpoint": "save_point",
    "configure_model": "prepare_model",
    "configure_gradient_clipping": "transform_gradients",
    "lr_scheduler_step": "step_schedulers",
    "transfer_batch_to_device": "transfer_batch",
    "on_before_batch_transfer": "transfer_batch",
    "on_after_batch_transfer": "transfer_batch",
    "val_step": "validation_step",
    "validate_step": "validation_step",
} | {
    f"{prefix}{stage}_{unit}{edge}": f"{ours}_{edge}"
    for prefix in ("on_", "")
    for stage in ("validation", "test", "predict")
    for unit, ours in (("", "evaluation"), ("epoch_", "evaluation"), ("batch_", "eval_batch"))
    for edge in ("start", "end")
}


@functools.lru_cache(maxsize=1024)
def meant_hook(name: str, hooks: tuple[str, ...]) -> str | None:
    """Return the hook that `name` resembles, or that another trainer knows by that name."""
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    close = difflib.get_close_matches(name.removeprefix("on_").lower(), hooks, n=1, cutoff=0.85)
    return close[0] if close else None
