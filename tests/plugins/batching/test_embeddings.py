"""A large embedding gets sparse additions from a window's later passes, and nobody can tell."""

import pytest
import torch
from torch import nn

import trainbus as tb
from plugins.batching.text import PAD, Text, data, plain
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch, Regroup
from trainbus_distributed import DDP
from trainbus_speed import Compile


class Large(Text):
    def __init__(self, *, tied=False, **options):
        super().__init__(configure=lambda p: torch.optim.AdamW(p, 0.05, eps=0.1))
        self.words = nn.Embedding(2**16, 4, PAD, dtype=torch.float64, **options)
        self.tied = tied

    def forward(self, batch):
        logits = super().forward(batch)
        return logits + self.words.weight[: logits.shape[1], 0] if self.tied else logits


def fit(model, *plugins, batches=None):
    """Return, for each call of the embedding in training, whether it was sparse."""
    seen, trainer = [], tb.Trainer([*plugins, Accumulate(2)], max_epochs=1)
    model.words.register_forward_hook(lambda module, *_: seen.append(module.sparse))
    trainer.on("after_backward")(lambda: assert_dense(model))
    trainer.fit(model, batches or data())
    assert not model.words.sparse
    assert not model.words._forward_pre_hooks  # noqa: SLF001
    return seen


def assert_dense(model):
    assert model.words.weight.grad.layout is torch.strided


def assert_trained_as_the_plain_loop(model, batches=None, window=2, **options):
    plain(expected := Large(**options), batches or data(), window)
    torch.testing.assert_close(model, expected.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("plugin", [lambda: Regroup(pass_cost=1), lambda: MicroBatch(2)])
def test_later_passes_are_sparse_and_the_update_is_the_same(plugin, tied):
    model = Large(tied=tied)
    assert any(fit(model, plugin()))
    assert_trained_as_the_plain_loop(model.state_dict(), tied=tied)


def test_a_hook_on_the_weight_is_given_dense_gradients():
    model, layouts = Large(), set()
    model.words.weight.register_hook(lambda gradient: layouts.add(gradient.layout))
    fit(model, MicroBatch(2))
    assert layouts == {torch.strided}


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo reads it at a graph break
@pytest.mark.slow
def test_a_compiled_step_stays_dense():
    model = Large()
    assert not any(fit(model, MicroBatch(3), Compile(backend="aot_eager")))
    assert_trained_as_the_plain_loop(model.state_dict())


def test_under_ddp_the_update_is_the_same(pair):
    batches = data(sizes=[6] * 8)

    def train(rank):
        seen = fit(model := Large(), Regroup(pass_cost=1), DDP(), batches=batches[rank::2])
        return any(seen), model.state_dict()

    for sparse, weights in pair(train):
        assert sparse
        assert_trained_as_the_plain_loop(weights, batches, window=4)
