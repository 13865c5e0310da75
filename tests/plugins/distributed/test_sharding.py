"""The table in the manual's page on sharding: each feature under each strategy."""

import functools
import itertools
import math
import warnings

import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from plugins.distributed.sharded import (
    FULLY,
    STAGES,
    ZERO,
    Model,
    adamw,
    each,
    joined,
    plain,
    refusal,
    rows,
    split,
    whole,
)
from support import Killed
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_lrfind import AutoLR, lr_find
from trainbus_optim import ClipGradients, SkipNonFinite, WeightAverage
from trainbus_precision import Precision

ALL = each(ZERO, FULLY, *STAGES)


def fit(kind, model, data, *plugins, epochs=1):
    trainer = tb.Trainer([kind(), *plugins], max_epochs=epochs)
    trainer.fit(model, data)
    return whole(model)


@ALL
def test_the_weights_are_one_processs_with_groups_and_a_scheduler(pair, kind):
    def configure(parameters):
        first, *others = parameters
        optimizer = adamw([{"params": others}, {"params": [first], "lr": 0.2}])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train(rank):
        model = Model(kind.dtype, configure)
        if rank:  # rank 0's weights are the ones that count
            nn.init.normal_(model.head.weight)
        return fit(kind, model, DataLoader(rows(25, kind.dtype), 4, shuffle=True), epochs=2)

    model = Model(kind.dtype)
    (optimizer,), (entry,) = configure(model.parameters())
    model._configure = lambda _: optimizer  # noqa: SLF001
    data = itertools.chain(*[DataLoader(rows(25, kind.dtype), 8, shuffle=True)] * 2)
    kind.assert_close(pair(train), plain(model, data, after_step=entry["scheduler"].step))


class Weighted(Model):
    def training_step(self, batch):
        return {"loss": self.loss(batch), "loss_weight": len(batch[0])}


@ALL
@pytest.mark.parametrize("clip", [None, 0.05])
@pytest.mark.parametrize(
    "shares",
    [([1, 6, 2, 3, 1], [4, 1, 9, 2, 5]), ([2, 7, 1, 4, 3, 3, 2], [5, 1]), ([], [3, 1, 8, 2])],
    ids=["short last window", "uneven", "none"],
)
def test_weighted_windows_equal_the_large_batch(pair, kind, shares, clip):
    batches = split([*shares[0], *shares[1]], kind.dtype)
    own = batches[: len(shares[0])], batches[len(shares[0]) :]

    def train(rank):
        plugins = [Accumulate(3), *[ClipGradients(norm=clip) for _ in range(bool(clip))]]
        trainer, model = tb.Trainer([kind(), *plugins], max_epochs=2), Weighted(kind.dtype)
        trainer.fit(model, own[rank])
        return whole(model), trainer.progress

    starts = range(0, max(map(len, shares)), 3)
    windows = [joined(own[0][at : at + 3] + own[1][at : at + 3]) for at in starts] * 2
    clipping = clip and functools.partial(nn.utils.clip_grad_norm_, max_norm=clip)
    results = pair(train)
    kind.assert_close([r[0] for r in results], plain(Model(kind.dtype), windows, clipping))
    for (_, progress), share in zip(results, shares, strict=True):
        assert progress.step == progress.optimizer_step.completed == len(windows)
        assert progress.batches.completed == 2 * len(share)


@ALL
@pytest.mark.parametrize("how", ["none before", "none after", "weight 0"])
def test_a_skipped_batch_counts_for_nothing(pair, kind, how):
    skipped = {(0, 1), (1, 3), (0, 4), (1, 4), (0, 5), (1, 5), (0, 7), (1, 7)}
    batches = split([2] * 16, kind.dtype)

    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            skips = (self.trainer.rank, batch_idx) in skipped
            if skips and how == "none before":
                return None
            loss = self.loss(batch)
            if skips:
                return None if how == "none after" else {"loss": loss, "loss_weight": 0}
            return loss

    kept = [
        [batches[8 * r + i] for r in (0, 1) for i in (at, at + 1) if (r, i) not in skipped]
        for at in range(0, 8, 2)
    ]
    results = pair(
        lambda rank: fit(kind, Skipping(kind.dtype), batches[8 * rank :][:8], Accumulate(2))
    )
    kind.assert_close(results, plain(Model(kind.dtype), [joined(w) for w in kept if w]))


@ALL
@pytest.mark.parametrize("by", ["index", "data"])
def test_a_rank_may_skip_its_very_first_batch(pair, kind, by):
    batches = split([2, 1, 2, 2, 2, 2], kind.dtype)

    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            skips = (self.trainer.rank, batch_idx) == (1, 0) if by == "index" else len(batch[0]) < 2
            return None if skips else self.loss(batch)

    results = pair(lambda rank: fit(kind, Skipping(kind.dtype), batches[rank::2]))
    windows = [batches[0], joined(batches[2:4]), joined(batches[4:])]
    kind.assert_close(results, plain(Model(kind.dtype), windows))


@ALL
def test_an_update_skipped_on_one_rank_leaves_no_trace(pair, kind):
    batches = split([2] * 12, kind.dtype)

    def train(rank):
        trainer, model = tb.Trainer([kind(), Accumulate(2)], max_epochs=1), Model(kind.dtype)

        @trainer.on("before_backward")
        def skip(batch_idx):
            if (rank, batch_idx) == (1, 3):
                raise tb.SkipUpdate

        trainer.fit(model, batches[rank::2])
        assert (trainer.progress.step, trainer.progress.optimizer_step.skipped) == (2, 1)
        return whole(model)

    expected = plain(Model(kind.dtype), [joined(batches[:4]), joined(batches[8:])])
    kind.assert_close(pair(train), expected)


@each(ZERO, FULLY)
def test_clipping_by_value_and_a_changing_factor(pair, kind):
    batches = split([2] * 8, kind.dtype)
    plugins = [ClipGradients(value=0.02), Accumulate({1: 2})]
    results = pair(lambda rank: fit(kind, Model(), batches[rank::2], *plugins, epochs=2))
    windows = [joined(batches[at : at + n]) for n in (2, 4) for at in range(0, 8, n)]
    clip = functools.partial(nn.utils.clip_grad_value_, clip_value=0.02)
    kind.assert_close(results, plain(Model(), windows, clip))


@ALL
def test_bf16_autocast_is_close_to_one_processs(pair, kind):
    batches = split([4] * 4, torch.float32)

    class Casting(Model):
        def training_step(self, batch):
            assert self.body(batch[0]).dtype == torch.bfloat16
            return self.loss(batch)

    results = pair(
        lambda rank: fit(kind, Casting(torch.float32), batches[rank::2], Precision("bf16"))
    )
    expected = plain(Model(torch.float32), [joined(batches[:2]), joined(batches[2:])])
    kind.assert_close(results, expected, 2e-3)


@each(ZERO, FULLY)
@pytest.mark.parametrize("guard", ["fp16", "skip"])
def test_an_overflow_in_one_shard_is_a_skip_on_all(pair, kind, guard):
    batches = split([4] * 6, torch.float32)

    class Overflowing(Model):
        def training_step(self, batch, batch_idx):
            gain = self.gain * 1  # its one element is in rank 0's shard
            if (self.trainer.rank, batch_idx) == (1, 1):
                gain.register_hook(lambda gradient: gradient * math.inf)
            return nn.functional.mse_loss(self.head(self.body(batch[0])) * gain, batch[1])

    def train(rank):
        plugin = Precision("fp16", init_scale=256) if guard == "fp16" else SkipNonFinite()
        model = Overflowing(torch.float32)
        return fit(kind, model, batches[rank::2], plugin, ClipGradients(norm=1e3))

    expected = plain(Model(torch.float32), [joined(batches[:2]), joined(batches[4:])])
    kind.assert_close(pair(train), expected, 5e-4 if guard == "fp16" else 1e-6)


@ALL
@pytest.mark.parametrize("count", [1, 9])
def test_evaluation_counts_each_sample_once_and_a_stand_in_not_at_all(pair, kind, count):
    class Measuring(Model):
        def __init__(self, dtype):
            super().__init__(dtype)
            self.seen = nn.ModuleList(torchmetrics.SumMetric() for _ in range(2))

        def training_step(self, batch):
            self.seen[0].update(len(batch[0]))
            self.log("trained", self.seen[0], on_step=False)
            return self.loss(batch)

        def validation_step(self, batch):
            self.seen[1].update(len(batch[0]))
            self.log("validated", self.seen[1])
            super().validation_step(batch)

    data = rows(count, kind.dtype)

    def train(rank):
        trainer, model = tb.Trainer([kind()], max_epochs=1), Measuring(kind.dtype)
        metrics = trainer.fit(model, DataLoader(data, 2), DataLoader(data, 2))
        return metrics, torch.cat(trainer.predict(model, DataLoader(data, 2)))

    model = plain(Model(kind.dtype), DataLoader(data, 4))
    loss = model.loss(data.tensors).item()
    for metrics, outputs in pair(train):
        assert metrics == pytest.approx(
            {"trained": count, "validated": count, "val_loss": loss}, abs=1e-5
        )
        expected = model.predict_step(data.tensors).detach()
        torch.testing.assert_close(outputs, expected, rtol=0, atol=1e-5 if kind.stage else 1e-8)


def interrupted(kind, folder, stop=None, extra=(), data=None):
    """Fit a model with dropout and BatchNorm, and return all that a resume must get right."""
    model = Model(kind.dtype, middle=lambda: nn.Sequential(nn.BatchNorm1d(7), nn.Dropout(0.2)))
    saving = [Checkpoint(folder, every_steps=1, resume=True)] if folder else []
    trainer = tb.Trainer([kind(), Accumulate(2), *saving, *extra], max_epochs=2)

    @trainer.on("batch_start")
    def kill():
        if trainer.progress.step == stop:
            raise Killed

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "BatchNorm sees only")
        data = DataLoader(rows(40, kind.dtype), 4, shuffle=True)
        metrics = trainer.fit(model, data, DataLoader(rows(6, kind.dtype), 2))
    return whole(model), dict(model.named_buffers()), metrics


@ALL
@pytest.mark.parametrize("stop", [2, 3])
def test_a_resume_is_bit_identical_and_the_weights_load_in_one_process(pair, kind, stop, tmp_path):
    def train(rank):
        def average():
            return [WeightAverage(0.5)] if kind.stage != 3 and stop == 2 else []

        with pytest.raises(Killed):
            interrupted(kind, tmp_path, stop, average())
        return interrupted(kind, tmp_path, None, average()), interrupted(
            kind, None, None, average()
        )

    results = pair(train)
    for resumed, expected in results:
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    model = Model(kind.dtype, middle=lambda: nn.Sequential(nn.BatchNorm1d(7), nn.Dropout(0.2)))
    load_weights(model, tmp_path)
    loss = model.eval().loss(rows(6, kind.dtype).tensors).item()
    assert loss == pytest.approx(results[0][0][2]["val_loss"], rel=1e-6)
    kept = sorted(path.name[:13] for path in tmp_path.iterdir())
    assert kept == sorted(["step-00000005", "step-00000006"] * (1 if kind == ZERO else 2))


@pytest.mark.parametrize(
    ("first", "second"), [(ZERO, ZERO), (FULLY, FULLY), (ZERO, FULLY), (FULLY, ZERO), (FULLY, None)]
)
def test_a_checkpoint_resumes_with_other_ranks_and_strategies(groups, first, second, tmp_path):
    def train(kind, ranks, epochs):
        plugins = [Checkpoint(tmp_path, resume=True), WeightAverage(), *([kind()] if kind else [])]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The checkpoint is from 2 ranks")
            trainer, model = tb.Trainer(plugins, max_epochs=epochs), Model()
            trainer.fit(model, DataLoader(rows(24, torch.float64), 6 // ranks))
        return whole(model)

    groups[2](lambda rank: train(first, 2, 1))
    results = groups[3](lambda rank: train(second, 3, 2)) if second else [train(None, 1, 2)]
    data = itertools.chain(*[DataLoader(rows(24, torch.float64), 6)] * 2)
    first.assert_close(results, plain(Model(), data))


@ALL
def test_a_second_fit_carries_on(pair, kind):
    batches = split([2] * 6, kind.dtype)

    def train(rank):
        trainer, model = tb.Trainer([kind()], max_steps=2), Model(kind.dtype)
        trainer.fit(model, own := batches[rank::2])
        trainer.validate(model, own)
        trainer.max_steps = 5
        trainer.fit(model, own)
        return whole(model)

    windows = [joined(batches[at : at + 2]) for at in (0, 2, 4, 0, 2)]
    kind.assert_close(pair(train), plain(Model(kind.dtype), windows))


def test_the_finder_under_zero_gives_one_processs_curve(pair):
    def sweep(plugins, size):
        data = DataLoader(rows(24, torch.float64), size)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loss was still falling")
            return lr_find(tb.Trainer(plugins), Model(), data, min_lr=1e-3, steps=12).losses

    for curve in pair(lambda rank: sweep([ZERO()], 3)):
        assert curve == pytest.approx(sweep([], 6), abs=1e-8)


@each(FULLY, *STAGES)
def test_the_finder_is_refused_with_the_model_untouched(pair, kind):
    def sweep(rank):
        model, data = Model(kind.dtype), split([2, 2], kind.dtype)
        said = refusal(lr_find, tb.Trainer([kind()]), model, data)
        assert all(type(p) is nn.Parameter and p.numel() for p in model.parameters())
        return said, refusal(fit, kind, model, data, AutoLR())

    assert all("finder" in said for both in pair(sweep) for said in both)


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class SignDescent(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(group["lr"] * parameter.grad.sign())


def test_zero_takes_an_optimizer_that_is_not_torchs_only_if_the_user_vouches_for_it(pair):
    batches = split([2] * 4, torch.float64)

    def train(rank):
        said = refusal(fit, ZERO, Model(configure=SignDescent), batches[rank::2])
        vouching = functools.partial(ZERO, per_parameter=True)
        return said, fit(vouching, Model(configure=SignDescent), batches[rank::2])

    said, results = zip(*pair(train), strict=True)
    assert all("ZeRO(per_parameter=True)" in text for text in said)
    expected = plain(Model(configure=SignDescent), [joined(batches[:2]), joined(batches[2:])])
    ZERO.assert_close(results, expected)


def test_manual_optimization_under_zero(pair):
    batches = split([2] * 4, torch.float64)
    results = pair(lambda rank: fit(ZERO, Manual(), batches[rank::2]))
    ZERO.assert_close(results, plain(Model(), [joined(batches[:2]), joined(batches[2:])]))


@each(FULLY, *STAGES)
def test_manual_optimization_is_refused(pair, kind):
    said = pair(lambda rank: refusal(fit, kind, Manual(kind.dtype), split([2], kind.dtype)))
    assert all("needs automatic optimization" in text for text in said)


@ALL
def test_lbfgs_is_refused(pair, kind):
    def train(rank):
        return refusal(fit, kind, Model(kind.dtype, torch.optim.LBFGS), split([2], kind.dtype))

    assert all("LBFGS" in text and "Use DDP" in text for text in pair(train))


@each(ZERO, FULLY)
def test_a_loss_for_each_of_two_optimizers(pair, kind):
    class Two(Model):
        def training_step(self, batch, optimizer_idx):
            return self.loss(batch) * (optimizer_idx + 1)

        def configure_optimizers(self):
            return [adamw(self.body.parameters()), adamw([*self.head.parameters(), self.gain])]

    batches, model = split([2] * 5, torch.float64), Two()
    optimizers = model.configure_optimizers()
    for at, (index, optimizer) in itertools.product((0, 2, 4), enumerate(optimizers)):
        optimizer.zero_grad()
        model.training_step(joined(batches[at : at + 2]), index).backward()
        optimizer.step()
    kind.assert_close(pair(lambda rank: fit(kind, Two(), batches[rank::2])), model)


def test_under_zero_ranks_may_call_different_modules(pair):
    class Experts(Model):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(4, 4, dtype=torch.float64) for _ in range(2))

        def training_step(self, batch):
            return self.loss((self.experts[self.trainer.rank](batch[0]), batch[1]))

    batches, model = split([2, 2], torch.float64), Experts()
    routed = [(expert(x), y) for expert, (x, y) in zip(model.experts, batches, strict=True)]
    results = pair(lambda rank: fit(ZERO, Experts(), batches[rank::2]))
    ZERO.assert_close(results, plain(model, [joined(routed)]))


@each(FULLY, *STAGES)
@pytest.mark.parametrize("difference", ["which", "how many"])
def test_ranks_that_call_different_modules_are_told_so(pair, kind, difference):
    class Experts(Model):
        def __init__(self, dtype):
            super().__init__(dtype)
            self.experts = nn.ModuleList(nn.Linear(4, 4, dtype=dtype) for _ in range(2))

        def training_step(self, batch):
            x, rank = batch[0], self.trainer.rank
            for expert in self.experts[rank : rank + 1 if difference == "which" else 2]:
                x = expert(x)
            return self.loss((x, batch[1]))

    said = pair(lambda rank: refusal(fit, kind, Experts(kind.dtype), split([2], kind.dtype)))
    assert all("the same modules in the same order" in text for text in said)


@each(FULLY, *STAGES)
def test_a_rank_that_calls_the_members_of_a_sequence_itself_is_told_so(pair, kind):
    class Shortcut(Model):
        def training_step(self, batch):
            hidden = self.body[0](batch[0]) if self.trainer.rank else self.body(batch[0])
            return hidden.sum()

    said = pair(lambda rank: refusal(fit, kind, Shortcut(kind.dtype), split([2], kind.dtype)))
    assert all("the same modules in the same order" in text for text in said)


@ALL
def test_each_rank_holds_the_share_that_the_method_promises(pair, kind):
    def held(tensors):
        parts = (getattr(t, "ds_tensor", t) for t in tensors)
        return sum((t.to_local() if hasattr(t, "to_local") else t).numel() for t in parts)

    def train(rank):
        net = nn.Sequential(*(nn.Linear(32, 32, dtype=kind.dtype) for _ in range(4)))
        trainer = tb.Trainer([kind()], max_epochs=1)
        trainer.provide("training_step")(lambda batch: net(batch).sum())
        trainer.provide("configure_optimizers")(lambda: adamw(net.parameters()))
        trainer.fit(net, [torch.ones(2, 32, dtype=kind.dtype)])
        states = trainer.optimizers[0].state.values()
        return held(net.parameters()), held(state["exp_avg"] for state in states)

    size = 4 * (32 * 32 + 32)
    parameters = size / 2 if kind == FULLY or kind.stage == 3 else size
    assert pair(train) == [(parameters, size / 2)] * 2


@ALL
def test_a_stop_on_one_rank_ends_all_a_window_later(pair, kind):
    batches = split([2] * 16, kind.dtype)

    def train(rank):
        trainer, model = tb.Trainer([kind()], max_epochs=1), Model(kind.dtype)
        trainer.on("step_end", every=4)(lambda: trainer.stop() if rank else None)
        trainer.fit(model, batches[rank::2])
        return whole(model)

    windows = [joined(batches[at : at + 2]) for at in range(0, 10, 2)]
    kind.assert_close(pair(train), plain(Model(kind.dtype), windows))


@each(ZERO, FULLY)
@pytest.mark.parametrize(("count", "sizes"), [(12, [1, 3, 2]), (9, [2, 1, 3]), (7, [1, 1, 2])])
def test_the_window_may_change_its_size_inside_an_epoch(pair, kind, count, sizes):
    batches = split([2] * count, kind.dtype)

    def train(rank):
        trainer, model = tb.Trainer([kind()], max_epochs=1), Model(kind.dtype)
        trainer.provide("window_size")(lambda: sizes[trainer.progress.step % 3])
        trainer.fit(model, batches[rank::2])
        assert trainer.progress.optimizer_step.completed == 3
        return whole(model)

    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    windows = [joined(batches[2 * start : 2 * end]) for start, end in edges]
    kind.assert_close(pair(train), plain(Model(kind.dtype), windows))


@ALL
@pytest.mark.parametrize("blank", [{0}, {3}, {0, 1}, {2, 3}], ids=str)
def test_a_batch_with_no_tokens_and_so_a_loss_of_nan_counts_for_nothing(pair, kind, blank):
    batches = split([2] * 7, kind.dtype)

    class Masking(Model):
        def training_step(self, batch):
            tokens = batch[2]
            return {"loss": self.loss(batch) * tokens / tokens, "loss_weight": tokens}

    data = [(*batch, 0 if at in blank else 2) for at, batch in enumerate(batches)]
    results = pair(lambda rank: fit(kind, Masking(kind.dtype), data[rank::2]))
    kept = [[batches[i] for i in {at, at + 1} - blank - {7}] for at in range(0, 7, 2)]
    kind.assert_close(results, plain(Model(kind.dtype), [joined(w) for w in kept if w]))


@each(ZERO, FULLY)
@pytest.mark.parametrize("bad", [1, 3])
def test_a_batch_that_spoilt_an_update_does_not_spoil_the_later_ones(pair, kind, bad):
    batches = split([2] * 6, kind.dtype)
    batches[bad] = batches[bad][0] * math.nan, batches[bad][1]
    own = [*batches[: bad + 1 : 2], *batches[bad + 1 :]], batches[1 : bad + 1 : 2]
    results = pair(lambda rank: fit(kind, Model(), own[rank], SkipNonFinite()))
    windows = [joined(batches[:2])] * (bad == 3) + batches[bad + 1 :]
    kind.assert_close(results, plain(Model(), windows))


@each(FULLY, *STAGES)
@pytest.mark.parametrize("difference", ["a bare parameter", "an output"])
def test_losses_that_depend_on_different_parameters_are_refused(pair, kind, difference):
    class Tasks(Model):
        def __init__(self, dtype):
            super().__init__(dtype)
            self.tasks = nn.ModuleList(nn.Linear(4, 4, dtype=dtype) for _ in range(2))

        def training_step(self, batch):
            outputs = [task(batch[0]) for task in self.tasks]
            if difference == "an output":
                return outputs[self.trainer.rank].sum()
            return sum(outputs).sum() + (self.gain.sum() if self.trainer.rank else 0)

    said = pair(lambda rank: refusal(fit, kind, Tasks(kind.dtype), split([2], kind.dtype)))
    assert all("depend on different parameters" in text for text in said)
