"""What adapters need in training: AdaLoRA's allocation, and the same settings on resuming."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

import trainbus as tb
from trainbus import nested
from trainbus.inspection import is_sharded, plugins_with
from trainbus_huggingface._models import adapter_config, base_of
from trainbus_huggingface._tasks import learns_prefix

_SCORES = ("ipt", "exp_avg_ipt", "exp_avg_unc")
# These say where an adapter came from, or how it trains, and not what its weights mean.
_FREE = ("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")


def check_same_settings(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Refuse to go on with weights that another scale, say, would give another meaning."""
    if (config := adapter_config(model)) is None:
        return
    now = json.loads(json.dumps(config.to_dict(), default=list))
    free = (*_FREE, "rank_pattern") if config.peft_type == "ADALORA" else _FREE
    for key in sorted(now.keys() & saved.keys()):
        old, new = saved[key], now[key]
        if isinstance(getattr(config, key), set) and isinstance(old, list):
            old, new = sorted(old), sorted(new)
        if old != new and key not in free and "dropout" not in key:
            raise tb.ConfigurationError(
                f"The saved adapter has {key}={old!r}, and this one has {new!r}, so its weights "
                "would mean something else. Give the same configuration, or use another folder."
            )


def check_prefix(model: nn.Module) -> None:
    if learns_prefix(model) and base_of(model).is_activation_checkpointing:
        raise tb.ConfigurationError(
            "A learned prefix reaches the blocks as a cache, which activation checkpointing drops, "
            "so the prefix would not train. Turn the checkpointing off, or use LoRA."
        )


class Allocation:
    """Moves AdaLoRA's ranks to the layers that need them, as its `update_and_allocate` does."""

    def __init__(self, model: Any) -> None:
        self._tuner, self._config = model.base_model, adapter_config(model)

    @staticmethod
    def of(model: Any) -> "Allocation | None":
        tuner = getattr(model, "base_model", None)
        return Allocation(model) if "rankallocator" in vars(tuner or model) else None

    def check(self, trainer: tb.Trainer) -> None:
        if plugins_with(trainer, "holds_weights") or any(map(is_sharded, self._tuner.parameters())):
            raise tb.ConfigurationError(
                "AdaLoRA's allocation needs whole weights and gradients on each rank. Use DDP or "
                "ZeRO, or plain LoRA."
            )

    def step(self, step: int) -> None:
        self._tuner.update_and_allocate(step)

    def state_dict(self) -> dict[str, Any]:
        scores = {name: dict(getattr(self._tuner.rankallocator, name)) for name in _SCORES}
        return scores | {"rank_pattern": self._config.rank_pattern}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        device = next(self._tuner.parameters()).device
        vars(self._tuner.rankallocator).update(
            {k: nested.copied(state[k], device) for k in _SCORES}
        )
        self._config.rank_pattern = state["rank_pattern"]
