"""What every strategy does: join the ranks, share out the data, and agree on what happens next."""

import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import trainbus as tb
from trainbus_distributed import _group, _sharding
from trainbus_distributed._agreement import Agreement
from trainbus_distributed._streams import Streams

Wrapper = Generator[None, Any, Any]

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
    skips_alike = True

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
        self._agreement: Agreement | None = None
        self._train: tuple[object, Any] | None = None  # a loader, and this rank's share of it
        self._shard: _sharding.Shard | None = None
        self._streams: Streams = Streams()
        self._manual: bool = False
        self._even: bool = True  # whether all ranks have as many batches in this window
        self._backward_follows: bool = False
        self._weighed: bool = False  # whether any rank has a loss in this window

    @tb.provides
    def join_ranks(self, trainer: tb.Trainer) -> None:
        channel, trainer.device = _group.join(self.processes, trainer.device, self.timeout)
        trainer.rank, trainer.world_size = channel.rank, channel.size
        self._agreement = Agreement(channel)

    def _gather(self, trainer: tb.Trainer, purpose: str, value: Any = None) -> list[Any]:
        if self._agreement is None:
            trainer.hook.join_ranks()
        assert self._agreement is not None
        try:
            return self._agreement.gather(purpose, value)
        except (TimeoutError, ConnectionError) as error:
            error.add_note(f"trainbus: that was at step {trainer.progress.step}")
            raise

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
        counts = self._gather(trainer, "the next window's batches", len(batches))
        self._even = len(set(counts)) == 1
        if self._manual and not self._even:
            raise _uneven(counts)
        return any(counts)

    @tb.provides
    def should_stop(self, requested: bool) -> bool:
        return self._agreement is not None and self._agreement.should_stop(requested)

    @tb.hookimpl(wrapper=True)
    def training_step(self, batch_idx: int) -> Wrapper:
        """Weigh the uneven parts of an epoch's last batch, unless the step gives its own weight."""
        result = yield
        if self._manual or (weight := self._weight(batch_idx)) == 1:
            return result
        if isinstance(result, Tensor):
            return {"loss": result, "loss_weight": weight}
        return {"loss_weight": weight, **result} if isinstance(result, Mapping) else result

    def _weight(self, batch_idx: int) -> float:
        return 1.0 if self._shard is None else self._shard.weight(batch_idx)

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def window_weight(self, trainer: tb.Trainer, total: float, last: float) -> float:
        mine = total, trainer.updates.skipping
        weights, reasons = zip(*self._gather(trainer, "the forward pass", mine), strict=True)
        skip_if_any(trainer, reasons)
        self._backward_follows, self._weighed = last > 0, any(weights)
        return float(sum(weights) / len(weights))  # the gradients will be averaged

    @tb.provides
    @tb.hookimpl(optionalhook=True)
    def window_loss(
        self, trainer: tb.Trainer, loss: Tensor | None, optimizers: Sequence[Optimizer]
    ) -> Tensor | None:
        return self._mean_loss(trainer, loss) if _may_read_loss(optimizers[0]) else loss

    @tb.hookimpl(wrapper=True)
    def manual_closure(self, trainer: tb.Trainer) -> Wrapper:
        loss = yield
        if not any(map(_may_read_loss, trainer.optimizers)):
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
        if _may_skip_alone(trainer, _BACKWARD_HOOKS):
            skip_if_any(
                trainer, self._gather(trainer, "the backward pass", trainer.updates.skipping)
            )

    @tb.provides
    def should_skip(self, trainer: tb.Trainer, requested: bool) -> bool:
        if _may_skip_alone(trainer, _GRADIENT_HOOKS):
            return any(self._gather(trainer, "the gradient hooks", requested))
        return requested


def skip_if_any(trainer: tb.Trainer, reasons: Iterable[str | None]) -> None:
    for reason in reasons:
        if reason is not None:
            trainer.updates.skip(reason)


def _may_skip_alone(trainer: tb.Trainer, hooks: Sequence[str]) -> bool:
    """Whether code runs in these hooks that might raise `SkipUpdate` on only some ranks."""
    plugins = trainer.plugins
    return any(
        link is not None
        and link.plugin != "core"
        and not getattr(plugins.get(link.plugin), "skips_alike", False)
        for hook in hooks
        for link in (trainer.provider(hook), *trainer.listeners(hook))
    )


def _may_read_loss(optimizer: Optimizer) -> bool:
    torchs = type(optimizer).__module__.startswith("torch.")
    return not torchs or isinstance(optimizer, torch.optim.LBFGS)


def _uneven(counts: Sequence[int | None]) -> tb.ConfigurationError:
    return tb.ConfigurationError(
        f"Under manual optimization all ranks must have as many batches, but they have "
        f"{list(counts)}. Even them out, for a DataLoader with drop_last=True, or use automatic "
        "optimization."
    )
