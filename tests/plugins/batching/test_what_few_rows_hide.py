"""What a cut would change although a few rows' gradient is the same."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainbus as tb
from trainbus_batching import MicroBatch, Regroup

CLASSES = torch.tensor([1.0, 30.0])


def fit(net, step, data, plugin):
    trainer = tb.Trainer([plugin], max_epochs=1)
    trainer.provide("training_step")(step)
    trainer.fit(net, data, optimizers=torch.optim.SGD(net.parameters(), 0.1))


def assert_plain(net, step, data, plugin):
    plain = copy.deepcopy(net)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for batch in data:
        optimizer.zero_grad()
        step(plain, batch)["loss"].backward()
        optimizer.step()
    fit(net, step, data, plugin)
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


def test_class_weights_need_a_loss_weight_even_if_the_first_rows_have_one_class():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], weight=CLASSES)

    def weighed(model, batch):
        return {"loss": loss(model, batch), "loss_weight": CLASSES[batch[1]].sum()}

    data = [(torch.randn(8, 4), (torch.arange(8) < rare).long()) for rare in (0, 1)]
    with pytest.raises(tb.ConfigurationError, match="class weights"):
        fit(nn.Linear(4, 2), loss, data, MicroBatch(4))
    assert_plain(nn.Linear(4, 2), weighed, data, MicroBatch(4))


def test_a_buffer_may_add_up_rows_but_may_not_follow_each_pass():
    def step(model, batch):
        model.total.mul_(decay).add_(batch.sum(0))
        return {"loss": model(batch).square().mean()}

    net, data = nn.Linear(4, 1), [torch.randn(8, 4)] * 2
    net.register_buffer("total", torch.full((4,), 100.0))
    decay = 0.99
    with pytest.raises(tb.ConfigurationError, match="writes to the buffer 'total'"):
        fit(net, step, data, MicroBatch(4))
    decay = 1
    assert_plain(net, step, data, MicroBatch(4))


def test_regroup_gives_up_and_does_not_end_a_run_that_is_under_way(capsys):
    def step(model, batch):
        pooled = (model[0](batch["input_ids"]) * batch["attention_mask"][..., None]).sum(1)
        return {"loss": model[1:](pooled)[:, 0].tanh().mean()}

    def text(*lengths):
        mask = torch.arange(200) < torch.tensor(lengths)[:, None]
        return {"input_ids": torch.randint(9, (8, 200)), "attention_mask": mask}

    net = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    assert_plain(net, step, [text(*[200] * 8), text(200, *[3] * 7)], Regroup(pass_cost=10))
    assert "leaves the training batches whole. The BatchNorm" in capsys.readouterr().err


@pytest.mark.parametrize("odd", range(8))
def test_small_passes_are_checked_on_enough_rows_to_show_a_balancing_loss(odd):
    def step(model, batch):
        load = (batch[:, 0] > 0).float().mean()  # Only the odd row takes the other expert.
        return {"loss": load * model(batch).sigmoid().mean()}

    batch = torch.rand(8, 4) + 0.1
    batch[odd, 0] = -3
    with pytest.raises(tb.ConfigurationError, match="couples rows"):
        fit(nn.Linear(4, 1), step, [batch], MicroBatch(2))
