"""What every strategy does: join the ranks, share out the data, and agree on what happens next."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral, Real
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import trainbus as tb
from trainbus_distributed import _group, _launch, _reduction, _replicas, _sharding
from trainbus_distributed._agreement import Agreement
from trainbus_distributed._streams import Streams

Wrapper = Generator[None, Any, Any]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_BACKWARD_HOOKS = ("before_backward", "scale_loss", "backward", "after_backward")
_GRADIENT_HOOKS = (
    "sync_gradients",
    "prepare_gradients",
    "transform_gradients",
    "before_optimizer_step",
)


class Strategy:
    """A subclass adds how gradients are combined."""

    name: str
    skips_alike = state_optional = state_per_rank = True

    def __init__(self, processes: int | None, timeout: float, shard: bool) -> None:
        kind = type(self).__name__
        if processes is not None and (not isinstance(processes, Integral) or processes < 1):
            raise tb.ConfigurationError(
                f"{kind}(processes={processes!r}): give a count, 1 or more."
            )
        if not isinstance(timeout, Real) or not timeout > 0:
            raise tb.ConfigurationError(f"{kind}(timeout={timeout!r}): give seconds, above 0.")
        self.processes: int | None = processes
        self.timeout: float = timeout
        self.shard: bool = shard
        self._reset()

    def _reset(self) -> None:
        """Set everything that is not an option."""
        self._agreement: Agreement | None = None
        self._model: nn.Module | None = None
        self._said: bool = False
        self._train: tuple[object, Any] | None = None  # a loader, and this rank's share of it
        self._shard: _sharding.Shard | None = None
        self._streams: Streams = Streams()
        self._manual: bool = False
        self._counts: list[int] = []  # each rank's batches in this window
        self._assured: int = 0  # a window of fewer batches is as long on every rank

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._reset()  # noqa: SLF001
        return twin

    @tb.provides
    def join_ranks(self, trainer: tb.Trainer) -> None:
        channel, trainer.device = _group.join(self.processes, trainer.device, self.timeout)
        trainer.rank, trainer.world_size = channel.rank, channel.size
        self._agreement = Agreement(channel)
        _launch.cut_short.clear()

    def teardown(self, error: BaseException | None) -> None:
        if error is not None:
            _launch.cut_short.set()

    def _gather(self, trainer: tb.Trainer, purpose: str, value: Any = None) -> list[Any]:
        if self._agreement is None:
            trainer.hook.join_ranks()
        assert self._agreement is not None
        with at_step(trainer):
            return self._agreement.gather(purpose, value)

    # The model

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's buffers and extra state, which training lets drift from rank 0's."""
        if self._model is None or self._agreement is None or self._agreement.channel.rank == 0:
            return {"model": {}}
        return {"model": _replicas.drifting_state(self._model)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._model is not None and state["model"]:
            self._model.load_state_dict(state["model"], strict=False)

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        _replicas.check_alike(trainer, model)
        _reduction.copy_from_rank_zero(model.parameters())
        if model is not self._model:  # else each rank carries on with its own
            _replicas.share_buffers(trainer, model)
        self._model = model
        if trainer.stage == "train" and trainer.rank == 0 < trainer.world_size - 1:
            if not self._said and any(isinstance(m, _BATCH_NORMS) for m in model.modules()):
                warnings.warn(
                    "BatchNorm sees only its own rank's batch, so the result differs from one "
                    "process's. On CUDA, DDP(sync_batchnorm=True) takes statistics over all ranks.",
                    stacklevel=2,
                )
            self._said = True

    def evaluation_context(
        self, trainer: tb.Trainer, model: nn.Module
    ) -> AbstractContextManager[None] | None:
        """Give this rank its own buffers back after `evaluation_start` has replaced them."""
        return _replicas.buffers_kept(model) if trainer.rank else None

    def evaluation_start(self, trainer: tb.Trainer, model: nn.Module) -> None:
        """Evaluate one model, rank 0's. Any averaged weights are in place by now."""
        _replicas.share_buffers(trainer, model)

    # Collectives

    @tb.provides
    def ranks_barrier(self, trainer: tb.Trainer) -> None:
        self._gather(trainer, "a barrier")

    @tb.provides
    def ranks_all_gather(self, trainer: tb.Trainer, value: Any) -> list[Any]:
        return self._gather(trainer, "an all_gather", value)

    @tb.provides
    def ranks_broadcast(self, trainer: tb.Trainer, value: Any, source: int) -> Any:
        if self._agreement is None:
            trainer.hook.join_ranks()
        if source not in range(trainer.world_size):
            raise tb.ConfigurationError(f"There is no rank {source} among {trainer.world_size}.")
        sent = value if trainer.rank == source else None
        received = self._gather(trainer, f"a broadcast from rank {source}", sent)[source]
        return value if trainer.rank == source else received

    @tb.provides
    def ranks_reduce(self, trainer: tb.Trainer, value: Any, op: str) -> Any:
        is_tensor = isinstance(value, Tensor)
        values = self._gather(trainer, f"a {op} over ranks", value.detach() if is_tensor else value)
        if op in ("sum", "mean"):
            return sum(values) / len(values) if op == "mean" else sum(values)
        if is_tensor:
            return torch.stack(values).amin(0) if op == "min" else torch.stack(values).amax(0)
        return min(values) if op == "min" else max(values)

    # Data

    def prepare_loader(self, trainer: tb.Trainer, loader: Iterable[Any], stage: str) -> Any:
        if stage == "train" and self._train is not None and self._train[0] is loader:
            return self._train[1]  # with the random streams that the next epoch's order is in
        shardable = self.shard and _sharding.can_shard(loader)
        dataset: Any = getattr(loader, "dataset", None)
        size = len(dataset) if shardable and hasattr(dataset, "__len__") else shardable
        if len(set(sizes := trainer.all_gather(size))) > 1:
            trainer.notify(
                f"The ranks' {stage} data differ in length, {sizes}: each keeps its own."
            )
        elif shardable:
            share = _sharding.sharded(trainer, loader, training=stage == "train")
            self._train = (loader, share) if stage == "train" else self._train
            return share
        return None

    def fit_start(self, trainer: tb.Trainer, model: Any) -> None:
        self._manual = not getattr(model, "automatic_optimization", True)
        self._shard = _sharding.shard_of(trainer.loaders["train"][None])
        if self._manual:
            lengths = trainer.all_gather(trainer.batches("train"))
            if len(set(lengths) - {None}) > 1:
                raise _uneven(lengths)
        self._streams.part(trainer)
        self._assured = 0
        self.epoch_start(trainer)

    def fit_end(self, trainer: tb.Trainer) -> None:
        self._streams.join(trainer)

    def epoch_start(self, trainer: tb.Trainer) -> None:
        sampler = _sharding.distributed_sampler(trainer.loaders["train"][None])
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(trainer.progress.epoch)

    @tb.provides
    def gather_predictions(self, trainer: tb.Trainer, outputs: list[Any], loader: Any) -> list[Any]:
        ranks = self._gather(trainer, "the predictions", outputs)
        if _sharding.distributed_sampler(loader) is None:
            return list(itertools.chain(*ranks))
        return [rank[at] for at in range(max(map(len, ranks))) for rank in ranks if at < len(rank)]

    # Windows

    @tb.provides
    def should_run_window(self, trainer: tb.Trainer, batches: Sequence[Any]) -> bool:
        if 0 < len(batches) < self._assured and self._may_start_unasked():
            self._assured -= len(batches)
            self._counts = [len(batches)] * trainer.world_size
            # Nobody waits for the answer. It is sent for a rank that is asking to stop, since the
            # step may begin with a collective of its own.
            assert self._agreement is not None
            self._agreement.post("the next window's batches", None)
            return True
        loader, done = trainer.loaders["train"][None], trainer.progress.batch_idx + len(batches)
        left = (trainer.batches("train") or 0) - done if _sharding.knows_length(loader) else 0
        counts, lefts = zip(
            *self._gather(trainer, "the next window's batches", (len(batches), left)), strict=True
        )
        self._counts, self._assured = list(counts), 0
        if len(set(counts)) == 1:  # if as many are left on all, they also run out together
            self._assured = min(lefts) + (len(set(lefts)) == 1)
        if self._manual and len(set(counts)) > 1:
            raise _uneven(counts)
        return any(counts)

    def _may_start_unasked(self) -> bool:
        """Whether a window may begin before the ranks have heard from one another."""
        return False

    @tb.provides
    def should_stop(self, requested: bool) -> bool:
        return self._agreement is not None and self._agreement.should_stop(requested)

    def _weighted(self, result: object, batch_idx: int) -> object:
        """Weigh the uneven parts of an epoch's last batch, unless the step gives its own weight."""
        if self._manual or (weight := self._weight(batch_idx)) == 1:
            return result
        if isinstance(result, Tensor):
            return {"loss": result, "loss_weight": weight}
        return {"loss_weight": weight, **result} if isinstance(result, Mapping) else result

    def _weight(self, batch_idx: int) -> float:
        return 1.0 if self._shard is None else self._shard.weight(batch_idx)

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def window_loss(
        self, trainer: tb.Trainer, loss: Tensor | None, optimizers: Sequence[Optimizer]
    ) -> Tensor | None:
        return self._mean_loss(trainer, loss) if may_read_loss(optimizers[0]) else loss

    @tb.hookimpl(wrapper=True)
    def manual_closure(self, trainer: tb.Trainer) -> Wrapper:
        loss = yield
        if not any(map(may_read_loss, trainer.optimizers)):
            return loss
        weight = self._weight(trainer.progress.batch_idx)
        return self._mean_loss(trainer, None if loss is None else loss * weight)

    def _mean_loss(self, trainer: tb.Trainer, loss: Any) -> Tensor | None:
        """A line search must see one loss, or the ranks would take different steps."""
        mine = None if loss is None else float(loss.detach() if isinstance(loss, Tensor) else loss)
        losses = [x for x in self._gather(trainer, "the closure's loss", mine) if x is not None]
        return (
            torch.tensor(sum(losses) / trainer.world_size, dtype=torch.float64) if losses else None
        )

    # Skips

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


@contextlib.contextmanager
def at_step(trainer: tb.Trainer) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ConnectionError) as error:
        error.add_note(f"trainbus: that was at step {trainer.progress.step}")
        raise


def timed_out(error: BaseException) -> bool:
    """gloo reports a time-out as a plain RuntimeError, in words that depend on who saw it first."""
    words = ("imed out", "timeout caused pair closure")
    return isinstance(error, TimeoutError) or any(said in str(error) for said in words)


def skip_if_any(trainer: tb.Trainer, reasons: Iterable[str | None]) -> None:
    for reason in reasons:
        if reason is not None:
            trainer.updates.skip(reason)


def may_skip_alone(trainer: tb.Trainer, hooks: Sequence[str]) -> bool:
    """Whether code runs in these hooks that might raise `SkipUpdate` on only some ranks."""
    plugins = trainer.plugins
    return any(
        link is not None
        and link.plugin != "core"
        and not getattr(plugins.get(link.plugin), "skips_alike", False)
        for hook in hooks
        for link in (trainer.provider(hook), *trainer.listeners(hook))
    )


def may_read_loss(optimizer: Optimizer) -> bool:
    torchs = type(optimizer).__module__.startswith("torch.")
    return not torchs or isinstance(optimizer, torch.optim.LBFGS)


def _uneven(counts: Sequence[int | None]) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"Under manual optimization all ranks must have as many batches, but they have "
        f"{list(counts)}. Even them out, for a DataLoader with drop_last=True, or use automatic "
        "optimization."
    )
