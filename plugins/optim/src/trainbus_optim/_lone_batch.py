"""The closure for a window of one batch, in which weights cancel out."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import trainbus as tb
from trainbus_optim._finite import CHECK_AT, LossCheck
from trainbus_optim._output import read_output


class LoneBatch:
    """Does what `Closure` would, in a few straight lines, since most steps are of this kind."""

    def __init__(
        self, trainer: tb.Trainer, on_skip: Callable[[], None], losses: LossCheck | None
    ) -> None:
        self._trainer, self._updates, self._on_skip = trainer, trainer.updates, on_skip
        self._indices = tuple(range(len(trainer.optimizers)))
        self._losses = losses
        self._batch: Any = None
        self._batch_idx = 0
        self._output: object = None

    def train(self, batch: Any, batch_idx: int) -> object:
        self._batch, self._batch_idx = batch, batch_idx
        losses, counter = self._losses, self._trainer.progress.optimizers[0].step
        if losses is not None and len(losses.kept) >= CHECK_AT:
            losses.check(self._trainer)
        before = counter.applied
        try:
            self._updates.step(self._indices, self._closure)
            return self._output
        finally:
            self._batch = self._output = None
            if losses is not None:
                losses.kept.append(counter.applied > before)

    def _closure(self) -> Tensor | None:
        updates = self._updates
        try:
            loss = output = self._trainer.hook.training_step(self._batch, self._batch_idx, None)
        except tb.SkipUpdate as request:
            updates.skip(request)
            loss = output = {"loss": None}
        if type(loss) is not Tensor or loss.ndim or not loss.requires_grad:
            if loss is None:
                self._on_skip()
            loss, weight, output = read_output(loss)
            loss = loss if weight else None
        if not updates.replaying:
            self._output = output
        for index in self._indices:
            updates.zero_grad(index)
        if loss is None:
            updates.skip("no batch of the window gave a loss")
            return None
        detached: Tensor = loss.data
        if self._losses is not None and not updates.replaying:
            at = self._trainer.progress
            self._losses.kept.append((detached, at.step, at.epoch, at.batch_idx))
        updates.backward(loss)
        return detached
