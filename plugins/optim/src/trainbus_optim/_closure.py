"""One pass over a window: forward, zero_grad and backward, for each batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import trainbus as tb
from trainbus.inspection import parameters_of
from trainbus_optim._output import read_output


class Closure:
    """Leaves the gradient of the window's weighted mean loss in the optimizers' parameters.

    The total weight is known only after the last forward pass, so earlier batches are divided by
    a guess: the first weight times the window's length. For a full, unweighted window the guess
    is right, and the arithmetic is the textbook `loss / n`. Otherwise the gradients so far are
    corrected before the last backward pass. No batch is given a share above 1, so a window
    overflows no sooner than its batches would alone.
    """

    def __init__(
        self,
        trainer: tb.Trainer,
        indices: Sequence[int],
        optimizer_idx: int | None,
        on_skip: Callable[[], None],
    ) -> None:
        assert trainer.window is not None
        self.indices = indices
        self.output: Mapping[str, Any] = {}
        """What the latest batch gave on its first evaluation."""
        self._trainer, self._window = trainer, trainer.window
        self._optimizer_idx, self._on_skip = optimizer_idx, on_skip
        self._optimizers = [trainer.optimizers[index] for index in indices]
        self._next = 0
        self._divisor = self._weight = 0.0
        self._losses: list[tuple[Tensor, float]] = []

    def __call__(self) -> Tensor | None:
        """Run the batches that have arrived and not yet run; on a replay, all of them."""
        trainer, window = self._trainer, self._window
        if trainer.updates.replaying:
            self._next, self._divisor, self._weight, self._losses = 0, 0.0, 0.0, []
        if not window.batches:
            with self._revisiting():
                self._clear()
                self._add(None, 0.0, 0)
        elif self._optimizer_idx is None and self._next == window.position:
            self._run(self._next)
        else:
            with self._revisiting():
                while self._next <= window.position:
                    trainer.progress.batch_idx = window.first_batch_idx + self._next
                    self._run(self._next)
        if self._next < len(window.batches):
            return None
        loss: Tensor | None = trainer.hook.window_loss(self._mean_loss(), self._optimizers)
        return loss

    def _run(self, position: int) -> None:
        trainer, window = self._trainer, self._window
        updates = trainer.updates
        self._next = position + 1
        try:
            result = trainer.hook.training_step(
                window.batches[position], window.first_batch_idx + position, self._optimizer_idx
            )
        except tb.SkipUpdate as request:
            updates.skip(request)
            result = None
        else:
            if result is None:
                self._on_skip()
        loss, weight, output = read_output(result)
        if not updates.replaying:
            self.output = output
        if position == 0:
            self._clear()
        self._add(loss, weight, position)

    def _add(self, loss: Tensor | None, weight: float, position: int) -> None:
        count = len(self._window.batches)
        if position >= count - 1:
            self._total_up(self._trainer.hook.window_weight(self._weight + weight, weight))
        elif weight > self._divisor:
            self._divide_by(weight * count)
        self._weight += weight
        if loss is not None and weight:
            self._backward(loss, weight)

    def _backward(self, loss: Tensor, weight: float) -> None:
        self._trainer.updates.backward(loss, self._optimizer_idx, self._divisor / weight)
        self._losses.append((loss.detach(), weight))

    def _clear(self) -> None:
        for index in self.indices:
            self._trainer.updates.zero_grad(index)

    def _total_up(self, total: float) -> None:
        if total:
            self._divide_by(total)
        else:
            self._trainer.updates.skip("no batch of the window gave a loss")

    def _divide_by(self, divisor: float) -> None:
        if self._weight and divisor != self._divisor:
            self._trainer.hook.rescale_gradients(self._optimizers, self._divisor / divisor)
        self._divisor = divisor

    def _mean_loss(self) -> Tensor | None:
        if len(self._losses) == 1 and self._losses[0][1] == self._divisor:
            return self._losses[0][0]
        shares = [
            loss if weight == self._divisor else loss / (self._divisor / weight)
            for loss, weight in self._losses
        ]
        return functools.reduce(torch.add, shares) if shares else None

    @contextlib.contextmanager
    def _revisiting(self) -> Iterator[None]:
        """Freeze the parameters that only other optimizers hold, and keep the loop's place."""
        trainer, frozen = self._trainer, []
        if self._optimizer_idx is not None:
            own = set(parameters_of(self._optimizers))
            frozen = [
                p for p in parameters_of(trainer.optimizers) if p.requires_grad and p not in own
            ]
        batch_idx = trainer.progress.batch_idx
        try:
            for parameter in frozen:
                parameter.requires_grad_(False)
            yield
        finally:
            trainer.progress.batch_idx = batch_idx
            for parameter in frozen:
                parameter.requires_grad_(True)
