"""The base of every strategy. It joins the ranks, shares out the data, and keeps them in step."""

import contextlib
import copy
import functools
import itertools
import math
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus import inspection, options
from trainbus.loaders import fullness
from trainbus_distributed import (
    _data_shards,
    _launch,
    _local_updates,
    _process_group,
    _reduction,
    _replicas,
    _sharing,
    hookspecs,
)
from trainbus_distributed._collectives import (
    Collectives,
    Exchanges,
    before_torchs_collectives,
    noting_step,
)
from trainbus_distributed._gathered import Gathered
from trainbus_distributed._messenger import Messenger, Place
from trainbus_distributed._random_streams import RankStreams

Wrapper = Generator[None, Any, Any]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_BACKWARD_HOOKS = ("before_backward", "scale_loss", "backward", "after_backward")
STEP_HOOKS = frozenset(
    {"training_step", "loss_terms", "validation_step", "test_step", "predict_step"}
)
_AROUND_STEP_HOOKS = frozenset({
    "transform_batch", "batch_start", "before_backward", "after_backward", "batch_end",
    "eval_batch_start", "eval_batch_end",
})  # fmt: skip
_GRADIENT_HOOKS = (
    "sync_gradients", "prepare_gradients", "transform_gradients", "before_optimizer_step",
)  # fmt: skip


class Strategy:
    """Runs the ranks together. A subclass adds how their gradients are combined."""

    name: str
    hookspecs: object = hookspecs
    traits = tb.Traits(
        joins_ranks=True,
        order_free=True,
        skips_alike=True,
        state_optional=True,
        state_per_rank=True,
    )

    def __init__(self, processes: int | None, timeout: float, shard: bool) -> None:
        kind = type(self).__name__
        if processes is not None and not options.count(least=1).accepts(processes):
            raise tb.ConfigurationError(
                f"{kind}(processes={processes!r}): give a count, 1 or more."
            )
        if not options.number(above=0, below=math.inf).accepts(timeout):
            raise tb.ConfigurationError(f"{kind}(timeout={timeout!r}): give seconds, above 0.")
        self.processes: int | None = processes
        self.timeout: float = timeout
        self.shard: bool = options.flag().check(shard, "shard", of=kind)
        self._reset()

    def _reset(self) -> None:
        """Set everything that is not an option."""
        self._exchanges: Exchanges | None = None
        self._messenger: Messenger | None = None
        self._patches: contextlib.ExitStack = contextlib.ExitStack()
        self._standing_in: bool = False
        self._gathered: list[Gathered] | None = None  # A list keeps a step's collectives.
        self._model: nn.Module | None = None
        self._warned: bool = False
        self._train: _sharing.Share | None = None
        self._evaluated: list[_sharing.Share] = []
        self._fullness: dict[int, float] = {}  # It weighs this window's batches from a stream.
        self._shard: _data_shards.Shard | None = None
        self._streams: RankStreams = RankStreams()
        self._manual: bool = False
        self._counts: list[int] = []  # These are the ranks' numbers of batches in this window.
        self._common_batches: int = 0  # Any shorter window is equally long on every rank.

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._reset()  # noqa: SLF001
        return forked

    @tb.provides
    def expected_ranks(self) -> tuple[int, int]:
        return _process_group.expected(self.processes)

    @tb.provides
    def join_ranks(self, trainer: tb.Trainer) -> None:
        channel, trainer.device = _process_group.join(self.processes, trainer.device, self.timeout)
        trainer.rank, trainer.world_size = channel.rank, channel.size
        self._exchanges = Exchanges(channel)
        self._messenger = self._exchanges.messenger
        _launch.run_failed.clear()

    def teardown(self, error: BaseException | None) -> None:
        self._patches.close()
        self._evaluated.clear()
        if error is not None:
            _launch.run_failed.set()

    def _gather(self, trainer: tb.Trainer, purpose: str, value: Any = None) -> list[Any]:
        if self._messenger is None:
            trainer.hook.join_ranks()
        assert self._messenger is not None
        with noting_step(trainer.progress.step):
            return self._messenger.gather(purpose, value)

    # These methods keep the ranks' models alike.

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's buffers and extra state, which training lets drift from rank 0's."""
        if self._model is None or self._messenger is None or self._messenger.channel.rank == 0:
            return {"model": {}}
        return {"model": _replicas.drifting_state(self._model)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._model is not None and state["model"]:
            self._model.load_state_dict(state["model"], strict=False)

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        if trainer.world_size > 1 and self._owns_default_group():
            check = functools.partial(self._check_torchs_collective, trainer)
            self._patches.enter_context(before_torchs_collectives(check))
        _replicas.check_alike(trainer, model)
        if not (model is self._model and _local_updates.possible(trainer)):
            _reduction.broadcast_in_place(model.parameters())
        if model is not self._model:  # In a later run, each rank keeps its own buffers.
            _replicas.share_buffers(trainer, model)
        self._model = model
        if trainer.stage == "train" and trainer.rank == 0 < trainer.world_size - 1:
            wakes = not any(module.training for module in model.modules())  # `fit` will see to it.
            norms = (module for module in model.modules() if isinstance(module, _BATCH_NORMS))
            if not self._warned and any(
                wakes or m.training or not m.track_running_stats for m in norms
            ):
                warnings.warn(
                    "BatchNorm sees only its own rank's batch, so the result differs from one "
                    "process's. On CUDA, DDP(sync_batchnorm=True) takes statistics over all ranks.",
                    stacklevel=2,
                )
            self._warned = True

    def evaluation_context(
        self, trainer: tb.Trainer, model: nn.Module
    ) -> AbstractContextManager[None] | None:
        """Give this rank its own tensors back after `evaluation_start` has replaced them."""
        own = [*model.buffers(), *_local_updates.drifting(trainer, model)]
        return _replicas.kept(own) if trainer.rank else None

    def evaluation_start(self, trainer: tb.Trainer, model: nn.Module) -> None:
        """Evaluate one model, rank 0's. Any averaged weights are in place by now."""
        self._forget_batches()
        for share in self._evaluated:
            share.follow()
        for marks in zip(*trainer.all_gather([s.mark for s in self._evaluated]), strict=False):
            _sharing.check_marks(marks)
        _reduction.broadcast_in_place(_local_updates.drifting(trainer, model))
        _replicas.share_buffers(trainer, model)

    # These methods serve collectives, also when only some ranks have a batch.

    @tb.provides
    def rank_group(self, trainer: tb.Trainer, source: str | None) -> Collectives:
        if self._exchanges is None:
            trainer.hook.join_ranks()
        assert self._exchanges is not None
        place, keep = self._place(trainer, source), self._gathered
        return Collectives(trainer, self._exchanges, source, place, self._standing_in, keep)

    def _place(self, trainer: tb.Trainer, hook: str | None) -> Place | None:
        """Return the batch that a collective in this hook belongs to, if any."""
        window = trainer.window
        if self._messenger is None or not (hook in STEP_HOOKS or hook in _AROUND_STEP_HOOKS):
            return None
        return self._messenger.latest if window is None else (window.evaluating,)

    @tb.hookimpl(wrapper=True)
    def eval_batch_start(
        self, trainer: tb.Trainer, batch: Any, batch_idx: int, loader_idx: int
    ) -> Wrapper:
        assert self._messenger is not None
        self._messenger.latest = loader_idx, batch_idx
        results = yield
        self._begin_eval_batch(trainer, batch, batch_idx)
        return results

    def _begin_eval_batch(self, trainer: tb.Trainer, batch: Any, batch_idx: int) -> None:
        """The listeners are done, and the step comes next."""

    def _meet_if_uneven(self, trainer: tb.Trainer, purpose: str) -> None:
        """Inside the engine, a rank with no batch could not serve a listener's collective."""
        if len(set(self._counts)) > 1:
            self._gather(trainer, purpose)

    def _forget_batches(self) -> None:
        assert self._messenger is not None
        assert self._exchanges is not None
        self._exchanges.went_without, self._messenger.latest = None, ()
        self._messenger.without_loss.clear()

    def _owns_default_group(self) -> bool:
        """Return whether a step's calls on torch's default group can only be the user's."""
        return True

    def _check_torchs_collective(self, trainer: tb.Trainer, name: str) -> None:
        assert self._exchanges is not None
        if self._exchanges.busy or self._place(trainer, trainer.current_hook) is None:
            return
        window = trainer.window
        if window is None or window.passes or len(set(self._counts)) > 1:
            self.rank_group(trainer, trainer.current_hook).require_all(name)

    @tb.provides
    def average_tensors(self, trainer: tb.Trainer, tensors: Iterable[Tensor]) -> None:
        _local_updates.average(trainer, tensors)

    # These methods share out the data.

    def prepare_loader(self, trainer: tb.Trainer, loader: Iterable[Any], stage: str) -> Any:
        if stage == "train" and self._train is not None and self._train.source is loader:
            self._train.follow()
            return self._train.loader  # Its random streams hold the next epoch's order.
        share = None
        if self.shard and hasattr(loader, "share_out"):  # It knows best how, as a `Mix` does.
            loader.share_out(trainer, functools.partial(_sharing.is_common, trainer, stage))
        elif self.shard:
            share = _sharing.share_of(trainer, loader, stage)
        if stage == "train":
            self._train = share
        elif share is not None:
            self._evaluated.append(share)
        return share and share.loader

    def fit_start(self, trainer: tb.Trainer, model: Any) -> None:
        self._manual = not inspection.is_automatic(model)
        self._shard = _data_shards.shard_of(trainer.loaders["train"][None])
        if self._manual:
            lengths = trainer.all_gather(trainer.batches("train"))
            if len(set(lengths) - {None}) > 1:
                raise _uneven_error(lengths)
        self._streams.separate(trainer)
        self._common_batches, self._fullness = 0, {}

    @tb.hookimpl(wrapper=True, trylast=True)  # The listeners go first, and other wrappers last.
    def epoch_start(self) -> Wrapper:
        results = yield
        if self._train is not None:
            self._train.follow()
        return results

    def evaluation_end(self, trainer: tb.Trainer, stage: str) -> None:
        if stage == "predict" and not trainer.is_fork:  # Each rank has drawn for its own rows.
            self._streams.synchronize(trainer)

    def fit_end(self, trainer: tb.Trainer) -> None:
        self._streams.synchronize(trainer)

    @tb.provides
    def gather_predictions(self, trainer: tb.Trainer, outputs: list[Any], loader: Any) -> list[Any]:
        ranks = self._gather(trainer, "the predictions", outputs)
        dealt = any(share.loader is loader and share.in_turn for share in self._evaluated)
        if not dealt and _data_shards.distributed_sampler(loader) is None:
            return list(itertools.chain(*ranks))
        return [rank[at] for at in range(max(map(len, ranks))) for rank in ranks if at < len(rank)]

    # These methods keep the ranks in the same window.

    @tb.provides
    def should_run_window(self, trainer: tb.Trainer, batches: Sequence[Any]) -> bool:
        self._forget_batches()
        share = self._train
        if share is not None and share.stream is not None and not self._manual:
            indexed = enumerate(batches, trainer.progress.batch_idx)
            self._fullness = {at: fullness(share.stream, batch, at) for at, batch in indexed}
        # A run that is saved when a rank's loader fails must hear of that before the window.
        hurries = self._may_start_without_waiting() and not trainer.run_state.defers_failures
        if hurries and 0 < len(batches) < self._common_batches:
            self._common_batches -= len(batches)
            self._counts = [len(batches)] * trainer.world_size
            # No rank waits for the answer. The message is sent because another rank may be asking
            # to stop, and the step may begin with a collective of its own.
            assert self._messenger is not None
            self._messenger.post("the next window's batches", None)
            return True
        loader, done = trainer.loaders["train"][None], trainer.progress.batch_idx + len(batches)
        left = (trainer.batches("train") or 0) - done if _data_shards.knows_length(loader) else 0
        mine = len(batches), left, share and share.mark
        ranks = self._gather(trainer, "the next window's batches", mine)
        counts, lefts, marks = zip(*ranks, strict=True)
        _sharing.check_marks(marks)
        self._counts, self._common_batches = list(counts), 0
        # Ranks with equally many batches left also run out together, if windows have one size.
        if len(set(counts)) == 1 and trainer.provider("window_full") is None:
            self._common_batches = min(lefts) + (len(set(lefts)) == 1)
        if self._manual and len(set(counts)) > 1:
            raise _uneven_error(counts)
        return any(counts)

    def window_end(self, trainer: tb.Trainer, model: nn.Module, applied: bool) -> None:  # noqa: ARG002
        """A step may keep what it has gathered, as MoCo's queue does, and some rank ran none."""
        self._meet_if_uneven(trainer, "the end of the window")  # `batch_end` may gather too.
        if self._exchanges is not None and (source := self._exchanges.went_without) is not None:
            _replicas.share_buffers(trainer, model, source)

    def after_rewind(self) -> None:
        self._common_batches = 0

    def _may_start_without_waiting(self) -> bool:
        """Return whether a window may begin before the ranks have heard from one another."""
        return False

    @tb.provides
    def should_stop(self, requested: bool) -> bool:
        return self._messenger is not None and self._messenger.should_stop(requested)

    def _weighted(self, trainer: tb.Trainer, result: object, batch_idx: int) -> object:
        """Weigh the uneven parts of an epoch's last batch, unless the step gives its own weight."""
        window = trainer.window
        first = batch_idx if window is None else window.first_batch_idx
        weight, usual = self._weight(batch_idx, alone=batch_idx == first), 1.0
        if window is not None and window.passes:
            shares = window.passes[window.evaluating].shares
            weight = sum(s * self._weight(first + at, alone=not at) for at, s in shares.items())
            usual = sum(shares.values())
        if self._manual or weight == usual:
            return result
        if isinstance(result, Tensor):
            return {"loss": result, "loss_weight": weight}
        return {"loss_weight": weight, **result} if isinstance(result, Mapping) else result

    def _weight(self, batch_idx: int, *, alone: bool = True) -> float:
        if self._shard is None:
            return self._fullness.get(batch_idx, 1.0)
        return self._shard.weight(batch_idx, alone=alone)

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def window_loss(
        self, trainer: tb.Trainer, loss: Tensor | None, optimizers: Sequence[Optimizer]
    ) -> Tensor | None:
        return loss if inspection.evaluates_once(optimizers[0]) else self._mean_loss(trainer, loss)

    @tb.hookimpl(wrapper=True)
    def manual_closure(self, trainer: tb.Trainer) -> Wrapper:
        loss = yield
        if all(map(inspection.evaluates_once, trainer.optimizers)):
            return loss
        weight = self._weight(trainer.progress.batch_idx)
        return self._mean_loss(trainer, None if loss is None else loss * weight)

    def _mean_loss(self, trainer: tb.Trainer, loss: Any) -> Tensor | None:
        """Return the ranks' mean loss. A line search on their own losses would drive them apart."""
        mine = None if loss is None else float(loss.detach() if isinstance(loss, Tensor) else loss)
        losses = [x for x in self._gather(trainer, "the closure's loss", mine) if x is not None]
        return (
            torch.tensor(sum(losses) / trainer.world_size, dtype=torch.float64) if losses else None
        )

    # These methods make all ranks skip an update if one does.

    def _agree_after_backward(self, trainer: tb.Trainer) -> None:
        if may_skip_alone(trainer, _BACKWARD_HOOKS):
            skip_if_any(
                trainer, self._gather(trainer, "the backward pass", trainer.updates.skipping)
            )

    @tb.provides
    def should_skip(self, trainer: tb.Trainer, requested: bool) -> bool:
        if may_skip_alone(trainer, _GRADIENT_HOOKS):
            return any(self._gather(trainer, "the gradient hooks", requested))
        return requested


def timed_out(error: BaseException) -> bool:
    """Recognize a time-out. gloo raises a plain RuntimeError, in one of two wordings."""
    words = ("imed out", "timeout caused pair closure")
    return isinstance(error, TimeoutError) or any(said in str(error) for said in words)


def skip_if_any(trainer: tb.Trainer, reasons: Iterable[str | None]) -> None:
    for reason in reasons:
        if reason is not None:
            trainer.updates.skip(reason)


def may_skip_alone(trainer: tb.Trainer, hooks: Sequence[str]) -> bool:
    """Return whether code in these hooks might raise `SkipUpdate` on only some ranks."""
    return any(
        implementation is not None and not implementation.traits.skips_alike
        for hook in hooks
        for implementation in (trainer.provider(hook), *trainer.listeners(hook))
    )


def _uneven_error(counts: Sequence[int | None]) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"Under manual optimization all ranks must have as many batches, but they have "
        f"{list(counts)}. Even them out, for a DataLoader with drop_last=True, or use automatic "
        "optimization."
    )
