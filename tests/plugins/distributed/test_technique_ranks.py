"""Local updates, and the other hooks for training techniques, on two ranks."""

import contextlib
import itertools
import math

import pytest
import torch
from torch import nn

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
    split,
    whole,
)
from support import Killed, Manual, Regressor, Scalar, Unsized, batches, network, plain_loop
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP, FSDP, ZeRO
from trainbus_optim import SkipNonFinite
from trainbus_precision import Precision

STRATEGIES = {
    "ddp": lambda: DDP(timeout=60),
    "zero": lambda: ZeRO(timeout=60),
    "fsdp": lambda: FSDP(wrap=nn.Linear, timeout=60),
}


def cases(names, quick, *slow):
    """Parametrize a test, of which only the first case is in the default run."""
    rest = [pytest.param(*c if "," in names else [c], marks=pytest.mark.slow) for c in slow]
    return pytest.mark.parametrize(names, [quick, *rest])


class Weighted(Model):
    def training_step(self, batch):
        return {"loss": self.loss(batch), "loss_weight": len(batch[0])}


def assert_all_close(results, model):
    for weights in results:
        torch.testing.assert_close(weights, whole(model), rtol=0, atol=1e-9)


def fit_with_a_kill(build, folder, step):
    """Call `build(checkpoint)` for a trainer, a model and data, and resume after a kill."""
    for last in (step, None):
        trainer, model, data = build(Checkpoint(folder, every_steps=1, resume=True))

        @trainer.on("save_point")
        def kill(trainer):
            if trainer.progress.step == last:  # noqa: B023
                raise Killed

        with contextlib.suppress(Killed):
            trainer.fit(model, data)
        trainer.barrier()
    return model


@cases("strategy", "ddp", "fsdp")
@cases("kind", Unsized, list)
def test_ranks_fill_their_windows_differently_and_run_out(pair, strategy, kind, tmp_path):
    data = split([4, 4, 4, 4, 1, 1, 2, 3, 3], torch.float64)

    def train(rank):
        def build(checkpoint):
            trainer = tb.Trainer([STRATEGIES[strategy](), checkpoint], max_epochs=2)
            trainer.provide("window_full")(lambda batches: sum(len(b[0]) for b in batches) >= 4)
            return trainer, Weighted(), kind(data[4:] if rank else data[:4])

        return whole(fit_with_a_kill(build, tmp_path, 3))

    windows = [[data[0], *data[4:7]], [data[1], *data[7:]], [data[2]], [data[3]]]
    assert_all_close(pair(train), plain(Model(), [*map(joined, windows)] * 2))


def in_passes(batches, rows):
    """Cut a window into passes of so many rows, which mix the batches."""
    owners = [at for at, batch in enumerate(batches) for _ in batch[0]]
    parts = zip(*(column.split(rows) for column in joined(batches)), strict=True)
    held = (owners[at : at + rows] for at in range(0, len(owners), rows))
    return [
        tb.Pass(part, {n: own.count(n) / owners.count(n) for n in own})
        for part, own in zip(parts, held, strict=True)
    ]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@cases("rows", (3, 5), (None, 3), (8, None))
@cases("kind", Model, Weighted)
def test_ranks_cut_their_windows_differently_and_run_out(pair, strategy, rows, kind):
    data = split([4] * 11, torch.float64)

    def train(rank):
        trainer = tb.Trainer([STRATEGIES[strategy](), Accumulate(2)], max_epochs=2)
        trainer.provide("cut_window")(lambda batches: rows[rank] and in_passes(batches, rows[rank]))
        trainer.fit(model := kind(), data[8:] if rank else data[:8])
        return whole(model)

    windows = [data[:2] + data[8:10], data[2:4] + data[10:], data[4:6], data[6:8]]
    assert_all_close(pair(train), plain(Model(), [*map(joined, windows)] * 2))


@cases("strategy", *STRATEGIES)
def test_a_sharded_loaders_uneven_last_batch_keeps_its_weight_when_it_is_cut(pair, strategy):
    rows = torch.utils.data.TensorDataset(*split([21], torch.float64)[0])

    def train(rank):
        trainer = tb.Trainer([STRATEGIES[strategy](), Accumulate(3)], max_epochs=1)
        trainer.provide("cut_window")(lambda batches: in_passes(batches, 2 + rank * 2))
        trainer.fit(model := Model(), torch.utils.data.DataLoader(rows, 4))
        return whole(model)

    model = Model()
    optimizer = model.configure_optimizers()
    model.loss(rows.tensors).backward()
    optimizer.step()
    assert_all_close(pair(train), model)


@cases("strategy", *STRATEGIES)
@pytest.mark.parametrize("repeat", [True, False])
def test_ranks_rewind_together(pair, strategy, repeat):
    data = split([3] * 11, torch.float64)

    def train(rank):
        trainer, kept = tb.Trainer([STRATEGIES[strategy]()], max_epochs=1), []

        @trainer.on("step_end")
        def go_back():
            if (trainer.progress.step, len(kept)) == (2, 0):
                kept.append(trainer.state_dict(copy=True))
            if (trainer.progress.step, len(kept)) == (4, 1):
                kept.append(trainer.rewind(kept[0], repeat_data=repeat))

        trainer.fit(model := Weighted(), data[rank::2])
        return whole(model)

    windows = [joined(data[at : at + 2]) for at in range(0, 11, 2)]
    assert_all_close(pair(train), plain(Model(), windows if repeat else windows[:2] + windows[4:]))


def test_ranks_that_rewind_to_different_steps_are_told(pair):
    def train(rank):
        trainer, kept = tb.Trainer([DDP(timeout=60, shard=False)], max_epochs=1), []
        trainer.on("step_end")(lambda: kept.append(trainer.state_dict(copy=True)))
        trainer.on("epoch_end")(lambda: trainer.rewind(kept[rank]))
        return refusal(trainer.fit, Scalar(), [1.0, 2.0])

    assert all("different steps, [1, 2]" in message for message in pair(train))


@cases("strategy", "zero", "ddp", "fsdp")
@cases("hook,stop", ("step_end", 4), ("step_end", 2), ("epoch_start", 4))
def test_a_group_that_is_added_in_mid_run_trains_and_resumes(pair, strategy, hook, stop, tmp_path):
    data = split([3] * 6, torch.float64)

    def frozen():
        model = Model(configure=lambda parameters: adamw(p for p in parameters if p.requires_grad))
        model.body.requires_grad_(False)
        return model

    def add(model, optimizer):
        optimizer.add_param_group({"params": model.body.requires_grad_().parameters(), "lr": 0.2})

    def train(rank):
        def build(checkpoint):
            trainer = tb.Trainer([STRATEGIES[strategy](), checkpoint], max_epochs=2)

            @trainer.on(hook)
            def unfreeze(trainer, model):
                at = trainer.progress
                if at.step == 3 if hook == "step_end" else at.epoch == 1:
                    add(model, trainer.optimizers[0])

            return trainer, frozen(), data[rank::2]

        return whole(fit_with_a_kill(build, tmp_path, stop))

    optimizer = (model := frozen()).configure_optimizers()
    for step, at in enumerate([0, 2, 4] * 2):
        if step == 3:
            add(model, optimizer)
        optimizer.zero_grad()
        model.loss(joined(data[at : at + 2])).backward()
        optimizer.step()
    assert_all_close(pair(train), model)


def local_trainer(*plugins, answer=lambda: True, strategy=None, **limits):
    trainer = tb.Trainer([*plugins, strategy or DDP(timeout=60)], **{"max_epochs": 1, **limits})
    trainer.provide("local_update")(answer)
    return trainer


@cases("kind", Regressor, Manual)
def test_each_rank_trains_alone_through_validation_a_second_fit_and_a_resume(pair, kind, tmp_path):
    def train(rank):
        data, model, seen = batches(8)[rank::2], kind(torch.optim.Adam), []
        trainer = local_trainer(Checkpoint(tmp_path), max_steps=2, validate_every=1)
        trainer.on("eval_batch_start")(lambda: seen.append(whole(model)))
        trainer.fit(model, data, data[:1])
        trainer.max_steps = 3
        trainer.fit(model, data, data[:1])
        trainer.barrier()
        local_trainer(Checkpoint(tmp_path, resume=True)).fit(model := kind(torch.optim.Adam), data)
        return whole(model.net), seen

    results = pair(train)
    for rank, (weights, seen) in enumerate(results):
        net = network()
        plain_loop(net, torch.optim.Adam(net.parameters()), batches(8)[rank::2])
        torch.testing.assert_close(weights, whole(net), rtol=0, atol=0)
        torch.testing.assert_close(seen, results[0][1], rtol=0, atol=0)


def test_a_resume_with_no_local_updates_takes_rank_zeros_weights(pair, tmp_path):
    def train(rank):
        data = [[1.0, 2.0], [10.0, 20.0]][rank]
        (trainer := local_trainer(Checkpoint(tmp_path), max_steps=1)).fit(Scalar(), data)
        trainer.barrier()
        plugins = [DDP(timeout=60), Checkpoint(tmp_path, resume=True)]
        tb.Trainer(plugins, max_epochs=1).fit(model := Scalar(), data)
        return model.w.item()

    assert pair(train) == [-12.0, -12.0]


def test_local_and_shared_updates_alternate_with_skips_and_a_rank_that_runs_out(pair):
    class Finite:
        skips_alike = True

        def before_optimizer_step(self, model):
            if model.w.grad is not None and not model.w.grad.isfinite():
                raise tb.SkipUpdate("not finite")

    def train(rank):
        data = [[1.0, 2.0, 4.0, 8.0, 16.0], [100.0, 200.0, math.inf, 800.0]][rank]
        results = []
        for guard in (Finite(), SkipNonFinite()):
            trainer = local_trainer(guard, answer=lambda trainer: trainer.progress.step != 1)
            trainer.fit(model := Scalar(), data)
            results.append((-model.w.item(), trainer.progress.step))
        return results

    assert pair(train) == [[(1 + 101 + 8 + 16, 4)] * 2, [(100 + 101 + 800, 4)] * 2]


def test_tensors_are_averaged_in_place_and_others_are_refused(pair):
    def average(rank):
        hook = tb.Trainer([DDP(timeout=60)]).hook
        tensors = [torch.full((2, 3), rank + 1.0).T, torch.tensor(4.0 * rank).double()]
        hook.average_tensors(iter(tensors))
        assert "floating-point" in refusal(hook.average_tensors, [torch.tensor(1)])
        assert "different tensors" in refusal(hook.average_tensors, [torch.ones(rank + 1)])
        return [tensor.unique().item() for tensor in tensors]

    assert pair(average) == [[1.5, 2.0]] * 2


@each(ZERO, FULLY, STAGES[1])
def test_sharding_refuses_local_updates_with_the_reason(pair, kind):
    def train(rank):
        return refusal(
            local_trainer(strategy=kind()).fit, Model(kind.dtype), split([2], kind.dtype)
        )

    for message in pair(train):
        assert f"asks for local updates, but under '{kind.name}" in message


def test_what_would_let_the_ranks_fall_out_of_step_is_refused(pair):
    def train(rank):
        return [
            refusal(local_trainer(Precision("fp16")).fit, Regressor(), batches(1)),
            refusal(local_trainer().fit, Regressor(torch.optim.LBFGS), batches(1)),
            refusal(local_trainer(answer=lambda: rank).fit, Regressor(), batches(1)),
        ]

    reasons = itertools.cycle(["loss scales", "LBFGS may", "differently, [False, True]"])
    assert all(next(reasons) in message for message in itertools.chain(*pair(train)))
