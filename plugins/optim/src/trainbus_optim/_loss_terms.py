"""Adding what the listeners of `loss_terms` return to the step's loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

import trainbus as tb
from trainbus.inspection import is_automatic
from trainbus_optim import hookspecs


def check_loss_terms(model: object) -> None:
    if not is_automatic(model):
        raise tb.ConfigurationError(
            "A plugin listens to `loss_terms`, but under manual optimization the step has used "
            "its loss before a term could be added. Add the term in `training_step`."
        )


def with_loss_terms(
    trainer: tb.Trainer, result: Any, batch: Any, batch_idx: int, optimizer_idx: int | None
) -> Any:
    output = result if isinstance(result, Mapping) else {"loss": result}
    loss = output.get("loss")
    if not isinstance(loss, Tensor):
        return result
    for term in hookspecs.of(trainer).loss_terms(batch, batch_idx, optimizer_idx, output):
        if not ((isinstance(term, Tensor) and term.numel() == 1) or type(term) in (int, float)):
            raise tb.ConfigurationError(
                f"A listener of `loss_terms` returned {term!r:.60}. Return one scalar, such as a "
                "mean over the batch, or None."
            )
        loss = loss + (term.reshape(()) if isinstance(term, Tensor) else term)
    return {**result, "loss": loss} if isinstance(result, Mapping) else loss
