"""The `ddp` plugin."""

import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import trainbus as tb
from trainbus import inspection
from trainbus.options import Rule, flag, number
from trainbus_distributed import _gathered, _local_updates, _reduction, _replicas
from trainbus_distributed._collectives import Collectives, noting_step
from trainbus_distributed._strategy import Strategy, Wrapper, skip_if_any, timed_out

_REASON_BYTES = 100  # A longer reason for a skip would need a second collective.
_RESERVED = {"module", "device_ids", "output_device", "init_sync", "process_group", "device_mesh"}
_COMM_HOOK = Rule(
    lambda hook: callable(hook[1] if isinstance(hook, tuple) and len(hook) == 2 else hook),
    "a communication hook, or (state, hook)",
    optional=True,
)


class DDP(Strategy):
    """Trains a copy of the model on each rank, and averages their gradients.

    Args:
        processes: How many ranks to launch from this script. None joins those that torchrun or
            SLURM started, or a process group that exists.
        timeout: The seconds that a rank waits for the others.
        shard: Whether to share out data that all ranks have. If not, each rank keeps its own.
        sync_batchnorm: Whether BatchNorm takes its statistics over all ranks. Not on the CPU.
        broadcast_buffers: Whether each window, like each evaluation, takes rank 0's buffers.
        comm_hook: A communication hook of torch's, or `(state, hook)`.
        options: These go to `DistributedDataParallel`. `find_unused_parameters` and
            `gradient_as_bucket_view` are on by default.
    """

    name = "ddp"

    def __init__(
        self,
        processes: int | None = None,
        *,
        timeout: float = 1800.0,
        shard: bool = True,
        sync_batchnorm: bool = False,
        broadcast_buffers: bool = False,
        comm_hook: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(processes, timeout, shard)
        kind = type(self).__name__
        parameters = inspect.signature(DistributedDataParallel).parameters
        known = sorted(parameters.keys() - _RESERVED)
        for name, value in options.items():
            if name not in known:
                raise tb.ConfigurationError(f"{kind} has no option {name!r}. torch's are: {known}.")
            if isinstance(parameters[name].default, bool) or name == "forward_sync_buffers":
                flag().check(value, name, of=kind)
        number(least=0, optional=True).check(options.get("bucket_cap_mb"), "bucket_cap_mb", of=kind)
        self.sync_batchnorm: bool = flag().check(sync_batchnorm, "sync_batchnorm", of=kind)
        self.broadcast_buffers: bool = flag().check(broadcast_buffers, "broadcast_buffers", of=kind)
        self.comm_hook: Any = _COMM_HOOK.check(comm_hook, "comm_hook", of=kind)
        self.options: dict[str, Any] = options

    def _reset(self) -> None:
        super()._reset()
        self._overlaps: bool = False
        self._reducer: _reduction.Reducer | None = None
        self._armed: bool = False
        self._local: bool = False  # It is true if this window's gradients are not averaged.
        self._synced_norms: bool = False
        self._backward_follows: bool = False
        self._sees_backward: bool = False  # It stays false if a step calls torch's own.
        self._any_loss: bool = False  # It is true if any rank has a loss in this window.
        self._means: list[float] = [0.0, 0.0]  # These are the last two windows' mean weights.
        self._to_join: list[_gathered.Gathered] = []
        self._posted: Callable[[], list[Any]] | None = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"means": list(self._means)}  # They affect the rounding.

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._means = list(state["means"])

    def start_over(self) -> None:
        self._means = [0.0, 0.0]

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        if self.sync_batchnorm:
            if trainer.device.type == "cpu":
                raise tb.ConfigurationError(
                    "sync_batchnorm=True needs CUDA or another accelerator. Remove it on the CPU."
                )
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        super().prepare_model(trainer, model)
        self._synced_norms = any(isinstance(m, nn.SyncBatchNorm) for m in model.modules())

    def fit_start(self, trainer: tb.Trainer, model: Any) -> None:
        super().fit_start(trainer, model)
        self._means = trainer.broadcast(self._means)  # A rank added on resuming has none.
        _local_updates.check_setup(trainer)
        self._take_optimizers(trainer, model)

    def optimizers_replaced(self, trainer: tb.Trainer) -> None:
        self._take_optimizers(trainer, trainer.model)

    def _take_optimizers(self, trainer: tb.Trainer, model: Any) -> None:
        own = set(model.parameters())
        if not (trainer.progress.step and _local_updates.possible(trainer)):
            _reduction.broadcast_in_place(
                p for p in inspection.parameters_of(trainer.optimizers) if p not in own
            )
        step = trainer.provider("training_step")
        one_loss = len(trainer.optimizers) == 1 or not (step and "optimizer_idx" in step.arguments)
        sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
        self._overlaps = one_loss and not self._manual and not sparse
        if not self._overlaps and (self.comm_hook or self.options):
            raise tb.ConfigurationError(
                "DDP's `comm_hook` and torch's options would have no effect: with manual "
                "optimization, a loss for each optimizer, or sparse gradients, the gradients are "
                "averaged after the backward pass. Remove them."
            )

    @tb.provides
    def should_run_window(self, trainer: tb.Trainer, batches: Sequence[Any]) -> bool:
        runs = super().should_run_window(trainer, batches)
        if self._synced_norms and len(set(self._counts)) > 1:
            raise tb.ConfigurationError(
                "SyncBatchNorm needs every rank in every forward pass, but the ranks' data is "
                "uneven. Even it out, for a DataLoader with drop_last=True."
            )
        if runs and self.broadcast_buffers:
            _replicas.share_buffers(trainer, trainer.model)
        self._local = runs and _local_updates.possible(trainer) and _local_updates.ask(trainer)
        if self._local:
            self._reducer = None  # It would count the parameters used here in its next reduction.
        elif runs and self._overlaps:
            self._update_reduction(trainer)
        return runs

    @tb.provides
    def should_skip(self, trainer: tb.Trainer, requested: bool) -> bool:
        if self._local:  # Even a plugin that `skips_alike` now sees other gradients on each rank.
            return any(self._gather(trainer, "the gradient hooks", requested))
        return super().should_skip(trainer, requested)

    @tb.hookimpl(optionalhook=True)
    def per_rank_keys(self, trainer: tb.Trainer) -> Sequence[str]:
        return ("model", "optimizers") if _local_updates.possible(trainer) else ()

    def _weight(self, batch_idx: int, *, alone: bool = True) -> float:
        return 1.0 if self._local else super()._weight(batch_idx, alone=alone)

    def _may_start_without_waiting(self) -> bool:
        return not self._synced_norms

    @tb.hookimpl(wrapper=True)
    def training_step(self, trainer: tb.Trainer, batch_idx: int) -> Wrapper:
        assert self._messenger is not None
        place = (trainer.window.evaluating if trainer.window else 0,)
        self._messenger.latest = max(self._messenger.latest, place)
        self._messenger.without_loss.add(place)  # It stays there if the step raises `SkipUpdate`.
        self._gathered = None if self._manual else []
        try:
            result = yield
        finally:
            self._to_join, self._gathered = self._gathered or [], None
        if (result.get("loss") if isinstance(result, dict) else result) is not None:
            self._messenger.without_loss.discard(place)
        return self._weighted(trainer, result, batch_idx)

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def join_loss(
        self, trainer: tb.Trainer, loss: Tensor | None, weight: float | Tensor
    ) -> tuple[Tensor, float] | None:
        if not self._to_join:
            return None
        collectives, self._to_join = self._to_join, []
        assert self._exchanges is not None
        assert trainer.window is not None
        ranks = Collectives(trainer, self._exchanges, "training_step", (trainer.window.evaluating,))
        number = 0.0 if loss is None else float(weight)
        if not 0 <= number < math.inf:
            return None  # The closure refuses it.
        return _gathered.joined(trainer, collectives, ranks.gather_present, loss, number)

    @tb.hookimpl(wrapper=True)
    def scale_loss(self, trainer: tb.Trainer) -> Wrapper:
        loss = yield
        if self._manual:
            weight = self._weight(trainer.progress.batch_idx)
            return loss if weight == 1 else loss * weight
        if self._reducer is None or not self._backward_follows:
            return loss
        self._armed, self._backward_follows = True, False
        self._meet_if_uneven(trainer, "the last backward pass")
        return self._reducer.arm(loss)

    def sync_gradients(
        self,
        trainer: tb.Trainer,
        optimizer: Optimizer,
        optimizer_idx: int,
        optimizers: Sequence[Optimizer],
    ) -> None:
        if optimizer is not optimizers[0]:
            return
        if self._local:
            skip_if_any(trainer, self._gather(trainer, "a local update", trainer.updates.skipping))
            return
        if self._overlaps:
            self._average_newly_unfrozen(trainer)
            self._agree_after_backward(trainer)
            return
        if self._manual and not self._sees_backward:
            self._refuse_unweighted(optimizers)
        parameters = inspection.parameters_of(optimizers)
        mine = _reduction.usage(parameters), trainer.updates.skipping
        purpose = f"the step of optimizer {optimizer_idx}"
        usages, reasons = zip(*self._gather(trainer, purpose, mine), strict=True)
        skip_if_any(trainer, reasons)
        self._average(parameters, usages)

    def _refuse_unweighted(self, optimizers: Sequence[Optimizer]) -> None:
        uneven = self._shard is not None and self._shard.ends_unevenly()
        if uneven and inspection.gradients_of(optimizers):
            raise tb.ConfigurationError(
                "The ranks get different numbers of rows of an epoch's last batch, and gradients "
                "that are made without `manual_backward` cannot be weighed by them. Call "
                "`self.manual_backward(loss)`, or give the DataLoader drop_last=True."
            )

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def window_weight(self, trainer: tb.Trainer, total: float, last: float) -> float:
        reason = trainer.updates.skipping
        mine = total, reason and reason.encode()[:_REASON_BYTES].decode(errors="ignore")
        self._backward_follows = last > 0
        steady = self._means[0] == self._means[1] > 0 and self._reducer is not None
        if not (steady and _may_rescale(trainer)):
            mean = self._mean_weight(trainer, self._gather(trainer, "the forward pass", mine))
            self._any_loss = mean > 0
            # In a local update a rank with no loss steps without gradients, to keep its counters.
            return (total or mean) if self._local else mean
        # Waiting here for the slowest rank would be the largest cost of a step. So assume that
        # the weight has not changed, and check that after the backward pass.
        assert self._messenger is not None
        if last and len(set(self._counts)) == 1:
            self._posted = self._messenger.post("the forward pass", mine)
        else:  # The other ranks' steps may need this one for a collective.
            self._posted = self._gather(trainer, "the forward pass", mine).copy
        self._any_loss = True
        return self._means[1]

    def _mean_weight(self, trainer: tb.Trainer, ranks: Sequence[tuple[float, str | None]]) -> float:
        weights, reasons = zip(*ranks, strict=True)
        skip_if_any(trainer, reasons)
        self._means = [self._means[1], sum(weights) / len(weights)]  # Gradients are averaged too.
        return self._means[1]

    @tb.hookimpl(wrapper=True)
    def backward(self, trainer: tb.Trainer) -> Wrapper:
        self._sees_backward = True
        try:
            with self._reducer.backward() if self._reducer else contextlib.nullcontext():
                return (yield)
        except RuntimeError as error:
            # If a rank has stalled, the message that it never sent can say which.
            if self._posted is not None and timed_out(error):
                with noting_step(trainer.progress.step):
                    self._posted()
            raise

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def window_loss(
        self, trainer: tb.Trainer, loss: Tensor | None, optimizers: Sequence[Optimizer]
    ) -> Tensor | None:
        """End the closure. A rank that made no last backward pass joins the other ranks' now."""
        armed, self._armed, self._backward_follows = self._armed, False, False
        if self._reducer is not None and self._any_loss and not armed:
            self._meet_if_uneven(trainer, "the last backward pass")
            trainer.hook.backward(self._reducer.stand_in(), None, trainer.progress.batch_idx, {})
        posted, self._posted, assumed = self._posted, None, self._means[1]
        if posted is not None:
            with noting_step(trainer.progress.step):
                mean = self._mean_weight(trainer, posted())
            if not mean:
                trainer.updates.skip("no batch of the window gave a loss", keep_buffers=True)
            elif mean != assumed:
                trainer.hook.rescale_gradients(optimizers, assumed / mean)
        return loss if self._local else super().window_loss(trainer, loss, optimizers)

    def teardown(self, error: BaseException | None) -> None:
        super().teardown(error)
        self._reducer, self._armed, self._backward_follows = None, False, False
        self._posted, self._to_join = None, []
        if error is not None and "incompatible with .grad()" in str(error):
            error.add_note("trainbus: after `all_gather`, checkpoint with use_reentrant=False.")
        if error is not None and "ready only once" in str(error):
            error.add_note(
                "trainbus: this loss runs a backward pass of its own, which earlier ones did not. "
                "For activation checkpointing, pass use_reentrant=False."
            )

    def _update_reduction(self, trainer: tb.Trainer) -> None:
        """Have the reduction cover the parameters that train now; some may have been unfrozen."""
        training = [p for p in inspection.parameters_of(trainer.optimizers) if p.requires_grad]
        covered = () if self._reducer is None else self._reducer.parameters
        if len(covered) != len(training) or not all(map(operator.is_, covered, training)):
            self._reducer = None  # The old reduction's hooks must be removed first.
            if training:
                self._reducer = _reduction.Reducer(training, self.options, self.comm_hook)

    def _average_newly_unfrozen(self, trainer: tb.Trainer) -> None:
        """Average by hand what was unfrozen inside this window, after the reduction was set up."""
        covered = set(() if self._reducer is None else self._reducer.parameters)
        held = inspection.parameters_of(trainer.optimizers)
        if late := [p for p in held if p.requires_grad and p not in covered]:
            usages = self._gather(trainer, "newly unfrozen parameters", _reduction.usage(late))
            self._average(late, usages)

    def _average(self, parameters: Sequence[Tensor], usages: Sequence[tuple[int, int]]) -> None:
        assert self._messenger is not None
        _reduction.average(parameters, usages, self._messenger.channel.group)


def _may_rescale(trainer: tb.Trainer) -> bool:
    """Return whether a wrong divisor can be corrected after the backward pass, unnoticed."""
    return (
        not inspection.user_controls_gradients(trainer)
        and not trainer.listeners("after_backward")
        and all(map(inspection.evaluates_once, trainer.optimizers))
    )
