"""The closure for strategies whose every backward pass adds to all the ranks' gradients."""

from torch import Tensor

from trainbus_optim._closure import Closure


class LockstepClosure(Closure):
    """Every rank makes as many passes, and divides by the same numbers at the same times."""

    def _add(self, loss: Tensor | None, weight: float, position: int) -> None:
        passes = self._hook.window_passes()
        self._pass(
            loss if loss is not None and loss.requires_grad else None, weight, position, passes
        )
        if position >= len(self.window.batches) - 1:
            for spare in range(position + 1, passes):
                self._pass(None, 0.0, spare, passes)

    def _pass(self, loss: Tensor | None, weight: float, position: int, passes: int) -> None:
        hook = self._hook
        loss, mean = hook.align_pass(loss, weight, self._optimizer_idx)
        if position == passes - 1:
            self._divide_by(self._weight + mean)
        elif mean > self._divisor:
            self._divide_by(mean * passes)
        self._weight += mean
        if loss is not None and weight:
            self._updates.backward(loss, self._optimizer_idx, self._divisor / weight)
            self._losses.append((loss.data.clone(), weight))
        elif loss is not None:
            hook.backward(loss * 0, self._optimizer_idx, self._trainer.progress.batch_idx, {})
