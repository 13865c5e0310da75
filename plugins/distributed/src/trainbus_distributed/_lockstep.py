"""The `lockstep` plugin: ranks for engines in which every pass is a collective."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus_distributed._calls import Calls
from trainbus_distributed._stand_ins import StandIn
from trainbus_distributed._strategy import Strategy, Wrapper, skip_if_any

_STEPS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}
_SAME_MODULES = (
    "Parameters or gradients are sharded, so every rank must call the same modules in the same "
    "order. Make the choice on rank 0 and `trainer.broadcast` it, or use DDP or ZeRO."
)


class Lockstep(Strategy):
    """Joins the ranks, shares out the data, and has all make the same passes. It moves no gradient.

    A rank with no batch, or whose step gave no loss, runs an earlier batch with the weight 0.
    A plugin for a sharding engine lists this one in its `companions`, and calls `watch`.

    Args:
        processes: As for DDP, like `timeout` and `shard`.
        name: The name to go by in errors and checkpoints.
    """

    def __init__(
        self,
        processes: int | None = None,
        *,
        timeout: float = 1800.0,
        shard: bool = True,
        name: str = "lockstep",
    ) -> None:
        super().__init__(processes, timeout, shard)
        self.name = name

    def _reset(self) -> None:
        super()._reset()
        self.last_pass: bool = False
        """Whether the coming backward pass is the window's last."""
        self._calls: Calls | None = None
        self._passes: int = 0
        self._training: StandIn = StandIn()
        self._evaluation: StandIn = StandIn()

    def watch(self, trainer: tb.Trainer, units: Collection[nn.Module]) -> None:
        """For this run, compare the ranks' calls. `units` fetch parameters when they are called.

        If the model itself is one, each step does. If there are none, ranks evaluate by themselves.
        """

        def announce(name: str) -> None:
            # gloo aborts the process if sizes differ, and NCCL lets the comparison come first.
            if trainer.device.type == "cpu":
                self._gather(trainer, f"the module {name!r}")

        if self._calls is not None:
            self._calls.close()
        self._calls = Calls(trainer.model, set(units), announce)

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        super().prepare_model(trainer, model)
        if trainer.stage == "train" and not getattr(model, "automatic_optimization", True):
            raise tb.ConfigurationError(
                f"{self.name!r} needs automatic optimization, to give all ranks the same backward "
                "passes. Return the loss from `training_step`, or use DDP or ZeRO."
            )

    def fit_start(self, trainer: tb.Trainer, model: Any) -> None:
        if self._calls is None:
            raise tb.ConfigurationError(
                f"{self.name!r} combines no gradients, and no engine uses it. List FSDP or "
                "DeepSpeed in its place."
            )
        super().fit_start(trainer, model)
        for index, optimizer in enumerate(trainer.optimizers):
            if trainer.updates.needs_closure(index):
                raise tb.ConfigurationError(
                    f"{type(optimizer).__name__} needs the whole gradient on each rank, and under "
                    f"{self.name!r} it is sharded. Use DDP."
                )

    def teardown(self, error: BaseException | None) -> None:
        if self._calls is not None:
            self._calls.close()
        self._calls, self._training, self._evaluation = None, StandIn(), StandIn()
        timed_out = isinstance(error, RuntimeError) and "imed out" in str(error)
        if error is not None and (timed_out or isinstance(error, TimeoutError)):
            error.add_note(
                f"trainbus: the ranks may have called different modules. {_SAME_MODULES}"
            )

    # Training

    @tb.provides
    def should_run_window(self, trainer: tb.Trainer, batches: Sequence[Any]) -> bool:
        runs = super().should_run_window(trainer, batches)
        if runs:
            self._training.stock_up(trainer, batches, self._counts, trainer.progress.batch_idx)
        self._passes = 0
        return runs

    @tb.hookimpl(wrapper=True)
    def training_step(self, batch_idx: int, batch: Any) -> Wrapper:
        self._training.saw(batch, batch_idx)
        with self._recording():
            return (yield from super().training_step(batch_idx, batch))

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def window_passes(self) -> int:
        return max(self._counts)

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def align_pass(
        self, trainer: tb.Trainer, loss: Tensor | None, weight: float, optimizer_idx: int | None
    ) -> tuple[Tensor | None, float]:
        assert self._calls is not None
        if loss is not None and (weight or not self._training.settled):
            self._training.keep_latest()
        elif loss is None and not self._calls.order:  # the others may be waiting in a module
            self._calls.take()
            loss = self._stand_in_loss(trainer, optimizer_idx)
        weights, losses = self._compare(trainer, weight, loss)
        if not all(losses):
            # A step gave up after its forward pass, and can get another only if all make one.
            spare = self._stand_in_loss(trainer, optimizer_idx)
            loss = spare if loss is None else loss
            losses = self._compare(trainer, weight, loss)[1]
        if any(losses) and not all(losses):
            raise tb.ConfigurationError(
                f"`training_step` gave no loss on rank {losses.index(False)}, not even for an "
                f"earlier batch, but under {self.name!r} every rank must make each backward pass. "
                'To skip a batch, return {"loss": loss, "loss_weight": 0}.'
            )
        self._training.settled |= all(losses)
        self._passes += 1
        self.last_pass = self._passes % max(self._counts) == 0
        return loss, sum(weights) / len(weights)  # the engines average over the ranks

    def sync_gradients(
        self, trainer: tb.Trainer, optimizer: Optimizer, optimizers: Sequence[Optimizer]
    ) -> None:
        if optimizer is optimizers[0]:
            self._agree_after_backward(trainer)

    def _stand_in_loss(self, trainer: tb.Trainer, optimizer_idx: int | None) -> Tensor | None:
        def ran(result: object) -> bool:
            return _loss_in(result) is not None or bool(self._calls and self._calls.order)

        return _loss_in(self._training.run(trainer, "training_step", [optimizer_idx], ran))

    def _compare(
        self, trainer: tb.Trainer, weight: float, loss: Tensor | None
    ) -> tuple[Sequence[float], Sequence[bool]]:
        """Return each rank's weight and whether it has a loss, if all called the same modules."""
        assert self._calls is not None
        mine = weight, loss is not None, trainer.updates.skipping, self._calls.take()
        weights, losses, reasons, calls = zip(
            *self._gather(trainer, "the forward pass", mine), strict=True
        )
        skip_if_any(trainer, reasons)
        if len(set(calls) - (set() if all(losses) else {0})) > 1:
            raise _different_modules()
        return weights, losses

    # Evaluation

    def eval_batch_start(self, trainer: tb.Trainer, batch: Any, batch_idx: int) -> None:
        self._any_batch(trainer, [batch], batch_idx)

    @tb.hookimpl(wrapper=True)
    def validation_step(
        self,
        trainer: tb.Trainer,
        batch: Any,
        batch_idx: int,
        loader_idx: int,
        loader_name: str | None,
    ) -> Wrapper:
        self._evaluation.saw(batch, batch_idx)
        with self._recording():
            result = yield
        if not trainer.updates.replaying:
            self._finish_batch(trainer, [loader_idx, loader_name])
        return result

    test_step = predict_step = validation_step

    def eval_loader_end(
        self, trainer: tb.Trainer, loader_idx: int, loader_name: str | None
    ) -> None:
        while self._any_batch(trainer, [], 0):
            self._finish_batch(trainer, [loader_idx, loader_name], idle=True)
        self._evaluation = StandIn()

    def _any_batch(self, trainer: tb.Trainer, batches: Sequence[Any], batch_idx: int) -> bool:
        if self._calls is None or not self._calls.fetches:
            return False
        ranks = self._gather(trainer, "the next evaluation batch", (len(batches), batch_idx))
        counts, indices = zip(*ranks, strict=True)
        if any(counts):
            self._evaluation.stock_up(trainer, batches, counts, max(indices))
        return any(counts)

    def _finish_batch(
        self, trainer: tb.Trainer, loader: Sequence[object], *, idle: bool = False
    ) -> None:
        calls, stand_in = self._calls, self._evaluation
        if calls is None:
            return
        if calls.order or not (idle or calls.has_units):
            stand_in.keep_latest()
        else:
            step = _STEPS[trainer.stage or ""]
            stand_in.run(trainer, step, loader, lambda _: bool(calls.order) or not calls.has_units)
        calls.used.clear()
        checksum = calls.take()
        if calls.fetches:
            checksums = self._gather(trainer, "the evaluation step", checksum)
            if len(set(checksums)) > 1:
                raise _different_modules()
            stand_in.settled |= bool(checksum) or not calls.has_units

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        if self._calls is not None:
            self._calls.recording = True
        try:
            yield
        finally:
            if self._calls is not None:
                self._calls.recording = False


def _loss_in(result: object) -> Tensor | None:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    return loss if isinstance(loss, Tensor) and loss.requires_grad else None


def _different_modules() -> tb.ConfigurationError:
    return tb.ConfigurationError(f"The ranks called different modules. {_SAME_MODULES}")
