"""Refusing, before the first batch, what cannot work while DeepSpeed holds the gradients."""

import warnings

import torch
from torch import nn

import trainbus as tb
from trainbus.inspection import plugins_with
from trainbus_deepspeed._config import Config, half_precision


def check_plugins(trainer: tb.Trainer, config: Config) -> None:
    casting, clipping = plugins_with(trainer, "autocasts"), plugins_with(trainer, "clips")
    if casting and (plugins_with(trainer, "scales_loss") or half_precision(config)):
        raise tb.ConfigurationError(
            f"'deepspeed' scales the loss and casts the weights itself, so {min(casting)!r} can "
            'add only bf16 autocast to float32 weights. Remove it, and put {"fp16": {"enabled": '
            'True}} or "bf16" in the config.'
        )
    for hook in ("prepare_gradients", "transform_gradients"):
        for listener in trainer.listeners(hook):
            if listener.plugin not in casting | clipping:
                raise tb.ConfigurationError(
                    f"{listener.plugin!r} works on the gradients in `{hook}`, but 'deepspeed' "
                    "keeps them in buffers of its own. Remove it, or use FSDP or ZeRO."
                )
    others = sorted(
        each.plugin for each in trainer.listeners("evaluation_weights") if not each.traits.optimizes
    )
    if others and config["zero_optimization"]["stage"] == 3:
        raise tb.ConfigurationError(
            f"{others[0]!r} needs whole parameters, and 'deepspeed' shards them at stage 3. Use "
            "stage 2, or FSDP."
        )


def warn_of_gradient_readers(trainer: tb.Trainer) -> None:
    readers = [*trainer.listeners("after_backward"), *trainer.listeners("before_optimizer_step")]
    if readers and trainer.rank == 0:
        warnings.warn(
            f"Under 'deepspeed' the parameters have no `.grad` for {readers[0]} to look at. Use "
            "`deepspeed.utils.safe_get_full_grad`, on every rank.",
            stacklevel=2,
        )


def check_model(model: nn.Module, config: Config) -> None:
    kinds = {parameter.dtype for parameter in model.parameters()} - {torch.float32}
    if kinds and not half_precision(config):
        raise tb.ConfigurationError(
            f"'deepspeed' trains float32 parameters, and the model has {kinds.pop()}. Call "
            '`model.float()`, or enable "bf16" or "fp16" in the config.'
        )


def check_optimizers(trainer: tb.Trainer) -> None:
    if len(trainer.optimizers) > 1:
        raise tb.ConfigurationError(
            f"'deepspeed' drives one optimizer, and there are {len(trainer.optimizers)}. Use "
            "parameter groups, or FSDP or ZeRO."
        )
    optimizer = trainer.optimizers[0]
    if trainer.updates.needs_closure(0) or hasattr(optimizer, "eval"):
        raise tb.ConfigurationError(
            f"{type(optimizer).__name__} needs whole parameters and gradients, and 'deepspeed' "
            "shards them. Use DDP, or an optimizer such as AdamW."
        )
