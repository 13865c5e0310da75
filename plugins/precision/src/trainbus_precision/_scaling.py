"""fp16 loss scaling, on torch's GradScaler."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer


def held_by(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]


class _Probe:
    """Poses as an optimizer: the scaler unscales its gradients, and steps it if they are finite.

    The real step has to wait for clipping, and a fused optimizer would hide the verdict.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.param_groups = [{"params": parameters}]
        self.finite = False

    def step(self) -> None:
        self.finite = True


class Scaling:
    """One run's scaler."""

    def __init__(self, device: torch.device, state: dict[str, Any]) -> None:
        self.scaler = GradScaler(device.type)
        self.scaler.load_state_dict(state)
        self._one = torch.ones((), device=device)
        self.scaler.scale(self._one)  # which sets it up: a rank may get gradients and have no loss
        self._probes: list[_Probe] = []  # kept alive, because the scaler knows them by `id`

    def unscale(self, parameters: Iterable[Tensor], *, true_already: bool) -> bool:
        """Leave true gradients, and return whether they are finite."""
        with_gradients = [p for p in dict.fromkeys(parameters) if p.grad is not None]
        if not with_gradients:
            return True
        if true_already:
            _multiply(with_gradients, self.scaler.scale(self._one))
        probe: Any = _Probe(with_gradients)
        self._probes.append(probe)
        self.scaler.step(probe)
        return bool(probe.finite)

    def end_window(self) -> None:
        if self._probes:
            self.scaler.update()
            self._probes.clear()

    @contextlib.contextmanager
    def true_around(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Keep gradients scaled only inside the block. A power of 2 rounds nothing."""
        unique, scale = list(dict.fromkeys(parameters)), self.scaler.scale(self._one)
        _multiply(unique, scale)
        try:
            yield
        finally:
            _multiply(unique, 1 / scale)
            for parameter in unique:
                # The user may clip by value next, which would hide an infinity but not a NaN.
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad.detach().nan_to_num_(math.nan, math.nan, math.nan)


@torch.no_grad()
def _multiply(parameters: Iterable[Tensor], factor: Tensor) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor.to(parameter.grad.device))
