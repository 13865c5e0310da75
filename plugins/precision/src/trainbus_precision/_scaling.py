"""fp16 loss scaling, on torch's GradScaler."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from trainbus.inspection import parameters_of


class _FiniteCheck:
    """Poses as an optimizer: the scaler unscales its gradients, and steps it if they are finite.

    The real step has to wait for clipping, and a fused optimizer would not say if it skipped.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.param_groups = [{"params": parameters}]
        self.finite = False

    def step(self) -> None:
        self.finite = True


class Scaling:
    """Holds one run's GradScaler, and updates its scale once a window."""

    def __init__(self, device: torch.device, state: dict[str, Any]) -> None:
        self.scaler = GradScaler(device.type)
        self.scaler.load_state_dict(state)
        self._one = torch.ones((), device=device)
        # The first call sets the scaler up, and a rank may get gradients without having a loss.
        self.scaler.scale(self._one)
        self._checks: list[_FiniteCheck] = []  # They must stay alive: the scaler keeps their `id`.

    def unscale(self, optimizers: Iterable[Optimizer], *, unscaled_already: bool) -> bool:
        """Divide the gradients by the scale, and return whether they are finite."""
        with_gradients = [p for p in parameters_of(optimizers) if p.grad is not None]
        if not with_gradients:
            return True
        if unscaled_already:
            _multiply(with_gradients, self.scaler.scale(self._one))
        check: Any = _FiniteCheck(with_gradients)
        self._checks.append(check)
        self.scaler.step(check)
        return bool(check.finite)

    def end_window(self) -> None:
        if self._checks:
            self.scaler.update()
            self._checks.clear()

    @contextlib.contextmanager
    def scaled_only_inside(self, parameters: Collection[Tensor]) -> Iterator[None]:
        """Keep gradients scaled only inside the block. A power of 2 rounds nothing."""
        scale = self.scaler.scale(self._one)
        _multiply(parameters, scale)
        try:
            yield
        finally:
            _multiply(parameters, 1 / scale)
            for parameter in parameters:
                # The user may clip by value next, which would hide an infinity but not a NaN.
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter.grad.detach().nan_to_num_(math.nan, math.nan, math.nan)


@torch.no_grad()
def _multiply(parameters: Iterable[Tensor], factor: Tensor) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor.to(parameter.grad.device))
