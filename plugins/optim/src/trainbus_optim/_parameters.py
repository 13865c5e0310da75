"""The parameters and gradients that optimizers hold."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return each parameter once, even if several optimizers hold it."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def gradients_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p.grad for p in parameters_of(optimizers) if p.grad is not None]


def own_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard. Reducing a sharded tensor may wait for every rank."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
