"""Updates that each rank makes from its own gradients, which let the ranks' weights drift apart."""

from collections.abc import Iterable

from torch import Tensor, nn

import trainbus as tb
from trainbus import inspection
from trainbus.inspection import plugins_with
from trainbus_distributed import _reduction, hookspecs


def possible(trainer: tb.Trainer) -> bool:
    """Return whether a plugin may ask for local updates, so that the ranks' weights may differ."""
    return trainer.provider("local_update") is not None


def refuse(trainer: tb.Trainer, obstacle: str, remedy: str = "Use DDP") -> None:
    if provider := trainer.provider("local_update"):
        raise tb.ConfigurationError(
            f"{provider.plugin!r} asks for local updates, but {obstacle}. {remedy}, or remove "
            f"{provider.plugin!r}."
        )


def check_setup(trainer: tb.Trainer) -> None:
    if plugins_with(trainer, "scales_loss"):
        refuse(
            trainer, "under fp16 the ranks' loss scales would drift apart", 'Use Precision("bf16")'
        )
    for index, optimizer in enumerate(trainer.optimizers):
        if trainer.updates.needs_closure(index):
            name = type(optimizer).__name__
            obstacle = f"{name} may then evaluate the loss more often on one rank than on another"
            refuse(trainer, obstacle, "Use an optimizer such as AdamW")


def ask(trainer: tb.Trainer) -> bool:
    """Return whether the coming update is local. A rank that disagreed would wait for ever."""
    answers = trainer.all_gather(bool(hookspecs.of(trainer).local_update()))
    if len(set(answers)) > 1:
        raise tb.ConfigurationError(
            f"The ranks answer `local_update` differently, {answers}. Decide by what they share, "
            "such as `trainer.progress.step`."
        )
    return bool(answers[0])


def drifting(trainer: tb.Trainer, model: nn.Module) -> list[Tensor]:
    """Return the parameters that may differ from rank 0's."""
    return list(model.parameters()) if possible(trainer) else []


def average(trainer: tb.Trainer, given: Iterable[Tensor]) -> None:
    tensors = [given] if isinstance(given, Tensor) else list(given)
    for tensor in tensors:
        whole = isinstance(tensor, Tensor) and not inspection.is_sharded(tensor)
        if not (whole and (tensor.is_floating_point() or tensor.is_complex())) or tensor.is_sparse:
            raise tb.ConfigurationError(
                "`average_tensors` takes dense floating-point tensors that no strategy has "
                f"sharded, but got a {type(tensor).__name__} of {getattr(tensor, 'dtype', '?')}. "
                "Leave it out."
            )
    shapes = hash(tuple((*tensor.shape, tensor.element_size()) for tensor in tensors))
    if len(set(trainer.all_gather(shapes))) > 1:
        raise tb.ConfigurationError(
            "The ranks gave `average_tensors` different tensors. Give the same shapes and types, "
            "in the same order."
        )
    _reduction.average_in_place(tensors, trainer.world_size)
