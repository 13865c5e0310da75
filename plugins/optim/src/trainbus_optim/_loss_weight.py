"""Counting a batch's tokens on the host, before the batch moves to the device."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, ClassVar

import attrs
from torch import Tensor

import trainbus as tb
from trainbus import options
from trainbus.inspection import is_automatic
from trainbus_optim._output import checked_weight

Wrapper = Generator[None, Any, Any]


@attrs.define(eq=False)
class LossWeight:
    """Gives each training batch its "loss_weight", with no wait for the device.

    Args:
        count: Takes a batch as the loader gave it, and returns how many samples or tokens its loss
            is the mean of.
    """

    name: ClassVar[str] = "loss-weight"
    requires = ("trait:optimizes",)
    # A strategy's wrapper of the step must see the weight, so this plugin's is inside it.
    after = ("trait:joins_ranks", "trait:autocasts")
    traits = tb.Traits(weighs_loss=True, unique="A batch has one weight. Keep one.")

    count: Callable[[Any], Any] = attrs.field(
        validator=options.Rule(callable, "a function that takes a batch")
    )

    _weights: dict[int, float] = attrs.field(factory=dict, init=False, repr=False)

    def fork(self) -> "LossWeight":
        return LossWeight(self.count)

    def fit_start(self, model: object) -> None:
        self._weights.clear()
        if not is_automatic(model):
            raise tb.ConfigurationError(
                "'loss-weight' would have no effect under manual optimization. Remove it, and "
                "scale the loss in `training_step`."
            )

    @tb.hookimpl(wrapper=True)
    def transfer_batch(self, trainer: tb.Trainer, batch: Any, batch_idx: int) -> Wrapper:
        if trainer.stage == "train":
            self._weights[batch_idx] = checked_weight(self.count(batch), "LossWeight's function")
        return (yield)

    @tb.hookimpl(wrapper=True)
    def training_step(self, trainer: tb.Trainer, batch: Any, batch_idx: int) -> Wrapper:
        weight = self._weights.get(batch_idx)  # A strategy's stand-in batch may have none.
        if trainer.window is not None and trainer.window.passes:
            weight = self.count(batch)  # A pass has other rows than any batch that was counted.
        result = yield
        output = {"loss": result} if isinstance(result, Tensor) else result
        if weight is None or not isinstance(output, Mapping):
            return result
        if "loss_weight" in output:
            raise tb.ConfigurationError(
                '`training_step` returned a "loss_weight", and LossWeight gives one too. Keep one.'
            )
        return {**output, "loss_weight": weight}

    def window_end(self) -> None:
        self._weights.clear()
