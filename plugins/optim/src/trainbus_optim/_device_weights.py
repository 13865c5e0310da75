"""Loss weights that are tensors on an accelerator, where reading one waits for the device."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainbus_optim._output import checked_weight


class UnreadWeights:
    """The weights of a window's earlier batches, which are read together with the last one's.

    As on the host, the earlier losses are divided by a guess: the first weight above 0, times the
    window's length.
    """

    def __init__(self, divisor: float) -> None:
        self._divisor: Tensor | float = divisor
        self._batches: list[tuple[Tensor, Tensor]] = []

    def add(self, loss: Tensor, weight: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss to backpropagate, what to divide it by, and whether the batch counts."""
        # This is a copy, because the step may fill the same buffer again.
        weight = weight.to(loss.device, torch.promote_types(loss.dtype, torch.float32), copy=True)
        if not isinstance(self._divisor, Tensor):
            self._divisor = torch.full_like(weight, self._divisor)
        self._divisor = self._divisor.where(self._divisor > 0, weight * count)
        counts = weight > 0
        loss = loss.where(counts, 0)  # A mean over no tokens is NaN.
        self._batches.append((loss.detach(), weight))
        return loss, (self._divisor / weight).where(counts, 1), counts

    def read(self, last: Tensor | float) -> tuple[float, list[tuple[Tensor, float]], float]:
        """Return the guess, the losses that count with their weights, and `last` as a number."""
        assert isinstance(self._divisor, Tensor)
        tensors = [self._divisor, *(weight for _, weight in self._batches)]
        tensors += [last.to(self._divisor)] if isinstance(last, Tensor) else []
        divisor, *numbers = torch.stack(tensors).tolist()
        weights = [checked_weight(number) for number in numbers]
        losses = [(loss, w) for (loss, _), w in zip(self._batches, weights, strict=False) if w]
        return divisor, losses, weights[-1] if isinstance(last, Tensor) else last


@contextlib.contextmanager
def gradients_only_if(counts: Tensor, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Drop the block's gradients unless `counts`. Multiplying by 0 would leave a NaN as it is."""
    with contextlib.ExitStack() as stack:
        for parameter in parameters:
            if parameter.requires_grad:
                stack.enter_context(parameter.register_hook(functools.partial(_masked, counts)))
        yield


def _masked(counts: Tensor, gradient: Tensor) -> Tensor:
    counts = counts.to(gradient.device)
    if not gradient.is_sparse:
        return gradient.where(counts, 0)
    gradient = gradient.coalesce()
    gradient.values().masked_fill_(~counts, 0)
    return gradient
