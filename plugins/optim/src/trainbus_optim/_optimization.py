"""The `optim` plugin."""

import functools
import math
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb
from trainbus import options
from trainbus.inspection import (
    gradients_of,
    is_automatic,
    parameters_of,
    plugins_with,
    user_controls_gradients,
)
from trainbus_optim import _passes, hookspecs
from trainbus_optim._closure import Closure
from trainbus_optim._finite import STEPS, LossCheck, failure, has_no_rows, may_give_no_rows
from trainbus_optim._first_update import FirstUpdate
from trainbus_optim._groups import follow
from trainbus_optim._idle import IdleWindows
from trainbus_optim._lockstep import LockstepClosure
from trainbus_optim._loss_terms import check_loss_terms, with_loss_terms
from trainbus_optim._modes import evaluating, with_modes
from trainbus_optim._output import copied
from trainbus_optim._schedulers import Stepper, check_schedules
from trainbus_optim._weight_check import WeightCheck

_WEIGHT_CHECK_STEPS = 1000


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)  # A step sets fields, and checks are slow.
class Optimization:
    """Runs automatic optimization, steps schedulers, and fails a run that is no longer finite.

    Args:
        check_finite: Whether non-finite weights, or an applied update with such a loss, are errors.
    """

    name: ClassVar[str] = "optim"
    traits = tb.Traits(optimizes=True, order_free=True, skips_alike=True)
    hookspecs: ClassVar[object] = hookspecs

    check_finite: bool = attrs.field(default=True, kw_only=True, validator=options.flag())

    _automatic: bool = attrs.field(default=True, init=False, repr=False)
    _separate: bool = attrs.field(default=False, init=False, repr=False)
    _engine_accumulates: bool = attrs.field(default=False, init=False, repr=False)
    _may_be_empty: bool = attrs.field(default=True, init=False, repr=False)
    _warned: bool = attrs.field(default=False, init=False, repr=False)
    _closures: list[Closure] = attrs.field(factory=list, init=False, repr=False)
    _switched: list[Any] = attrs.field(factory=list, init=False, repr=False)
    _stepper: Stepper = attrs.field(factory=Stepper, init=False, repr=False)
    _idle: IdleWindows = attrs.field(factory=IdleWindows, init=False, repr=False)
    _losses: LossCheck = attrs.field(factory=LossCheck, init=False, repr=False)
    _first: FirstUpdate | None = attrs.field(default=None, init=False, repr=False)
    _weights: WeightCheck | None = attrs.field(default=None, init=False, repr=False)

    def fork(self) -> "Optimization":
        # A scratch run, such as a sweep of learning rates, may well be meant to diverge.
        return Optimization(check_finite=False)

    @tb.hookimpl(trylast=True)  # A plugin's own refusal says more.
    def setup(self, trainer: tb.Trainer, model: Any, stage: str) -> None:
        if stage == "fit":
            _passes.check_passes(trainer)
            _passes.check_window_length(trainer)
            if trainer.listeners("loss_terms"):
                check_loss_terms(model)

    def fit_start(self, trainer: tb.Trainer, model: Any) -> None:
        step = trainer.provider("training_step")
        self._idle = IdleWindows(trainer.progress.step)
        self._automatic = is_automatic(model)
        self._separate = step is not None and "optimizer_idx" in step.arguments
        self._engine_accumulates = bool(plugins_with(trainer, "accumulates_gradients"))
        self._losses = LossCheck(traceable=not user_controls_gradients(trainer))
        self._warned, self._stepper = False, Stepper()
        self._may_be_empty = may_give_no_rows(trainer.loaders["train"][None])
        self._first = FirstUpdate() if self._automatic and not trainer.is_fork else None
        self._take_optimizers(trainer)

    def optimizers_replaced(self, trainer: tb.Trainer) -> None:
        self._check_finite(trainer, buffers=False)
        for optimizer in self._switched:
            optimizer.eval()
        self._stepper = Stepper(since=trainer.progress.step)
        self._take_optimizers(trainer)

    def _take_optimizers(self, trainer: tb.Trainer) -> None:
        _check_parameters(trainer)
        kind = LockstepClosure if trainer.provider("window_passes") else Closure
        indices = tuple(range(len(trainer.optimizers)))
        if self._separate:
            self._closures = [kind(trainer, (at,), at, self._warn_skipped) for at in indices]
        else:
            self._closures = [kind(trainer, indices, None, self._warn_skipped)]
        for closure in self._closures:
            closure.defers_weights = kind is Closure and not _uses_fp16(trainer)
        self._weights = WeightCheck(trainer) if self.check_finite else None
        if self._automatic and not self._separate and len(trainer.optimizers) > 1:
            _refuse_shared_replays(trainer)
        if getattr(trainer.provider("step_schedulers"), "plugin", None) == self.name:
            check_schedules(trainer)
        self._switched = with_modes(trainer.optimizers)
        for optimizer in self._switched:
            optimizer.train()

    @tb.provides(default=True)
    def train_batch(self, trainer: tb.Trainer, batch: Any, batch_idx: int) -> object:
        if self._may_be_empty and has_no_rows(batch):
            self._losses.empty.add((trainer.progress.epoch, batch_idx))
        if not self._automatic:
            result = trainer.hook.training_step(batch, batch_idx, None)
            loss = result.get("loss") if isinstance(result, Mapping) else result
            if isinstance(loss, Tensor):
                self.before_backward(trainer, loss)  # It may have bypassed `manual_backward`.
            return result
        window, closure = trainer.window, self._closures[0]
        assert window is not None
        if closure.window is not window:
            closure.window = window
            closure.reset()
        if window.position < len(window.batches) - 1:
            if not window.position:
                _refuse_own_division(trainer)
            if self._engine_accumulates:
                trainer.updates.step(closure.indices, closure.run, partial=True)
            else:
                closure.run()
            return closure.output
        output = _step(trainer, closure)
        return self._other_optimizers(trainer, output) if self._separate else output

    @tb.only_for("cut_window", "retry_window")
    @tb.provides(default=True)
    def train_in_passes(self, trainer: tb.Trainer, train: _passes.Train) -> list[_passes.Output]:
        return _passes.train_in_passes(trainer, train, self._forget_outputs)

    @tb.only_for("loss_terms")
    @tb.hookimpl(wrapper=True, trylast=True)  # As the innermost wrapper it is under autocast.
    def training_step(
        self, trainer: tb.Trainer, batch: Any, batch_idx: int, optimizer_idx: int | None
    ) -> Generator[None, Any, Any]:
        check_loss_terms(trainer.model)  # The listener may have been attached in mid-run.
        return with_loss_terms(trainer, (yield), batch, batch_idx, optimizer_idx)

    @tb.provides(default=True)
    def train_empty_window(self, trainer: tb.Trainer) -> None:
        for closure in self._closures:
            _step_whole_window(trainer, closure)

    @tb.provides(default=True)
    def window_loss(self, loss: Tensor | None) -> Tensor | None:
        return loss

    @tb.provides(default=True)
    def window_weight(self, total: float) -> float:
        return total

    @tb.provides(default=True)
    def rescale_gradients(self, optimizers: Sequence[Optimizer], factor: float) -> None:
        with torch.no_grad():
            for gradient in gradients_of(optimizers):
                gradient.mul_(factor)

    @tb.provides(default=True)
    def step_schedulers(
        self, trainer: tb.Trainer, interval: str, optimizer_idx: int | None
    ) -> None:
        if trainer.schedulers:
            self._stepper.step(trainer, interval, optimizer_idx)

    @tb.provides(default=True)
    def follow_groups(self, trainer: tb.Trainer) -> None:
        for schedule in trainer.schedulers:
            follow(schedule.scheduler)

    def before_backward(self, trainer: tb.Trainer, loss: Tensor) -> None:
        if self._first is not None:
            self._first.note(trainer.model, loss)
        if trainer.updates.replaying:
            return  # A line search may well try a point where the loss is infinite.
        if type(loss) is Tensor and loss.is_cpu and not loss.ndim:
            value = self._losses.latest = loss.item()
            if math.isfinite(value):
                return
        if self.check_finite:
            at = trainer.progress
            # It is a copy, because a step may return the same buffer each time.
            kept = loss.data.clone() if type(loss) is Tensor else torch.clone(loss.data)
            self._losses.kept.append((kept, at.step, at.epoch, at.batch_idx))

    @tb.provides(default=True)
    def latest_loss(self) -> float | None:
        return self._losses.latest

    def before_attempt(self) -> Callable[[], None]:
        return functools.partial(self._losses.kept.__delitem__, slice(len(self._losses.kept), None))

    def _forget_outputs(self) -> None:
        for closure in self._closures:
            closure.output = {}  # A backward pass that was cut short has left its graph there.

    def after_rewind(self, trainer: tb.Trainer) -> None:
        self._losses.kept.clear()  # The updates that they led to are undone.
        self._weights = WeightCheck(trainer) if self.check_finite else None
        self._stepper = Stepper()

    def after_optimizer_step(self, applied: bool) -> None:
        self._losses.kept.append(applied)

    def step_end(self, trainer: tb.Trainer, applied: bool) -> None:
        progress = trainer.progress
        if applied:
            self._idle.in_a_row = 0
            if self._first is not None:
                first, self._first = self._first, None
                first.check(trainer)
        else:
            self._idle.add_one(trainer)
        if len(self._losses.kept) >= STEPS and self._losses.is_due(trainer):
            self._losses.check(trainer)
            weights = self._weights
            due = weights and progress.step >= weights.finite_at + _WEIGHT_CHECK_STEPS
            if weights and due and (fault := weights.fault(trainer)):
                raise failure(fault)
        if progress.validated and trainer.schedulers:
            self._stepper.after_validation(trainer)
        if self._stepper.waiting:
            self._stepper.step_waiting(trainer)

    def evaluation_weights(self, trainer: tb.Trainer) -> AbstractContextManager[None] | None:
        self._losses.check(trainer)
        return evaluating(self._switched) if self._switched else None

    def epoch_end(self, trainer: tb.Trainer) -> None:
        self._idle.check_epoch(trainer)
        self._check_finite(trainer, buffers=False)

    def fit_end(self, trainer: tb.Trainer) -> None:
        self._idle.warn_if_nothing_was_applied(trainer)
        self._check_finite(trainer, buffers=True)

    def _check_finite(self, trainer: tb.Trainer, *, buffers: bool) -> None:
        """Check the losses and the weights. All ranks fail together, even if one shard is bad."""
        if self._weights is None:
            return
        try:
            self._losses.check(trainer)
            message = (fault := self._weights.fault(trainer, buffers=buffers)) and str(
                failure(fault)
            )
        except FloatingPointError as error:
            message = str(error)
        if first := next(filter(None, trainer.all_gather(message)), None):
            raise FloatingPointError(first)

    def teardown(self, trainer: tb.Trainer, error: BaseException | None) -> None:
        # The weights that the user is left with are the ones meant for use.
        switched, self._switched, self._closures, self._first = self._switched, [], [], None
        for optimizer in switched:
            optimizer.eval()
        if isinstance(error, RuntimeError) and "through the graph a second time" in str(error):
            error.add_note(
                "trainbus: the trainer calls `backward`. If your step does, remove that."
            )
        losses, self._losses, self._weights = self._losses, LossCheck(), None
        if isinstance(error, Exception) and not isinstance(error, FloatingPointError):
            losses.check(trainer)  # A bad loss is the likely cause, and the core notes it.

    def _other_optimizers(self, trainer: tb.Trainer, first: Mapping[str, Any]) -> dict[str, Any]:
        """Give each later optimizer the whole window, and merge the last batch's outputs."""
        outputs = [first]
        for closure in self._closures[1:]:
            outputs[-1] = copied(outputs[-1])
            outputs.append(_step_whole_window(trainer, closure))
        merged = {key: value for output in reversed(outputs) for key, value in output.items()}
        losses = {
            i: output["loss"].detach() for i, output in enumerate(outputs) if "loss" in output
        }
        return {"losses": losses, **merged}

    def _warn_skipped(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                "`training_step` returned None, so its batch is skipped. If that is not meant, "
                "return the loss. This is said once a run.",
                stacklevel=2,
            )


def _step(trainer: tb.Trainer, closure: Closure) -> Mapping[str, Any]:
    """Step the closure's optimizers, and return the last batch's output."""
    closure.output = {}
    try:
        trainer.updates.step(closure.indices, closure.run)
        return closure.output
    finally:
        closure.window, closure.output = None, {}  # No batch or graph may outlive its window.


def _step_whole_window(trainer: tb.Trainer, closure: Closure) -> Mapping[str, Any]:
    closure.window = trainer.window
    closure.reset()
    return _step(trainer, closure)


def _check_parameters(trainer: tb.Trainer) -> None:
    own, held = set(trainer.model.parameters()), parameters_of(trainer.optimizers)
    # Bare tensors may be an engine's master copies.
    if own and own.isdisjoint(held) and any(isinstance(p, torch.nn.Parameter) for p in held):
        warnings.warn(
            "No optimizer holds a parameter of this model, so the model will not change. Build "
            "the optimizer from the parameters of the model that is passed to `fit`.",
            stacklevel=2,
        )


def _uses_fp16(trainer: tb.Trainer) -> bool:
    """Return whether a batch's share of its window must be bounded, so as not to overflow."""
    parameters = parameters_of(trainer.optimizers)
    scaled = bool(plugins_with(trainer, "scales_loss"))
    return scaled or any(parameter.dtype is torch.float16 for parameter in parameters)


def _refuse_own_division(trainer: tb.Trainer) -> None:
    for optimizer in trainer.optimizers:
        if hasattr(type(optimizer), "accumulated_iterations"):
            raise tb.ConfigurationError(
                f"{type(optimizer).__name__} clips and averages each batch's gradients for itself, "
                "so a window of several batches or passes would get a wrong update. Give the "
                "loader the large batch, and save memory with opacus's `BatchMemoryManager`."
            )


def _refuse_shared_replays(trainer: tb.Trainer) -> None:
    for index, optimizer in enumerate(trainer.optimizers):
        if trainer.updates.needs_closure(index):
            raise tb.ConfigurationError(
                f"{type(optimizer).__name__} evaluates the loss several times a step, so it cannot "
                "share one loss with other optimizers. Give `training_step` an `optimizer_idx` "
                "argument, so that each has its own."
            )
