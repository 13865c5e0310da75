"""`log_probs`, for steps whose loss is made from the labels' probabilities."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

import trainbus as tb
from trainbus_huggingface._head import labelled, widened
from trainbus_huggingface._models import arguments_of, base_of, usual_arguments
from trainbus_huggingface._tasks import task_of


def log_probs(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """Return each label's log-probability, in the shape of the labels, and 0 where there is none.

    The model's head runs only where there are labels, and in chunks, if that is exact for it.

    Args:
        model: A transformers or peft language model.
        batch: The model's arguments and "labels", in which -100 means no label. A causal model's
            labels are not shifted, so the first of each row has no probability. The result follows
            "shift_labels", if there are any. Keys that the model does not take are left out.
    """
    task = task_of(model)
    if task is None or not task.language or "labels" not in batch:
        raise tb.ConfigurationError(
            '`log_probs` needs a language model and a batch with "labels", but got a '
            f"{type(base_of(model)).__name__} and the keys {list(batch)}."
        )
    taken = arguments_of(base_of(model))
    inputs = usual_arguments(model) | {key: batch[key] for key in batch if key in taken}
    targets = task.targets(inputs)
    if (found := labelled(model, inputs, always=True)) is not None:
        entropies = found.spread(found.entropies(), targets)
    else:
        logits, _ = task.aligned(model(**inputs), inputs)
        flat = F.cross_entropy(widened(logits).flatten(0, -2), targets.flatten(), reduction="none")
        entropies = flat.view(targets.shape)
    return F.pad(0 - entropies, (batch["labels"].shape[-1] - targets.shape[-1], 0))
