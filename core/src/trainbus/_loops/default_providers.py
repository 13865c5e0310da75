"""The core's own providers. Each yields to any other."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainbus._bus.bus import Bus
from trainbus._loops.evaluate import evaluate
from trainbus._state.cursor import Cursor
from trainbus._state.devices import move_optimizer_states
from trainbus._state.ranks import RankGroup
from trainbus._state.run_state import RunState
from trainbus._state.transfer import move
from trainbus._traits import Traits
from trainbus._update.call_counting import closure_parameter
from trainbus.inspection import evaluates_once

_ALONE = RankGroup()


class Defaults:
    """What the plain loop would do, in one process."""

    traits = Traits(skips_alike=True, latest_metrics_only=True, standard_updates=True)

    def __init__(self, state: RunState, bus: Bus) -> None:
        self._state, self._bus, self._hook = state, bus, bus.hook
        self._takes_closure: dict[type, bool] = {}

    def place_model(self, model: nn.Module) -> None:
        before = [parameter.device for parameter in model.parameters()]
        model.to(self._state.device)
        if before != [parameter.device for parameter in model.parameters()]:
            move_optimizer_states(self._state.optimizers)

    def rank_group(self) -> RankGroup:
        return _ALONE

    def data_cursor(self) -> Cursor:
        return Cursor()

    def window_size(self) -> int:
        return 1

    def should_run_window(self, batches: Sequence[Any]) -> bool:
        return bool(batches)

    def transfer_batch(self, batch: Any) -> Any:
        return move(batch, self._state.device)

    def train_batch(self, batch: Any, batch_idx: int) -> object:
        return self._hook.training_step(batch, batch_idx, None)

    def should_validate(self, applied: bool, epoch_done: bool) -> bool:
        limits = self._state.limits
        if limits.validate_every is None or limits.fast_dev_run:
            return epoch_done
        return applied and self._state.progress.step % limits.validate_every == 0

    def should_stop(self, requested: bool) -> bool:
        return requested

    def should_skip(self, requested: bool) -> bool:
        return requested

    def optimizer_zero_grad(self, optimizer: Optimizer, options: Mapping[str, Any]) -> None:
        optimizer.zero_grad(**options)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss

    def backward(self, loss: Tensor, options: Mapping[str, Any]) -> None:
        loss.backward(**options)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], options: Mapping[str, Any]
    ) -> None:
        kind = type(optimizer)
        if kind not in self._takes_closure:
            possible = closure_parameter(optimizer) is not None
            self._takes_closure[kind] = possible and not evaluates_once(optimizer)
        if self._takes_closure[kind]:
            optimizer.step(closure, **options)
        else:
            closure()
            optimizer.step(**options)

    def manual_closure(self, closure: Callable[[], Any]) -> Any:
        return closure()

    def validate_in_fit(self) -> None:
        evaluate(self._state, self._bus, "validate", self._state.training.val)
        self._state.progress.validated = True

    def isolate_random(self) -> AbstractContextManager[object]:
        draws = self._state.stage == "predict" and not self._state.is_fork  # As a plain loop does.
        return nullcontext() if draws else self._state.streams(val=False, deeply=False).preserved()

    def predict_step(self, model: nn.Module, batch: Any) -> object:
        try:
            return model(batch)
        except (TypeError, AttributeError) as error:
            error.add_note("trainbus: with no `predict_step`, the model is given the whole batch.")
            raise

    def gather_predictions(self, outputs: list[Any]) -> list[Any]:
        return outputs

    def metrics_ready(self, rows: Sequence[Mapping[str, Any]]) -> None:
        metrics = self._state.training.metrics
        for row in rows:
            metrics |= row["values"]
