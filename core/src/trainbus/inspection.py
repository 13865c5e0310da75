"""Questions that many plugins ask about a model, its optimizers and its tensors."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from trainbus._traits import Traits

__all__ = [
    "evaluates_once", "gradients_of", "is_at_limit", "is_automatic", "is_sharded", "local_shard",
    "modules_of", "parameters_of", "plain_name", "plugins_with", "printable", "trains_by_steps",
    "uncompiled", "user_controls_gradients", "with_inner_schedulers",
]  # fmt: skip


def is_automatic(model: object) -> bool:
    """Return whether the trainer steps the optimizers. If not, the model's own step does."""
    return bool(getattr(model, "automatic_optimization", True))


def is_at_limit(trainer: Any) -> bool:
    """Return whether training has reached `max_steps` or `max_epochs`, or is beyond either.

    In `fit_end` it tells a fit that has run its course from one that was stopped early.
    """
    progress = trainer.progress
    pairs = (progress.step, trainer.max_steps), (progress.epoch, trainer.max_epochs)
    return any(limit is not None and done >= limit for done, limit in pairs)


def trains_by_steps(trainer: Any) -> bool:
    """Return whether a fit has no epoch's end in sight, so that its validations stand for them."""
    if not (trainer.validate_every and trainer.max_steps and trainer.max_epochs in (None, 1)):
        return False
    return bool((trainer.batches("train") or trainer.max_steps) >= trainer.max_steps)


def user_controls_gradients(trainer: Any, model: object = None) -> bool:
    """Return whether the user's code decides when gradients are cleared and used.

    That is so under manual optimization, and when the model, a script or a plugin provides
    `optimizer_zero_grad` or `optimizer_step`, unless that plugin has the trait `standard_updates`.
    Gradients may then outlive a window, and a loss may reach the weights in a later one.

    Args:
        trainer: The trainer.
        model: The model to ask about. By default it is the trainer's own.
    """
    providers = (trainer.provider("optimizer_zero_grad"), trainer.provider("optimizer_step"))
    standard = all(provider.traits.standard_updates for provider in providers)
    return not (standard and is_automatic(trainer.model if model is None else model))


def plugins_with(trainer: Any, trait: str) -> dict[str, Any]:
    """Return the active plugins that have one of the `Traits`, such as "scales_loss", by name."""
    return {name: p for name, p in trainer.plugins.items() if Traits.of(p).has(trait)}


def uncompiled(module: Any) -> Any:
    """Return the module behind `torch.compile(module)`, or else the module itself."""
    return getattr(module, "_orig_mod", module) if isinstance(module, nn.Module) else module


def plain_name(name: str) -> str:
    """Return a tensor's or a submodule's name without the parts that `torch.compile` adds."""
    if "_orig_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def modules_of(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return `named_modules()` without hashing any: a torchmetrics object hashes all it holds."""
    found, waiting = dict[int, tuple[str, nn.Module]](), [("", model)]
    while waiting:
        name, module = entry = waiting.pop()
        if found.setdefault(id(module), entry) is entry:
            children = reversed([*module._modules.items()])  # noqa: SLF001
            waiting += [(f"{name}.{k}" if name else k, m) for k, m in children if m is not None]
    return list(found.values())


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return the optimizers' parameters in order, each once even if several hold it."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def gradients_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return the gradients of those of the optimizers' parameters that have one."""
    return [p.grad for p in parameters_of(optimizers) if p.grad is not None]


def evaluates_once(optimizer: object) -> bool:
    """Return whether the optimizer's `step` is one of torch's that calls its closure only once.

    Such a step ignores the loss. Any other might replay the closure, or search along the loss.
    """
    module = getattr(getattr(type(optimizer), "step", None), "__module__", None) or ""
    return module.startswith("torch.optim.") and not isinstance(optimizer, LBFGS)


def with_inner_schedulers(schedulers: Iterable[Any]) -> list[Any]:
    """Return the schedulers, and those inside a `SequentialLR` or a `ChainedScheduler`."""
    found = list(schedulers)
    for each in found:
        found += getattr(each, "_schedulers", ())
    return found


def is_sharded(value: object) -> bool:
    """Return whether `value` is a `DTensor`, of which each rank holds a part."""
    return hasattr(value, "to_local")


def local_shard(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor. Reducing a sharded tensor itself waits for all ranks."""
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def printable(text: object) -> str:
    """Spell out control characters, so that the text cannot steer a terminal or forge a line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
