"""The usual optimizer and schedule for fine-tuning."""

import math
from typing import Any

import torch
from torch import nn

import trainbus as tb

SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant_with_warmup",
    "wsd": "warmup_stable_decay",
}


def adamw(model: nn.Module, lr: float, weight_decay: float) -> torch.optim.AdamW:
    """Return AdamW over the trainable parameters, with no decay on biases and norms."""
    norms = (m for m in model.modules() if "norm" in type(m).__name__.lower())
    of_norms = {parameter for norm in norms for parameter in norm.parameters(recurse=False)}
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            (spared if "bias" in name or parameter in of_norms else decayed).append(parameter)
    if not (decayed or spared):
        raise tb.ConfigurationError(
            "Every parameter of the model is frozen. If it is a saved adapter, load it with "
            "`PeftModel.from_pretrained(..., is_trainable=True)`."
        )
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr)


def scheduler(
    optimizer: torch.optim.Optimizer, schedule: str, warmup: float, decay: float, total: int | None
) -> object:
    from transformers import get_scheduler  # noqa: PLC0415 (it is an extra)

    is_share = 0 < warmup < 1
    if total is None and (is_share or schedule != "constant"):
        raise tb.ConfigurationError(
            "The schedule needs the number of updates, and the training data has no length. Give "
            'the trainer max_steps, or use schedule="constant" with `warmup` in updates.'
        )
    rise, fall = (math.ceil(n * (total or 0)) if n < 1 else int(n) for n in (warmup, decay))
    own = {}
    if schedule == "wsd":
        own = {"num_decay_steps": max(0, min(fall, (total or 0) - rise)), "decay_type": "linear"}
    return get_scheduler(SCHEDULES[schedule], optimizer, rise, total, own)
