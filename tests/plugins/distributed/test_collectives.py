"""Collectives inside a step: their gradients, and ranks that have no batch."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.retrieval import RetrievalMRR

import trainbus as tb
from plugins.distributed.sharded import (
    FULLY,
    STAGES,
    ZERO,
    Kind,
    Model,
    adamw,
    each,
    refusal,
    split,
    whole,
)
from support import Scalar
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP
from trainbus_precision import Precision
from trainbus_speed import Compile


class Plain(Kind):
    def __call__(self, **options):
        return DDP(timeout=30, **options)


PLAIN = Plain("ddp")


class Towers(tb.Module):
    """Two encoders with a learned temperature. `form` says which rank computes which rows' loss."""

    def __init__(self, form="all", dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = nn.Linear(4, 3), nn.Linear(4, 3)
        self.scale, self.form = nn.Parameter(torch.ones(1)), form
        self.to(dtype)

    def losses(self, a, b, first=0):
        targets = first + torch.arange(len(a))
        return F.cross_entropy(a @ b.T * self.scale, targets, reduction="none")

    def whole_loss(self, batch):
        a, b = self.left(batch[0]), self.right(batch[1])
        return self.losses(a - a.mean(0) if self.form == "chained" else a, b).mean()

    def training_step(self, batch):
        trainer, a, b = self.trainer, self.left(batch[0]), self.right(batch[1])
        if self.form == "chained":
            a = a - trainer.reduce(a.sum(0), "sum") / trainer.reduce(len(a), "sum")
        lefts, rights = zip(*trainer.all_gather((a, b)), strict=True)
        if self.form == "own":
            first = sum(map(len, rights[: trainer.rank]))
            loss = self.losses(a, torch.cat(rights), first).sum() / max(1, len(a))
            return {"loss": loss, "loss_weight": len(a)}
        loss = self.losses(torch.cat(lefts), torch.cat(rights)).mean()
        return None if self.form == "first" and trainer.rank else loss

    def configure_optimizers(self):
        return adamw(self.parameters())


def pairs(count, dtype=torch.float64):
    values = torch.randn(2, count, 4, generator=torch.Generator().manual_seed(1), dtype=dtype)
    return TensorDataset(*values)


def one_process(model, windows):
    """A window is a list of batches, which count by their rows."""
    optimizer = model.configure_optimizers()
    for window in windows:
        optimizer.zero_grad()
        rows = sum(len(batch[0]) for batch in window)
        sum(model.whole_loss(batch) * len(batch[0]) / rows for batch in window).backward()
        optimizer.step()
    return model


def windows_of(data, size, factor=1):
    batches = list(DataLoader(data, size))
    return [batches[at : at + factor] for at in range(0, len(batches), factor)]


@each(PLAIN, ZERO, FULLY, *STAGES[1:])
@pytest.mark.parametrize("form", ["all", "own", "chained"])
@pytest.mark.parametrize(("rows", "factor"), [(21, 1), (19, 1), (19, 2), (14, 2)])
def test_a_contrastive_loss_makes_one_processs_update(groups, kind, form, rows, factor):
    data, size = pairs(rows, kind.dtype), 3 if kind is PLAIN else 2

    def train(rank):
        model = Towers(form, kind.dtype)
        trainer = tb.Trainer([kind(), Accumulate(factor)], max_epochs=2)
        trainer.fit(model, DataLoader(data, 6 // size))
        return whole(model)

    expected = one_process(Towers(form, kind.dtype), windows_of(data, 6, factor) * 2)
    kind.assert_close(groups[size](train), expected)


@pytest.mark.parametrize("form", ["all", "own", "first"])
@pytest.mark.parametrize("sizes", [(3, 1), (4, 0), (0, 4)])
def test_shares_may_be_uneven_or_empty_and_one_rank_may_hold_the_loss(pair, form, sizes):
    data = pairs(4).tensors

    def train(rank):
        model, own = Towers(form), [part.split(sizes)[rank] for part in data]
        tb.Trainer([PLAIN()], max_epochs=1).fit(model, [own] * 4)
        return whole(model)

    PLAIN.assert_close(pair(train), one_process(Towers(), [[data]] * 4))


class ByHand(Towers):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class Cached(Towers):
    """It keeps only the embeddings' gradients, and runs the encoders again in the backward pass."""

    def training_step(self, batch):
        with torch.no_grad():
            own = self.left(batch[0]), self.right(batch[1])
        lefts, rights = zip(
            *self.trainer.all_gather([e.requires_grad_() for e in own]), strict=True
        )
        loss = self.losses(torch.cat(lefts), torch.cat(rights)).mean()
        *cached, scale = torch.autograd.grad(loss, [*own, self.scale])

        @torch.enable_grad()
        def replay(factor):
            self.scale.backward(scale * factor)
            for encoder, rows, gradients in zip(
                (self.left, self.right), batch, cached, strict=True
            ):
                for row, gradient in zip(rows, gradients, strict=True):
                    encoder(row).backward(gradient * factor)

        loss = loss.detach().requires_grad_()
        loss.register_hook(replay)
        return loss


class Reentrant(Towers):
    def training_step(self, batch):
        rows = [row.clone().requires_grad_() for row in batch[0]]
        a = torch.stack([checkpoint(self.left, row, use_reentrant=True) for row in rows])
        lefts, rights = zip(*self.trainer.all_gather((a, self.right(batch[1]))), strict=True)
        return self.losses(torch.cat(lefts), torch.cat(rights)).mean()


class CachedLater(Cached):
    def training_step(self, batch):
        kind = Cached if self.trainer.progress.step % 3 == 2 else Towers
        return kind.training_step(self, batch)


class Around(Towers):
    pass


@pytest.mark.parametrize("kind", [ByHand, Cached, Reentrant, CachedLater, Around, Compile])
def test_it_does_so_however_the_backward_pass_is_run(pair, kind):
    data = pairs(23 if kind is ByHand else 25 if kind is Reentrant else 27)

    def train(rank):
        model, plugins = Towers() if kind is Compile else kind(), [PLAIN()]
        plugins += [Compile(backend="aot_eager")] if kind is Compile else []
        plugins += [MicroBatch(1, around=model.left)] if kind is Around else []
        with warnings.catch_warnings(action="ignore" if kind is Compile else "error"):
            tb.Trainer(plugins, max_epochs=1).fit(model, DataLoader(data, 3))
        return whole(model)

    PLAIN.assert_close(pair(train), one_process(Towers(), windows_of(data, 6)))


class Reducing(Towers):
    """Its loss is a function of a sum over all rows, and it changes tensors in place."""

    def training_step(self, batch):
        total = self.trainer.reduce(own := self.left(batch[0]).sum(0), "sum")
        own.mul_(5)
        parts = self.trainer.all_gather(self.right(batch[1]))
        return (torch.cat([part.mul_(2) for part in parts]) * total * self.scale).square().mean()

    def whole_loss(self, batch):
        return (2 * self.right(batch[1]) * self.left(batch[0]).sum(0) * self.scale).square().mean()


class Queueing(Towers):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.ones(6, 4, dtype=torch.float64))

    def whole_loss(self, batch, gather=lambda rows: [rows]):
        loss = (self.left(batch[0]) @ self.right(self.queue).T * self.scale).square().mean()
        self.queue = torch.cat([*gather(batch[1]), self.queue])[:6]
        return loss

    def training_step(self, batch):
        return self.whole_loss(batch, self.trainer.all_gather)


@each(PLAIN, FULLY)
@pytest.mark.parametrize("model", [Reducing, Queueing])
def test_a_step_may_change_or_keep_what_it_gathers(pair, kind, model):
    def train(rank):
        tb.Trainer([kind()], max_epochs=2).fit(own := model(), DataLoader(pairs(9), 2))
        return whole(own)

    kind.assert_close(pair(train), one_process(model(), windows_of(pairs(9), 4) * 2))


def test_it_does_so_under_a_loss_scale(pair):
    data = pairs(7, torch.float32)

    def train(rank):
        model, plugins = Towers("own", torch.float32), [PLAIN(), Precision("fp16", init_scale=64)]
        tb.Trainer(plugins, max_epochs=1).fit(model, DataLoader(data, 2))
        return whole(model)

    expected = one_process(Towers(dtype=torch.float32), windows_of(data, 4))
    PLAIN.assert_close(pair(train), expected, 1e-3)


def test_a_gather_that_no_loss_uses_changes_no_bit(pair):
    def train(rank, looks):
        model, trainer = Towers(), tb.Trainer([PLAIN()], max_epochs=1)
        net = nn.ModuleList([model.left, model.right])

        @trainer.provide("training_step")
        def step(batch):
            loss = model.whole_loss(batch)
            return (looks and trainer.reduce(loss), loss)[1]

        trainer.fit(net, DataLoader(pairs(17), 3), optimizers=adamw(net.parameters()))
        return whole(net)

    torch.testing.assert_close(
        *pair(lambda r: [train(r, False), train(r, True)])[0], rtol=0, atol=0
    )


def test_outside_a_run_the_gradient_is_summed_over_the_ranks(ranks):
    def gather(rank):
        trainer, own = tb.Trainer([PLAIN()]), torch.ones(rank + 1, requires_grad=True)
        sent = trainer.broadcast(own * 10, 1).sum()
        (sent + (rank + 1) * torch.cat(trainer.all_gather(own)).sum()).backward()
        return own.grad.tolist(), type(trainer.broadcast(nn.Linear(1, 1)).weight)

    size = ranks.size
    sums = [size * (size + 1) / 2 + 10 * size * (rank == 1) for rank in range(size)]
    assert ranks(gather) == [([s] * (rank + 1), nn.Parameter) for rank, s in enumerate(sums)]


@each(PLAIN, FULLY)
@pytest.mark.parametrize("saving", [False, True])
def test_an_evaluation_step_gathers_what_there_is(pair, kind, saving, tmp_path):
    def evaluate(rank):
        model, seen = Towers(), []
        trainer = tb.Trainer([kind(), *[Checkpoint(tmp_path)] * saving], max_epochs=1)

        @trainer.provide("validation_step")
        def step(batch):
            model.left(torch.zeros(4, dtype=torch.float64))
            found = (
                torch.cat(trainer.all_gather(batch)).tolist(),
                trainer.all_gather(["x"] * len(batch)),
            )
            rows = trainer.reduce(len(batch), "sum")
            if not trainer.updates.replaying:
                seen.append((*found, rows))

        trainer.fit(model, DataLoader(pairs(4), 2), DataLoader(torch.arange(5), 2))
        return seen

    full = [0, 1, 2, 3], [["x", "x"]] * 2, 4
    assert pair(evaluate) == [[full, ([4], [["x"], []], 1)], [full]]


CALLS = {
    "no empty int": lambda trainer: trainer.all_gather(1),
    "source of a broadcast": lambda trainer: trainer.broadcast(1, 1),
    "torch's `allreduce` would wait": lambda trainer: dist.all_reduce(torch.ones(1)),
    "out of step": lambda trainer: trainer.rank or trainer.all_gather(torch.ones(1)),
}


@each(PLAIN, FULLY)
@pytest.mark.parametrize("cause", CALLS)
@pytest.mark.parametrize("hook", ["training_step", "validation_step"])
def test_a_collective_that_cannot_do_without_a_rank_fails_at_once(pair, kind, cause, hook):
    def run(rank):
        net, trainer = (
            nn.Linear(1, 1),
            tb.Trainer([kind(wrap=None) if kind is FULLY else kind()], max_epochs=1),
        )
        trainer.provide(hook)(lambda batch: (CALLS[cause](trainer), net(batch).sum())[1])
        trainer.provide("configure_optimizers")(lambda: adamw(net.parameters()))
        start = trainer.fit if hook == "training_step" else trainer.validate
        return refusal(start, net, DataLoader(torch.ones(3, 1)))

    assert all(cause in message for message in pair(run))


@each(PLAIN, FULLY)
@pytest.mark.parametrize("hook", ["batch_start", "before_backward", "after_backward", "batch_end"])
def test_a_listener_reduces_over_the_ranks_that_have_a_batch(pair, kind, hook):
    def train(rank):
        trainer, seen = tb.Trainer([kind()], max_epochs=1), []
        trainer.on(hook)(lambda: seen.append(trainer.reduce(rank + 1, "sum")))
        trainer.fit(Model(), split([1] * 7, torch.float64))
        return seen

    assert pair(train) == [[3, 3, 3, 1], [3, 3, 3]]


@pytest.mark.parametrize("rows", [24, 8])
def test_compute_covers_uneven_ranks_whoever_holds_the_metric(ranks, rows):
    scores = torch.rand(rows, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(scores, torch.arange(rows) % 4 == 0, torch.arange(rows) // 4)
    metrics = [RetrievalMRR(), torchmetrics.AUROC("binary"), torchmetrics.CatMetric()]

    def update(metrics, batch):
        for metric, count in zip(metrics, (3, 2, 1), strict=True):
            metric.update(*batch[:count])

    def evaluate(rank):
        model, trainer, own, found = Scalar(), tb.Trainer([PLAIN()]), copy.deepcopy(metrics), []
        model.held = own[0]
        trainer.provide("validation_step")(lambda batch: update(own, batch))
        trainer.on("evaluation_end")(lambda: found.extend(m.compute().sum() for m in own))
        with warnings.catch_warnings(action="ignore"):  # A rank with no batch computes too.
            trainer.validate(model, DataLoader(data, 8))
        return found

    results = ranks(evaluate)
    update(metrics, data.tensors)
    torch.testing.assert_close(results, [[m.compute().sum() for m in metrics]] * ranks.size)


def test_a_rank_with_no_batch_computes_again_in_the_next_validation(pair):
    def train(rank):
        model, trainer, seen = Scalar(), tb.Trainer([PLAIN()], max_epochs=2), []
        model.total = torchmetrics.SumMetric()

        @trainer.provide("validation_step")
        def step():
            model.total.update(trainer.progress.epoch + 1)
            trainer.log("total", model.total)

        trainer.on("evaluation_end")(lambda: seen.append(model.total.compute().item()))
        with warnings.catch_warnings(action="ignore"):
            trainer.fit(model, [[1.0], [2.0]], [0])
        return seen

    assert pair(train) == [[1, 2]] * 2


def test_compute_on_one_rank_alone_is_an_error_and_no_hang(pair):
    def evaluate(rank):
        trainer, total = tb.Trainer([PLAIN()]), torchmetrics.SumMetric()
        trainer.provide("validation_step")(lambda batch: total.update(batch))
        trainer.on("evaluation_end")(lambda: trainer.barrier() if rank else total.compute())
        return refusal(trainer.validate, Scalar(), [1.0, 2.0])

    assert all("out of step" in message for message in pair(evaluate))
