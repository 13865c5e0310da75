"""The DeepSpeed config: the user's, completed from the other plugins and checked against them."""

import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

import trainbus as tb
from trainbus.files import parse_json
from trainbus.inspection import plugins_with

Config = dict[str, Any]
Given = Mapping[str, Any] | str | os.PathLike[str] | None

# These optimizers treat each number by itself, so DeepSpeed's flat partitions change nothing.
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
_OTHER_PARALLELISM = ("pipeline", "tensor_parallel", "sequence_parallel_size", "hybrid_engine")


def read(given: Given, stage: int | None) -> Config:
    config = copy.deepcopy(dict(given)) if isinstance(given, Mapping) else _from_file(given)
    if automatic := next(_auto_keys(config), None):
        raise tb.ConfigurationError(
            f'The DeepSpeed config has "auto" for {automatic}, which only the Hugging Face trainer '
            "fills in. Give a value, or remove the key."
        )
    if other := [key for key in _OTHER_PARALLELISM if key in config]:
        raise tb.ConfigurationError(
            f"The DeepSpeed config has {other[0]!r}, but here each rank trains the whole model on "
            "its own data. Remove it."
        )
    zero = config.setdefault("zero_optimization", {})
    if not isinstance(zero, dict):
        raise tb.ConfigurationError('"zero_optimization" must be a mapping, as in {"stage": 2}.')
    found = zero.setdefault("stage", 2 if stage is None else stage)
    if type(found) is not int or found not in (1, 2, 3):
        raise tb.ConfigurationError(
            f"The ZeRO stage {found!r} is not allowed. Give 1, 2 or 3; for no sharding, use DDP."
        )
    if stage not in (None, found):
        raise tb.ConfigurationError(
            f"DeepSpeed(stage={stage!r}) contradicts the config's stage {found}. Give only one."
        )
    return config


def _from_file(path: Any) -> Config:
    if path is None:
        return {}
    try:
        config = parse_json(Path(path).expanduser().read_bytes(), object_pairs_hook=_distinct)
    except (OSError, TypeError, ValueError) as error:
        raise tb.ConfigurationError(
            f"DeepSpeed(config={path!r:.80}) cannot be read: {error}. Give a mapping, or the path "
            "of a JSON file."
        ) from error
    if not isinstance(config, dict):
        raise tb.ConfigurationError(f"{path} holds no JSON object. Give a DeepSpeed config.")
    return config


def _distinct(items: list[tuple[str, Any]]) -> Config:
    keys = [key for key, _ in items]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"it has the key {twice[0]!r} twice")
    return dict(items)


def _auto_keys(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _auto_keys(value, f"{prefix}{key}.")
        elif isinstance(value, str) and value == "auto":
            yield prefix + key


def accumulation(config: Config, ranks: int) -> int | None:
    """Return the factor that the config states or implies."""
    whole, each = config.get("train_batch_size"), config.get("train_micro_batch_size_per_gpu")
    implied = max(1, whole // (each * ranks)) if whole and each else None
    factor: int | None = config.get("gradient_accumulation_steps", implied)
    return factor


def half_precision(config: Config) -> str | None:
    kinds = ("fp16", "bf16", "bfloat16")
    return next((kind for kind in kinds if config.get(kind, {}).get("enabled")), None)


def completed(config: Config, trainer: tb.Trainer, optimizer: Optimizer | None) -> Config:
    config, factor = copy.deepcopy(config), trainer.hook.window_size(trainer.progress.epoch)
    if (own := accumulation(config, trainer.world_size)) not in (None, factor):
        raise tb.ConfigurationError(
            f"The config of 'deepspeed' accumulates {own} batches, but 'accumulate' has the factor "
            f"{factor}. Set it in one place."
        )
    config["gradient_accumulation_steps"] = factor
    if "train_batch_size" not in config:
        config.setdefault("train_micro_batch_size_per_gpu", 1)  # Only statistics depend on it.
    for name, clip in plugins_with(trainer, "clips").items():
        if clip.value is not None or clip.norm_type != 2 or "gradient_clipping" in config:
            raise tb.ConfigurationError(
                f"'deepspeed' clips by the 2-norm only, and once. Give {name!r} just "
                '`norm=`, and leave "gradient_clipping" out of the config.'
            )
        config["gradient_clipping"] = clip.norm
    config.setdefault("gradient_clipping", 0.0)
    if isinstance(optimizer, tuple(getattr(torch.optim, name) for name in _ELEMENTWISE.split())):
        config.setdefault("zero_allow_untested_optimizer", True)
    return config
