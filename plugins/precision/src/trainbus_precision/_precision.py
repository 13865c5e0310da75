"""The `precision` plugin."""

import contextlib
import math
import warnings
from collections.abc import Container, Generator, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

import trainbus as tb
from trainbus import inspection, options
from trainbus_precision._scaling import Scaling

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LEAST_SCALE = 2.0**-14
_MODE = options.Rule(
    options.choice(*_DTYPES).accepts, '"bf16" or "fp16", or leave the plugin out for full precision'
)
_SCALE = options.Rule(
    lambda scale: options.number().accepts(scale) and math.frexp(scale)[0] == 0.5,
    "a power of 2, because any other scale would round the gradients",
)

Wrapper = Generator[None, Any, Any]


@attrs.define(eq=False)
class Precision:
    """Runs every step under autocast. With "fp16" it also scales the loss.

    Args:
        mode: "bf16" or "fp16".
        init_scale: The first loss scale, a power of 2.
        growth_interval: After this many updates with no overflow, the scale doubles.
    """

    name: ClassVar[str] = "precision"

    mode: str = attrs.field(validator=_MODE)
    init_scale: float = attrs.field(default=2.0**16, kw_only=True, validator=_SCALE)
    growth_interval: int = attrs.field(default=2000, kw_only=True, validator=options.count(least=1))

    _state: dict[str, Any] = attrs.field(factory=dict, init=False, repr=False)
    _scaling: Scaling | None = attrs.field(default=None, init=False, repr=False)
    _manual: bool = attrs.field(default=False, init=False, repr=False)
    _keep_unscaled: bool = attrs.field(default=False, init=False, repr=False)

    @property
    def traits(self) -> tb.Traits:
        scaled = getattr(self, "mode", None) == "fp16"  # A listing reads this with no `__init__`.
        return tb.Traits(autocasts=True, scales_loss=scaled, skips_alike=True)

    def fork(self) -> "Precision":
        copy = attrs.evolve(self)
        copy.load_state_dict(self.state_dict())
        return copy

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state) if self._scaling is None else self._scaling.scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = dict(state)
        if self._scaling is not None:
            self._scaling.scaler.load_state_dict(self._state or self._first_state())

    def start_over(self) -> None:
        self._state = {}

    def setup(self, trainer: tb.Trainer, model: nn.Module) -> None:
        self._manual = not inspection.is_automatic(model)
        if self.mode == "bf16" and trainer.device.type == "cuda":
            with torch.cuda.device(trainer.device):
                if not torch.cuda.is_bf16_supported():
                    raise tb.ConfigurationError('This GPU has no bf16. Use Precision("fp16").')
                native = torch.cuda.is_bf16_supported(including_emulation=False)
            if not native and trainer.rank == 0 and not trainer.is_fork:
                warnings.warn(
                    "This GPU only emulates bf16, which is no faster than float32 and often "
                    'slower. Use Precision("fp16").',
                    stacklevel=2,
                )

    def fit_start(self, trainer: tb.Trainer) -> None:
        self._warn_of_outer_wrappers(trainer)
        self.optimizers_replaced(trainer)

    def optimizers_replaced(self, trainer: tb.Trainer) -> None:
        if self.mode != "fp16":
            return
        for index, optimizer in enumerate(trainer.optimizers):
            if trainer.updates.needs_closure(index):
                raise _replay_error(type(optimizer).__name__)
        parameters = inspection.parameters_of(trainer.optimizers)
        if any(p.dtype == torch.float16 and p.requires_grad for p in parameters):
            raise tb.ConfigurationError(
                'Precision("fp16") needs float32 parameters, but some are float16. Remove the '
                "call to `half()`, or call `float()` on the trainable ones: autocast does the rest."
            )
        # Where the user decides when gradients are read or cleared, they must never be left scaled.
        self._keep_unscaled = inspection.user_controls_gradients(trainer)
        self._scaling = Scaling(trainer.device, self._state or self._first_state())

    def teardown(self) -> None:
        self._state, self._scaling = self.state_dict(), None

    @tb.hookimpl(wrapper=True)
    def training_step(self, trainer: tb.Trainer) -> Wrapper:
        with self._autocast(trainer):
            return (yield)

    validation_step = test_step = predict_step = manual_closure = training_step

    @tb.hookimpl(wrapper=True)
    def optimizer_step(self, trainer: tb.Trainer) -> Wrapper:
        with self._full_precision(trainer):
            return (yield)

    @tb.hookimpl(wrapper=True)
    def backward(self, trainer: tb.Trainer, model: nn.Module) -> Wrapper:
        with self._full_precision(trainer):
            if self._scaling is None or not self._keep_unscaled:
                return (yield)
            parameters = {*model.parameters(), *inspection.parameters_of(trainer.optimizers)}
            with self._scaling.scaled_only_inside(parameters):
                return (yield)

    @tb.provides
    def scale_loss(self, loss: Tensor) -> Tensor:
        # A loss that is itself in half precision would overflow at the usual scale.
        if self._scaling is None:
            return loss
        return self._scaling.scaler.scale(loss.float() if loss.element_size() < 4 else loss)

    def prepare_gradients(
        self, trainer: tb.Trainer, optimizer: Optimizer, optimizers: Sequence[Optimizer]
    ) -> None:
        scaling = self._scaling
        if scaling is None or optimizer is not optimizers[0]:
            return
        if trainer.updates.replaying:
            raise _replay_error("The optimizer")
        if scaling.unscale(optimizers, unscaled_already=self._keep_unscaled):
            return
        if scaling.scaler.get_scale() <= _LEAST_SCALE:
            raise FloatingPointError(
                f"The gradients at step {trainer.progress.step} are not finite at any loss scale, "
                "so the fault is in the forward pass or the data. Lower the learning rate, or use "
                'Precision("bf16"), which has the range of float32.'
            )
        raise tb.SkipUpdate("the fp16 gradients overflowed")

    def window_end(self) -> None:
        if self._scaling is not None:
            self._scaling.end_window()

    def _warn_of_outer_wrappers(self, trainer: tb.Trainer) -> None:
        """Warn of a wrapper that is outside autocast only because of its place in the list."""
        for wrapper in () if trainer.is_fork else trainer.listeners("training_step"):
            if wrapper.plugin == self.name:
                return
            plugin = trainer.plugins.get(wrapper.plugin)
            declared = getattr(plugin, "before", ())
            ordered = isinstance(declared, Container) and (
                self.name in declared or "trait:autocasts" in declared
            )
            meant = ordered or wrapper.traits.order_free or wrapper.options.get("tryfirst")
            if plugin is not None and not meant:
                warnings.warn(
                    f"{wrapper.plugin!r} wraps `training_step` outside autocast, because it is "
                    "listed before Precision. Say which is meant: give it `after = "
                    '("precision",)` to run under autocast, or `before = ("precision",)`. To add '
                    "to the loss, use `loss_terms`.",
                    stacklevel=2,
                )

    def _autocast(self, trainer: tb.Trainer) -> torch.autocast:
        # A step may change weights or swap others in, and cached casts of them would go stale.
        return torch.autocast(trainer.device.type, _DTYPES[self.mode], cache_enabled=False)

    def _full_precision(self, trainer: tb.Trainer) -> contextlib.AbstractContextManager[object]:
        """Suspend autocast for what a manual `training_step` does besides its forward pass."""
        if self._manual:
            return torch.autocast(trainer.device.type, enabled=False)
        return contextlib.nullcontext()

    def _first_state(self) -> dict[str, Any]:
        scale, interval = float(self.init_scale), int(self.growth_interval)
        return GradScaler("cpu", scale, growth_interval=interval).state_dict()


def _replay_error(who: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"{who} evaluates the loss several times a step, and an fp16 overflow after the first "
        'could not be skipped. Use Precision("bf16"), or an optimizer that evaluates once.'
    )
