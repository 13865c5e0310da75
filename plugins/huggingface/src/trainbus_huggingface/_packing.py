"""Checking that the texts of a packed batch, which `position_ids` divide, do not see each other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus import nested
from trainbus_huggingface._models import base_of
from trainbus_huggingface._tasks import Batch

Forward = Callable[[nn.Module, Batch], Any]

_COMPARED = 4  # A leak is largest in the first few positions of a text.


class Check:
    """Looks at batches on the host, until it has tried the model on one that is packed."""

    def __init__(self) -> None:
        self._done = False

    def look(self, trainer: tb.Trainer, batches: Sequence[Any], forward: Forward) -> None:
        if self._done:
            return
        numbered = [b for b in batches if isinstance(b, Mapping) and "position_ids" in b]
        packed = next(filter(_first_boundary, numbered), None)
        if trainer.provider("window_passes"):  # Every pass of the model needs all ranks.
            if trainer.stage != "train":
                return
            offers = trainer.all_gather((bool(numbered), packed))
            self._done = not any(has_numbers for has_numbers, _ in offers)
            packed = next((batch for _, batch in offers if batch is not None), None)
        if packed is not None:
            self._done = True
            _try(trainer, packed, forward)


def _first_boundary(batch: object) -> tuple[int, int] | None:
    """Return the row and the position at which a second text begins, if the batch has one."""
    if not (isinstance(batch, Mapping) and "input_ids" in batch):
        return None
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if not (isinstance(positions, Tensor) and positions.shape == batch["input_ids"].shape):
        return None
    begins = positions[..., 1:] <= positions[..., :-1]
    if isinstance(mask, Tensor) and mask.shape == positions.shape:
        begins &= (mask[..., 1:] != 0) & (mask[..., :-1] != 0)
    found = begins.nonzero()[:1].tolist() if positions.ndim == 2 else []
    return (found[0][0], found[0][1] + 1) if found else None


def _try(trainer: tb.Trainer, batch: Batch, forward: Forward) -> None:
    """Change the first text of a row, and refuse if the logits of the second one change too."""
    model, (row, start) = trainer.model, _first_boundary(batch) or (0, 0)
    inputs = {key: value for key, value in batch.items() if "label" not in key}
    other = inputs["input_ids"].clone()
    other[row, :start] = (other[row, :start] - 1).abs()

    def logits_for(ids: Tensor) -> Tensor | None:
        logits = forward(model, nested.copied(inputs | {"input_ids": ids}, trainer.device)).get(
            "logits"
        )
        if logits is None or logits.ndim != 3:
            return None
        return logits[row, start - ids.shape[1] :][:_COMPARED].clone()  # type: ignore[no-any-return]

    modes = {module: module.training for module in model.modules()}
    with trainer.remember(), torch.no_grad():
        try:
            model.eval()
            first, second = logits_for(inputs["input_ids"]), logits_for(other)
        finally:
            for module, training in modes.items():
                module.training = training
    if first is None or second is None:
        return
    # Experts get other rows in the two runs, which changes their rounding.
    rounding = max(2 * torch.finfo(first.dtype).eps, 1e-5) * first.abs().max()
    if (first - second).abs().max() > rounding:
        raise tb.ConfigurationError(
            f"This batch packs several texts in a row, and {type(base_of(model)).__name__} lets "
            "them see each other. Leave out any attention_mask of ones, and give it all that "
            "`DataCollatorWithFlattening` can return, such as `seq_idx`. If that does not help, "
            "pad the rows instead, and add `Regroup` to skip the padding."
        )
