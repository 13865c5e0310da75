"""Which hook a method was probably meant to implement."""

import difflib
import functools
import warnings
from collections.abc import Mapping

from torch import Tensor, nn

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
    "on_after_batch_transfer": "transform_batch",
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


_MEANT_FOR_RESULTS = {
    "batch_start": "To change the batch, return it from `transform_batch`.",
    "before_backward": "To add to the loss, return the term from `loss_terms`.",
}


def warn_if_ignored(hook: str, results: list[object], given: object) -> None:
    """Warn if a listener has returned what looks like a replacement for its argument `given`."""
    own = [given, *(given if isinstance(given, (list, tuple)) else ())]
    own += given.values() if isinstance(given, Mapping) else ()
    for result in results:
        alike = isinstance(result, (Tensor, list, tuple, Mapping)) or type(result) is type(given)
        # An operation in place, such as `requires_grad_`, returns what it was called on.
        if alike and not isinstance(result, nn.Parameter) and all(result is not p for p in own):
            warnings.warn(
                f"A listener of `{hook}` returned a {type(result).__name__}, which is ignored. "
                f"{_MEANT_FOR_RESULTS[hook]} Otherwise return None.",
                stacklevel=2,
            )
