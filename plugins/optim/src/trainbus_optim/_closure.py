"""One pass over a window: forward, zero_grad and backward, for each batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import trainbus as tb
from trainbus.inspection import parameters_of
from trainbus_optim import hookspecs
from trainbus_optim._device_weights import UnreadWeights, gradients_only_if
from trainbus_optim._output import checked_weight, copied, read_output


class Closure:
    """Leaves the gradient of the window's weighted mean loss in the optimizers' parameters.

    The total weight is known only after the last forward pass, so earlier batches are divided by
    a guess: the first weight times the window's length. For a full, unweighted window the guess
    is right, and the arithmetic is the textbook `loss / n`. Otherwise the gradients so far are
    corrected before the last backward pass. No batch is given a share above 1, so a window
    overflows no sooner than its batches would alone.

    Weights that are on an accelerator stay there until the last forward pass, if
    `defers_weights`. Nothing bounds the earlier batches' shares then.
    """

    def __init__(
        self,
        trainer: tb.Trainer,
        indices: Sequence[int],
        optimizer_idx: int | None,
        on_skip: Callable[[], None],
    ) -> None:
        self.indices = indices
        self.window: Any = None
        """The running window. Whoever sets another also calls `reset`."""
        self.output: Mapping[str, Any] = {}
        """What the latest batch gave on its first evaluation."""
        self.defers_weights = False
        self._trainer, self._hook, self._updates = trainer, hookspecs.of(trainer), trainer.updates
        self._optimizer_idx, self._on_skip = optimizer_idx, on_skip
        self._optimizers = [trainer.optimizers[index] for index in indices]
        self._weighs = trainer.provider("batch_weight") is not None
        self._joins = trainer.provider("join_loss") is not None
        self.reset()

    def reset(self) -> None:
        self._next = 0
        self._divisor = 0.0
        self._weight = 0.0
        self._losses: list[tuple[Tensor, float]] = []
        self._unread: UnreadWeights | None = None

    def run(self) -> Tensor | None:
        """Run the batches that have arrived and not yet run; on a replay, all of them."""
        window = self.window
        if self._updates.replaying:
            self.reset()
            self.output = copied(self.output)
        if not window.batches:
            with self._revisiting():
                for index in self.indices:
                    self._updates.zero_grad(index)
                self._add(None, 0.0, 0)
        elif self._optimizer_idx is None and self._next == window.position:
            self._run_batch(self._next)
        else:
            with self._revisiting():
                while self._next <= window.position:
                    self._trainer.progress.batch_idx = window.batch_indices[self._next]
                    self._run_batch(self._next)
        if self._next < len(window.batches):
            return None
        loss: Tensor | None = self._hook.window_loss(self._mean_loss(), self._optimizers)
        return loss

    def _run_batch(self, position: int) -> None:
        window, updates = self.window, self._updates
        self._next, window.evaluating = position + 1, position
        try:
            result = self._hook.training_step(
                window.batches[position], window.batch_indices[position], self._optimizer_idx
            )
        except tb.SkipUpdate as request:
            updates.skip(request)
            result = None
        else:
            if result is None:
                self._on_skip()
        loss, weight, output = read_output(result)
        if (window.passes or self._weighs) and loss is not None and "loss_weight" not in output:
            weight = self._weight_by_rows(position)
        if not updates.replaying:
            self.output = output
        if self._joins:
            loss, weight = self._hook.join_loss(loss, weight) or (loss, weight)
        if position == 0:
            for index in self.indices:
                updates.zero_grad(index)
        if type(weight) is float and self._unread is None:
            self._add(loss, weight, position)
        else:
            self._add_from_device(loss, weight, position)

    def _weight_by_rows(self, position: int) -> float:
        window = self.window
        shares = window.passes[position].shares if window.passes else {position: 1.0}
        if not self._weighs or len(window.batches) * self._trainer.world_size == 1:
            return float(sum(shares.values()))
        first, weigh = window.first_batch_idx, self._hook.batch_weight
        return float(sum(share * weigh(first + at) for at, share in shares.items()))

    def _add_from_device(self, loss: Tensor | None, weight: float | Tensor, position: int) -> None:
        """Add a batch when its weight, or an earlier one, has not been read from the device."""
        count = len(self.window.batches)
        if position < count - 1 and self.defers_weights:
            if loss is None:
                return
            if isinstance(weight, Tensor):
                self._unread = self._unread or UnreadWeights(self._divisor)
                loss, divisor, counts = self._unread.add(loss, weight, count)
                with gradients_only_if(counts, parameters_of(self._optimizers)):
                    self._updates.backward(loss, self._optimizer_idx, divisor)
                return
        if self._unread is not None:
            self._divisor, losses, weight = self._unread.read(weight)
            self._weight += sum(each for _, each in losses)
            self._losses, self._unread = self._losses + losses, None
        number = weight.item() if isinstance(weight, Tensor) else weight
        self._add(loss, checked_weight(number), position)

    def _add(self, loss: Tensor | None, weight: float, position: int) -> None:
        count = len(self.window.batches)
        if position >= count - 1:
            self._divide_by(self._hook.window_weight(self._weight + weight, weight))
        elif weight > self._divisor:
            self._divide_by(weight * count)
        self._weight += weight
        if loss is not None and weight:
            self._updates.backward(loss, self._optimizer_idx, self._divisor / weight)
            # The next batch's step may return the same buffer, as a CUDA graph does.
            self._losses.append(
                (loss.data if position == count - 1 else torch.clone(loss.data), weight)
            )

    def _divide_by(self, divisor: float) -> None:
        """Make `divisor` what all of the window's losses are divided by, the earlier ones too."""
        if not divisor:
            self._updates.skip("no batch of the window gave a loss", keep_buffers=True)
            return
        if self._weight and divisor != self._divisor:
            self._hook.rescale_gradients(self._optimizers, self._divisor / divisor)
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
            self.window.evaluating = self.window.position
            for parameter in frozen:
                parameter.requires_grad_(True)
