"""Losses whose cut is wrong in ways that a loss in eval mode does not show."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainbus as tb
from trainbus_batching import MicroBatch, Regroup


def fit(step, plugin, model=None, batch=None, notices=None):
    torch.manual_seed(0)
    model, trainer = model or nn.Linear(4, 4), tb.Trainer([plugin], max_epochs=1, device="cpu")
    trainer.provide("training_step")(step)
    trainer.on("notice")(lambda message: (notices or []).append(message))
    data = [torch.randn(16, 4) if batch is None else batch]
    trainer.fit(model, data, optimizers=torch.optim.SGD(model.parameters(), 1.0))
    return model


def balanced_in_training(model, batch):
    return model(batch).square().mean() + model.training * model(batch).mean(0).square().sum()


def summed_with_noise(model, batch):
    return (model(batch) + torch.randn_like(batch)).square().sum()


def preferences(model, batch):
    scores, half = model(batch), len(batch) // 2
    return -F.logsigmoid(scores[:half] - scores[half : 2 * half]).mean()


def mixed_up(model, batch):
    return model(batch * batch[torch.randperm(len(batch))]).square().mean()


def coupled_behind_reentrant_checkpointing(model, batch):
    rows = checkpoint(model, batch.requires_grad_(), use_reentrant=True)
    hidden = rows.mean(0).square().sum()
    return rows.square().mean() + hidden - hidden.detach()


@pytest.mark.parametrize(
    "step",
    [
        balanced_in_training,
        summed_with_noise,
        preferences,
        mixed_up,
        coupled_behind_reentrant_checkpointing,
    ],
)
def test_micro_batch_refuses_and_does_not_advise_turning_the_check_off(step):
    with pytest.raises(tb.ConfigurationError, match="cannot cut") as refusal:
        fit(step, MicroBatch(8))
    assert "check=False" not in str(refusal.value)


def test_dropout_and_noise_do_not_stand_in_the_way():
    sizes = []

    def step(model, batch):
        sizes.append(len(batch))
        rows = F.dropout(model(batch), 0.3) + torch.randn_like(batch) * torch.rand(len(batch), 1)
        return rows.square().mean()

    fit(step, MicroBatch(4))
    assert 4 in sizes[-1:]


def test_regroup_leaves_whole_what_it_cannot_check():
    def step(model, batch):
        shapes.add(batch.shape)
        return mixed_up(model, batch.sum(1))

    shapes, notices = set(), [""]
    rows = torch.rand(16, 9, 4) * (torch.arange(9) <= torch.arange(16)[:, None] % 9)[..., None]
    plugin = Regroup(lambda batch: batch[..., 0] != 0, pass_cost=0)
    found = fit(step, plugin, batch=rows, notices=notices)
    assert any("leaves the training batches whole" in notice for notice in notices)
    torch.testing.assert_close(found.weight, fit(step, Regroup(around=found), batch=rows).weight)


def test_a_routers_small_gradient_is_compared_by_itself():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(vocab_size=50, output_router_logits=True, **sizes, **heads)
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(50, (16, 32))
    with pytest.raises(tb.ConfigurationError, match=r"gate\.weight"):
        fit(lambda model, batch: model(batch, labels=batch).loss, MicroBatch(8), model, ids)
