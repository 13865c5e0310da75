"""The check later in a run: a loss may begin to couple its rows, or fall to its rounding."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn

import trainbus as tb
from trainbus_batching import MicroBatch, Regroup
from trainbus_distributed import DDP


def text(*lengths):
    mask = torch.arange(200) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(9, mask.shape), "attention_mask": mask}


def loss_of(model, batch, factor):
    """The second term spreads the rows' vectors, and one row alone has no spread."""
    mask = batch["attention_mask"][..., None]
    vectors = (model(batch["input_ids"]) * mask).sum(1) / mask.sum(1)
    return (vectors - 1).square().mean() - factor * vectors.var(0, correction=0).mean()


def job():
    torch.manual_seed(0)
    return nn.Embedding(9, 4).double(), [text(200, 150, 3, 2, 1, 1, 2, 3) for _ in range(4)]


def plain(net, data, factors):
    net = copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for batch, factor in zip(itertools.cycle(data), factors):
        optimizer.zero_grad()
        loss_of(net, batch, factor).backward()
        optimizer.step()
    return net.weight


def fit(net, data, plugins, factor_at, **limits):
    trainer = tb.Trainer(plugins, **limits)

    @trainer.provide("training_step")
    def step(model, batch):
        return loss_of(model, batch, factor_at(trainer.progress.step))

    trainer.fit(net, data, optimizers=torch.optim.SGD(net.parameters(), 0.01))


def test_regroup_stops_cutting_before_the_first_update_of_an_epoch_with_such_a_term(capsys):
    net, data = job()
    expected = plain(net, data, [0] * 8 + [1] * 8)
    fit(net, data, [Regroup(pass_cost=10)], lambda step: step >= 8, max_epochs=4)
    torch.testing.assert_close(net.weight, expected, rtol=0, atol=1e-12)
    assert "between steps 4 and 8" in capsys.readouterr().err


def test_micro_batch_refuses_before_that_update():
    net, data = job()
    expected = plain(net, data, [0] * 8)
    with pytest.raises(tb.ConfigurationError, match=r"between steps 4 and 8.*couples rows"):
        fit(net, data, [MicroBatch(4)], lambda step: step >= 8, max_epochs=4)
    torch.testing.assert_close(net.weight, expected, rtol=0, atol=1e-12)


def test_ranks_refuse_before_that_update_too(pair):
    def run(_rank):
        net, data = job()
        with pytest.raises(tb.ConfigurationError, match="between steps 6 and 8"):
            fit(net, data, [MicroBatch(4), DDP(timeout=60)], lambda step: step >= 8, max_epochs=9)
        return net.weight.detach()

    torch.testing.assert_close(*pair(run), rtol=0, atol=0)


def test_a_factor_that_rises_from_0_is_found_inside_an_epoch():
    net, data = job()
    with pytest.raises(tb.ConfigurationError, match="between steps 0 and 100"):
        fit(net, data * 50, [MicroBatch(4)], lambda step: step / 1000, max_epochs=1)


@pytest.mark.parametrize("plugin", [MicroBatch(4), Regroup(pass_cost=10)], ids=["micro", "regroup"])
def test_a_factor_that_stays_0_is_no_reason_to_stop_cutting(plugin, capsys):
    net, data = job()
    expected = plain(net, data, [0] * 120)
    fit(net, data, [plugin], lambda _: 0, max_epochs=30)
    torch.testing.assert_close(net.weight, expected, rtol=0, atol=1e-12)
    assert "whole" not in capsys.readouterr().err


@pytest.mark.parametrize(("scale", "noise"), [(1, 0), (1e3, 0), (1e3, 0.1)])
def test_a_loss_that_has_fallen_to_its_rounding_is_not_taken_for_coupled(scale, noise):
    def step(model, batch):
        # This stands for a kernel that rounds otherwise at another number of rows.
        return (model(batch[0]) * (1 + 1e-7 * len(batch[0])) - batch[1]).square().mean()

    def fit_with(step, epochs):
        trainer = tb.Trainer([MicroBatch(4)], max_epochs=epochs)
        trainer.provide("training_step")(step)
        trainer.fit(net, data, optimizers=torch.optim.SGD(net.parameters(), 0.1))

    torch.manual_seed(0)
    net, truth = nn.Linear(4, 1, bias=False), scale * torch.randn(4, 1)
    data = [(x, x @ truth + noise * torch.randn(8, 1)) for x in torch.randn(10, 8, 4)]
    fit_with(step, 16)
    fit_with(step, 1)  # As after a resume, the first check now has the fitted weights.
    torch.testing.assert_close(net.weight.T, truth, rtol=1e-5, atol=noise)
    with pytest.raises(tb.ConfigurationError, match="couples rows"):
        fit_with(lambda model, batch: step(model, batch) * len(batch[0]), 1)


def test_a_coin_that_the_step_tosses_for_each_batch_does_not_end_the_run():
    def step(model, batch):
        dropped = trainer.progress.step and random.random() < 0.5
        return model(batch * (not dropped)).square().mean()

    tb.seed_everything(0)
    net, trainer = nn.Linear(4, 1), tb.Trainer([MicroBatch(4)], max_epochs=8)
    trainer.provide("training_step")(step)
    trainer.fit(net, [torch.randn(8, 4)], optimizers=torch.optim.SGD(net.parameters(), 0.01))
    assert trainer.progress.step == 8


def test_a_later_check_that_finds_no_memory_does_not_end_the_run(capsys):
    net, data = job()
    expected = plain(net, data, [0] * 8)
    trainer = tb.Trainer([MicroBatch(4)], max_epochs=2)

    @trainer.provide("training_step")
    def step(model, batch):
        if trainer.progress.step and len(batch["input_ids"]) != 4:  # That is no real pass.
            print("no memory")
            raise torch.OutOfMemoryError
        return loss_of(model, batch, 0)

    trainer.fit(net, data, optimizers=torch.optim.SGD(net.parameters(), 0.01))
    torch.testing.assert_close(net.weight, expected, rtol=0, atol=1e-12)
    assert "no memory" in capsys.readouterr().out
