"""The `lockstep` plugin: ranks for engines in which every pass is a collective."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus import inspection, options
from trainbus_distributed import _local_updates
from trainbus_distributed._messenger import Place
from trainbus_distributed._module_calls import ModuleCalls
from trainbus_distributed._stand_ins import CANDIDATES, StandIn
from trainbus_distributed._strategy import STEP_HOOKS, Strategy, Wrapper, skip_if_any, timed_out

_OWN_RESULT = "trainbus_distributed: the result of a step that a stand-in has followed"
_STEPS = {
    "train": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}
_SAME_MODULES = (
    "Parameters or gradients are sharded, so every rank must call the same modules in the same "
    "order. Make the choice on rank 0 and `trainer.broadcast` it, or use DDP or ZeRO."
)


class Lockstep(Strategy):
    """Joins the ranks, shares out the data, and has all make the same passes. It moves no gradient.

    A rank with no batch, or whose step gave no loss, runs an earlier batch with the weight 0.
    A plugin for a sharding engine lists this one in its `companions`, and calls `watch`.

    Args:
        processes: How many ranks to launch from this script. None joins those that torchrun or
            SLURM started, or a process group that exists.
        timeout: The seconds that a rank waits for the others.
        shard: Whether to share out data that all ranks have. If not, each rank keeps its own.
        name: The plugin's name in errors and checkpoints.
    """

    after = ("trait:compiles",)

    def __init__(
        self,
        processes: int | None = None,
        *,
        timeout: float = 1800.0,
        shard: bool = True,
        name: str = "lockstep",
    ) -> None:
        super().__init__(processes, timeout, shard)
        self.name = options.text().check(name, "name", of=type(self).__name__)

    def _reset(self) -> None:
        super()._reset()
        self.last_pass: bool = False
        """It is true if the coming backward pass is the window's last."""
        self._calls: ModuleCalls | None = None
        self._passes: int = 0
        self._to_count: bool = False  # It is true until the ranks know how each window was cut.
        self._training: StandIn = StandIn()
        self._evaluation: StandIn = StandIn()
        self._step_arguments: Sequence[object] = ()  # These follow `batch` and `batch_idx`.
        self._entered: bool = False  # It is true once a step has run in this pass.
        self._inside_step: bool = False  # It is true while a stand-in runs inside a step.
        self._spare_loss: Tensor | None = None

    def watch(self, trainer: tb.Trainer, units: Collection[nn.Module]) -> None:
        """Compare the ranks' module calls in this run. `units` fetch parameters when called.

        If the model itself is a unit, every step fetches. With no units, ranks evaluate alone.
        """

        def announce(name: str, implied: bool) -> None:
            # gloo aborts the process if sizes differ, and NCCL lets the comparison come first.
            if (trainer.device.type == "cpu" and not implied) or _may_be_left(trainer):
                self._gather(trainer, f"the module {name!r}")

        if self._calls is not None:
            self._calls.close()
        self._calls = ModuleCalls(trainer.model, set(units), announce)

    def _owns_default_group(self) -> bool:
        return False  # The engine may fetch parameters through it.

    def _place(self, trainer: tb.Trainer, hook: str | None) -> Place | None:
        """Where stand-ins keep the steps together, all ranks are at one place, and none is away."""
        together = trainer.stage == "train" or (self._calls is not None and self._calls.fetches)
        return () if together and hook in STEP_HOOKS else super()._place(trainer, hook)

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        _local_updates.refuse(trainer, f"under {self.name!r} no rank holds a whole gradient")
        super().prepare_model(trainer, model)
        if trainer.stage == "train" and not inspection.is_automatic(model):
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
        super().teardown(error)
        if self._calls is not None:
            self._calls.close()
        self._calls, self._training, self._evaluation = None, StandIn(), StandIn()
        self._entered, self._spare_loss, self.last_pass = False, None, False
        if error is not None and timed_out(error):
            error.add_note(
                f"trainbus: the ranks may have called different modules. {_SAME_MODULES}"
            )

    def wrap_step(
        self, trainer: tb.Trainer, step: Callable[..., Any], name: str
    ) -> Callable[..., Any]:
        """Follow a step that called no module with a stand-in: the other ranks wait in theirs.

        This must happen inside the engine's own wrapper, which may have begun to fetch parameters.
        """

        def step_or_stand_in(*arguments: Any) -> Any:
            if self._inside_step or (calls := self._calls) is None:
                return step(*arguments)
            self._entered = True
            calls.step_begins()
            try:
                result = step(*arguments)
            except tb.SkipUpdate as request:
                if name != "training_step":
                    raise
                if not self._standing_in:
                    trainer.updates.skip(request)
                result = {"loss": None}
            if calls.order:
                return result
            result = _with_weight_on_host(result)
            if _loss_in(result) is not None if name == "training_step" else not calls.has_units:
                return result
            calls.take()
            self._inside_step = True
            try:
                return {_OWN_RESULT: result, "stand-in": self._stand_in(trainer)}
            finally:
                self._inside_step = False

        return step_or_stand_in

    def _stand_in(self, trainer: tb.Trainer) -> object:
        assert self._calls is not None
        calls, training = self._calls, trainer.stage == "train"

        def ran(result: object) -> bool:
            if not self._inside_step:
                return True  # `wrap_step` has already tried the other batches.
            return bool(calls.order) or (training and _loss_in(result) is not None)

        outer, self._standing_in = self._standing_in, True
        try:
            stand_in = self._training if training else self._evaluation
            return stand_in.run(trainer, _STEPS[trainer.stage or ""], self._step_arguments, ran)
        finally:
            self._standing_in = outer

    # These methods give every rank the same training passes.

    @tb.provides
    def should_run_window(self, trainer: tb.Trainer, batches: Sequence[Any]) -> bool:
        runs = super().should_run_window(trainer, batches)
        if runs:
            gather = functools.partial(self._gather, trainer, "a batch to borrow")
            self._training.borrow(gather, batches, self._counts, trainer.progress.batch_idx)
        self._passes, self._to_count = 0, trainer.provider("cut_window") is not None
        return runs

    @tb.hookimpl(wrapper=True)
    def training_step(
        self, trainer: tb.Trainer, batch_idx: int, batch: Any, optimizer_idx: int | None
    ) -> Wrapper:
        entry = self._training.entry(batch, batch_idx)
        self._step_arguments = [optimizer_idx]
        if not self._standing_in and self._messenger is not None and trainer.window is not None:
            self._messenger.latest = (trainer.window.evaluating,)
        if not self._inside_step:
            self._meet_if_uneven(trainer, "the start of the step")
        with self._recording():
            result = yield
        if not self._inside_step:
            self._compare_before_waiting(trainer)
        result = _with_weight_on_host(result)
        if isinstance(result, dict) and _OWN_RESULT in result:
            self._spare_loss = _loss_in(result["stand-in"])
            return result[_OWN_RESULT]
        if _loss_in(result) is not None and not (self._training.settled and _weightless(result)):
            self._training.keep(entry)
        return self._weighted(trainer, result, batch_idx)

    @tb.hookimpl(specname="backward", wrapper=True, tryfirst=True)
    def begin_backward_together(self, trainer: tb.Trainer) -> Wrapper:
        self._meet_if_uneven(trainer, "the backward pass")
        return (yield)

    def _compare_before_waiting(self, trainer: tb.Trainer) -> None:
        """If the ranks have fetched different units, a read from the device would never return."""
        if trainer.device.type != "cpu" and self._calls is not None and self._calls.has_units:
            mine = zlib.crc32("\n".join(self._calls.order).encode())
            if len(set(self._gather(trainer, "the step's modules", mine)) - {0}) > 1:
                raise _different_modules_error()

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def window_passes(self, trainer: tb.Trainer) -> int:
        if self._to_count and trainer.window is not None:
            self._to_count = False
            self._counts = self._gather(trainer, "the window's passes", len(trainer.window.batches))
        return max(self._counts)

    @tb.hookimpl(wrapper=True)
    def train_batch(self, trainer: tb.Trainer) -> Wrapper:
        self.window_passes(trainer)  # The ranks count their passes before any begins.
        return (yield)

    train_empty_window = train_batch

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def align_pass(
        self, trainer: tb.Trainer, loss: Tensor | None, weight: float, optimizer_idx: int | None
    ) -> tuple[Tensor | None, float]:
        self._step_arguments = [optimizer_idx]
        if loss is None or not (weight or loss.isfinite()):
            loss = self._spare_loss if self._entered else self._stand_in_loss(trainer)
        weights, losses = self._compare(trainer, weight, loss)
        for _ in range(1 if self._training.settled else CANDIDATES):
            if all(losses):
                break
            # A step returned no loss after its forward pass. A second pass needs every rank.
            spare = self._stand_in_loss(trainer)
            loss = spare if loss is None else loss
            losses = self._compare(trainer, weight, loss)[1]
            self._training.try_another()
        if any(losses) and not all(losses):
            raise tb.ConfigurationError(
                f"`training_step` gave no loss on rank {losses.index(False)}, not even for an "
                f"earlier batch, but under {self.name!r} every rank must make each backward pass. "
                'To skip a batch, return {"loss": loss, "loss_weight": 0} with a finite loss.'
            )
        self._training.settled |= all(losses)
        self._passes += 1
        self.last_pass = self._passes % max(self._counts) == 0
        return loss, sum(weights) / len(weights)  # The engines average over the ranks.

    def sync_gradients(
        self, trainer: tb.Trainer, optimizer: Optimizer, optimizers: Sequence[Optimizer]
    ) -> None:
        if optimizer is optimizers[0]:
            self._agree_after_backward(trainer)

    def window_end(self, trainer: tb.Trainer, model: nn.Module, applied: bool) -> None:
        super().window_end(trainer, model, applied)
        self._training.review(applied)

    def _stand_in_loss(self, trainer: tb.Trainer) -> Tensor | None:
        loss = _loss_in(self._stand_in(trainer))
        return self._spare_loss if loss is None else loss

    def _compare(
        self, trainer: tb.Trainer, weight: float, loss: Tensor | None
    ) -> tuple[Sequence[float], Sequence[bool]]:
        """Return each rank's weight and whether it has a loss, if all called the same modules."""
        assert self._calls is not None
        own = self._calls
        mine = weight, loss is not None, trainer.updates.skipping, own.take(), own.reached(loss)
        weights, losses, reasons, calls, reached = zip(
            *self._gather(trainer, "the forward pass", mine), strict=True
        )
        self._entered, self._spare_loss = False, None
        skip_if_any(trainer, reasons)
        if len(set(calls) - (set() if all(losses) else {0})) > 1:
            raise _different_modules_error()
        if all(losses) and len(set(reached)) > 1:
            raise tb.ConfigurationError(
                f"The ranks' losses depend on different parameters or collectives, and "
                f"{self.name!r} would mix up their gradients. Keep each term in a finite loss on "
                "every rank, times 0 if need be, or use DDP or ZeRO."
            )
        return weights, losses

    # These methods give every rank the same evaluation steps.

    def _begin_eval_batch(self, trainer: tb.Trainer, batch: Any, batch_idx: int) -> None:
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
        entry = self._evaluation.entry(batch, batch_idx)
        self._step_arguments = [loader_idx, loader_name]
        if self._calls and self._calls.fetches and not self._inside_step and _may_be_left(trainer):
            self._gather(trainer, "the start of the evaluation step")
        with self._recording():
            result = yield
        if isinstance(result, dict) and _OWN_RESULT in result:
            result = result[_OWN_RESULT]
        elif self._calls is not None and (self._calls.order or not self._calls.has_units):
            self._evaluation.keep(entry)
        if not self._inside_step:
            self._finish_batch(trainer)
        return result

    test_step = predict_step = validation_step

    def eval_loader_end(
        self, trainer: tb.Trainer, loader_idx: int, loader_name: str | None
    ) -> None:
        while self._any_batch(trainer, [], 0):
            self._step_arguments = [loader_idx, loader_name]
            self._stand_in(trainer)
        self._evaluation = StandIn()

    def _any_batch(self, trainer: tb.Trainer, batches: Sequence[Any], batch_idx: int) -> bool:
        if self._calls is None or not self._calls.fetches:
            return False
        ranks = self._gather(trainer, "the next evaluation batch", (len(batches), batch_idx))
        counts, indices = zip(*ranks, strict=True)
        if any(counts):
            gather = functools.partial(self._gather, trainer, "a batch to borrow")
            self._evaluation.borrow(gather, batches, counts, max(indices))
        return any(counts)

    def _finish_batch(self, trainer: tb.Trainer) -> None:
        self._entered = False
        if (calls := self._calls) is None:
            return
        calls.used.clear()
        checksum = calls.take()
        if calls.fetches:
            if len(set(self._gather(trainer, "the evaluation step", checksum))) > 1:
                raise _different_modules_error()
            self._evaluation.settled |= bool(checksum) or not calls.has_units

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        if (calls := self._calls) is None:
            yield
            return
        outer, calls.recording = calls.recording, True
        try:
            yield
        finally:
            calls.recording = outer


def _may_be_left(trainer: tb.Trainer) -> bool:
    """Return whether a rank that fails now has the run saved, so no other may wait in a fetch."""
    return trainer.stage == "validate" and trainer.run_state.defers_failures


def _with_weight_on_host(result: object) -> object:
    """Fetch a loss weight from the device once. The ranks compare weights before every pass."""
    weight = result.get("loss_weight") if isinstance(result, Mapping) else None
    if isinstance(result, Mapping) and isinstance(weight, Tensor) and not weight.is_cpu:
        return {**result, "loss_weight": weight.detach().cpu()}
    return result


def _weightless(result: object) -> bool:
    return isinstance(result, Mapping) and not result.get("loss_weight", 1)


def _loss_in(result: object) -> Tensor | None:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        return None
    # A mean over no tokens is NaN, and so is its gradient times 0.
    return None if _weightless(result) and not loss.isfinite().all() else loss


def _different_modules_error() -> tb.ConfigurationError:
    return tb.ConfigurationError(f"The ranks called different modules. {_SAME_MODULES}")
