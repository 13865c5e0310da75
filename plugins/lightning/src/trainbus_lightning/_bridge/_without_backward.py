"""The last epoch of StochasticWeightAveraging, which only renews BatchNorm's statistics."""

import contextlib
import warnings
from collections.abc import Generator, Mapping
from typing import Any

import trainbus as tb
from trainbus_lightning._session import Session


class WithoutBackward:
    """While `fit_loop._skip_backward` is set, batches make their forward passes and no more."""

    name = "lightning-without-backward"
    traits = tb.Traits(skips_alike=True)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._quiet = contextlib.ExitStack()

    @tb.hookimpl(wrapper=True)
    def epoch_start(self) -> Generator[None, Any, Any]:
        self._quiet.close()
        result = yield
        if self._session.run.skips_backward:
            self._quiet.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"The last \d+ windows applied no update")
        return result

    def teardown(self) -> None:
        self._quiet.close()

    @tb.provides
    def train_batch(self, trainer: tb.Trainer, batch: Any, batch_idx: int) -> object:
        if not (self._session.run.skips_backward and self._session.automatic):
            return trainer.plugins["optim"].train_batch(trainer, batch, batch_idx)
        results = []

        def forward() -> Any:
            results.append(result := trainer.hook.training_step(batch, batch_idx, None))
            return result["loss"] if isinstance(result, Mapping) else result

        # Lightning takes the epoch for one window, and steps with whatever gradients are left.
        if self._session.counters.is_last_batch:
            trainer.updates.step((0,), forward)
        else:
            forward()
        return results[0] if results else None
