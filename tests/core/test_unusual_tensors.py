"""Frozen, lazy, expanded and replaced tensors, in the places that watch or restore a model."""

import pytest
import torch
from torch import nn

import trainbus as tb
from support import Regressor, assert_same_weights, batches, mse, network, plain_loop
from trainbus_batching import MicroBatch


def plainly_trained(net):
    return plain_loop(net, torch.optim.SGD(net.parameters(), 0.1), batches())


@pytest.mark.parametrize("retrying", [False, True])
def test_an_optimizer_may_hold_a_frozen_parameter_from_inference_mode(retrying):
    model, expected = Regressor(), network()
    for net in (model.net, expected):
        with torch.inference_mode():
            net[3].bias = nn.Parameter(torch.ones(1), requires_grad=False)
    tb.Trainer([MicroBatch()] * retrying, max_epochs=1).fit(model, batches())
    assert_same_weights(model.net, plainly_trained(expected))


def test_a_sanity_check_takes_a_lazy_batch_norm():
    model, expected = Regressor(), network()
    model.net.insert(1, nn.LazyBatchNorm1d())
    expected.insert(1, nn.BatchNorm1d(8))
    tb.Trainer(["sanity-check"], max_epochs=1).fit(model, batches(), batches())
    assert_same_weights(model.net, plainly_trained(expected))


class Counting(Regressor):
    """It replaces its count of rows and its growing cache, and may run out of memory once."""

    def __init__(self, fails):
        super().__init__()
        self.fails = iter([fails])  # A retry would put a plain flag back.
        self.net.cached = 0
        self.register_buffer("rows", torch.zeros(()))
        self.register_buffer("expanded", torch.ones(1).expand(3))
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def training_step(self, batch):
        count = len(batch[0])
        self.rows = self.rows + count
        if count > self.net.cached:
            self.net.cached, self.cache = count, torch.zeros(count)
        assert len(self.cache) == self.net.cached
        if next(self.fails, False):
            raise torch.OutOfMemoryError
        return mse(self.net, batch)


@pytest.mark.parametrize("undone", ["a check", "a failed try"])
def test_an_undone_pass_puts_a_replaced_buffer_back_and_leaves_a_cache(undone):
    plugin = MicroBatch(2) if undone == "a check" else MicroBatch(check=False)
    tb.Trainer([plugin], max_epochs=1).fit(model := Counting(undone != "a check"), batches(6, 4))
    assert (model.rows.item(), plugin.size) == (6 * 4, 2)
    assert_same_weights(model.net, plainly_trained(network()), 1e-6)
