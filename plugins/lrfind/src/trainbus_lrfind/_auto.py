"""The `auto-lr` plugin."""

import math
from collections.abc import Generator, Iterable, Mapping
from typing import Any, ClassVar

import attrs
from torch import nn

import trainbus as tb
from trainbus_lrfind import _rates
from trainbus_lrfind._find import FIELD_NAME, lr_find, rates
from trainbus_lrfind._result import DEFAULT_METHOD, METHOD, Sweep


@attrs.define(eq=False, kw_only=True)
class AutoLR:
    """Sweeps when a fit starts afresh, and trains with the suggestion.

    If the model has a field for the rate, it is set and the optimizers are built again. Otherwise
    the optimizer and its schedulers are rescaled.

    Args:
        min_lr: The sweep's first rate.
        max_lr: The sweep's last rate.
        steps: The number of rates, each of which gets one update.
        mode: How the rates are spaced: "exponential" or "linear".
        early_stop_threshold: Stop once the loss is above its best by this many times its descent,
            or is not finite. None never stops.
        method: How the rate is chosen from the curve: "valley", "steepest" or "minimum".
        attr: The field's name, if it is not `lr` or `learning_rate`.
    """

    name: ClassVar[str] = "auto-lr"
    traits = tb.Traits(state_optional=True)

    min_lr: float = 1e-8
    max_lr: float = 1.0
    steps: int = 100
    mode: str = "exponential"
    early_stop_threshold: float | None = 4.0
    method: str = attrs.field(default=DEFAULT_METHOD, validator=METHOD)
    attr: str | None = attrs.field(default=None, validator=FIELD_NAME)

    lr: float | None = attrs.field(default=None, init=False)
    """The rate that was chosen."""
    sweep: Sweep | None = attrs.field(default=None, init=False, repr=False)
    _given: list[float] = attrs.field(factory=list, init=False, repr=False)
    _configured: bool = attrs.field(default=False, init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        rates(self.min_lr, self.max_lr, self.steps, self.mode, self.early_stop_threshold)

    def fork(self) -> None:
        """Take no part in trial runs, such as this plugin's own sweep."""

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self.lr}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.lr = state["lr"]

    def setup(self) -> None:
        self._configured = False

    def configure_optimizers(self) -> None:
        self._configured = True  # The optimizers were not passed to `fit`, so can be built again.

    @tb.hookimpl(wrapper=True)
    def restore(self, trainer: tb.Trainer) -> Generator[None, Any, Any]:
        fresh = not trainer.progress.step
        self._given = _rates.base_rates(trainer) if fresh else []
        return (yield)

    def tune(self, trainer: tb.Trainer, model: nn.Module, loader: Iterable[Any]) -> None:
        fields = _rates.fields_of(model, self.attr)
        if trainer.progress.step or trainer.progress.epoch:
            if self.lr is not None:
                self._carry_on(trainer, fields, self.lr)
            return
        self.sweep = lr_find(
            trainer,
            model,
            loader,
            optimizers=None if self._configured else trainer.optimizers,
            min_lr=self.min_lr,
            max_lr=self.max_lr,
            steps=self.steps,
            mode=self.mode,
            early_stop_threshold=self.early_stop_threshold,
        )
        if self.sweep is None:
            return
        self.lr = self.sweep.suggestion(self.method)
        old = _rates.read(fields)
        unit = _rates.reference(trainer, old)
        wanted = [rate / unit * self.lr if unit else self.lr for rate in _rates.base_rates(trainer)]
        rebuilds = bool(fields) and self._configured
        _rates.write(fields, self.lr)
        if rebuilds:
            trainer.configure_optimizers()
        if not all(map(math.isclose, _rates.base_rates(trainer), wanted)):
            if not unit:
                raise tb.ConfigurationError(
                    "AutoLR cannot rescale a rate of 0. Start from another."
                )
            if rebuilds:  # The field does not set the rate of every group.
                _rates.write(fields, old)
                trainer.configure_optimizers()
                _rates.write(fields, self.lr)
            _rates.rescale(trainer, self.lr / unit)
        trainer.notify(f"Training with the learning rate {self.lr:.3g}.")

    def _carry_on(self, trainer: tb.Trainer, fields: list[_rates.Field], found: float) -> None:
        """A schedule that a resume has laid out anew starts from the script's rate, not ours."""
        old = _rates.read(fields)
        _rates.write(fields, found)
        if trainer.schedulers and self._given == _rates.base_rates(trainer):
            unit = _rates.reference(trainer, old)
            if unit and not any(math.isclose(rate, found) for rate in self._given):
                _rates.rescale(trainer, found / unit)
