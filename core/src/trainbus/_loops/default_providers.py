"""The core's own providers. Each yields to any other."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainbus._bus.bus import Hooks
from trainbus._errors import ConfigurationError
from trainbus._state.buffers import remember_buffers
from trainbus._state.devices import move_optimizer_states
from trainbus._state.run_state import RunState
from trainbus._state.transfer import move
from trainbus._traits import Traits
from trainbus._update.call_counting import closure_parameter
from trainbus._update.updates import Updates
from trainbus.inspection import evaluates_once


class Defaults:
    """What the plain loop would do, in one process."""

    traits = Traits(skips_alike=True, latest_metrics_only=True, standard_updates=True)

    def __init__(self, state: RunState, hook: Hooks, updates: Updates) -> None:
        self._state, self._hook, self._updates = state, hook, updates
        self._takes_closure: dict[type, bool] = {}

    def place_model(self, model: nn.Module) -> None:
        before = [parameter.device for parameter in model.parameters()]
        model.to(self._state.device)
        if before != [parameter.device for parameter in model.parameters()]:
            move_optimizer_states(self._state.optimizers)

    def optimizer_state(self, optimizer: Optimizer) -> Mapping[str, Any]:
        return optimizer.state_dict()

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        groups = optimizer.param_groups
        optimizer.load_state_dict(state)
        if isinstance(groups, list):
            groups[:] = optimizer.param_groups  # A wrapped optimizer may still hold the old list.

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

    def replay_closure(self, closure: Callable[[], Any]) -> Any:
        return closure()

    def stand_in(self, model: nn.Module, closure: Callable[[], Any]) -> Any:
        put_buffers_back = remember_buffers(model)
        try:
            with self._updates.uncounted(), self.isolate_random():
                return closure()
        finally:
            put_buffers_back()

    def isolate_random(self) -> AbstractContextManager[object]:
        state = self._state
        return state.training.streams(
            state.device, state.model, val=False, deeply=False
        ).preserved()

    def predict_step(self, model: nn.Module, batch: Any) -> object:
        return model(batch)

    def gather_predictions(self, outputs: list[Any]) -> list[Any]:
        return outputs

    def metrics_ready(self, rows: Sequence[Mapping[str, Any]]) -> None:
        metrics = self._state.training.metrics
        for row in rows:
            metrics |= row["values"]

    def ranks_broadcast(self, value: Any, source: int) -> Any:
        if source != 0:
            raise ConfigurationError(f"There is no rank {source}: this run has one process.")
        return value

    def ranks_all_gather(self, value: Any) -> list[Any]:
        return [value]

    def ranks_reduce(self, value: Any) -> Any:
        return value


class Uncollected:
    """Stands in when no plugin listens to `log_value`."""

    def __init__(self) -> None:
        self._warned = False

    def log_value(self, name: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{name!r} was logged, but no plugin collects logged values, so they are dropped. "
                "Install and enable the `metrics` plugin.",
                stacklevel=5,
            )
