"""A CUDA graph returns the same buffer from each call, so what is kept of a step must be a copy."""

import math

import pytest
import torch

import trainbus as tb
from support import Scalar, TwoPass
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch
from trainbus_optim import SkipNonFinite
from trainbus_speed import Compile


class IntoBuffer(torch.autograd.Function):
    """Leaves the value, or on the way back the gradient, in memory that the next call reuses."""

    @staticmethod
    def forward(context, value, buffer, gradient_buffer):
        context.buffer = gradient_buffer
        return value.clone() if buffer is None else buffer.data.copy_(value)

    @staticmethod
    def backward(context, gradient):
        return (
            gradient if context.buffer is None else context.buffer.data.copy_(gradient),
            None,
            None,
        )


class Graphed(Scalar):
    def __init__(self):
        super().__init__()
        self.memory = torch.zeros(())

    def training_step(self, batch):
        return IntoBuffer.apply(self.w + batch, self.memory, None)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_bad_loss_is_reported_at_its_own_step(factor):
    with pytest.raises(FloatingPointError, match=f"nan at step {4 // factor} .*batch 4"):
        tb.Trainer([Accumulate(factor)], max_epochs=1).fit(Graphed(), [0, 0, 0, 0, math.nan, 0])


def test_a_windows_earlier_bad_loss_is_skipped():
    trainer = tb.Trainer([Accumulate(2), SkipNonFinite()], max_epochs=1)
    trainer.fit(Graphed(), [math.nan, 0, 0, 0])
    assert trainer.progress.optimizer_step.skipped == 1


def test_the_closure_returns_the_windows_mean_loss():
    trainer, losses = tb.Trainer([Accumulate(3)], max_epochs=1), []

    @trainer.provide("optimizer_step")
    def step(optimizer, closure):
        losses.append(optimizer.step(closure).item())

    trainer.fit(Graphed(), [3, 6, 9])
    assert losses == [6]


def test_batch_end_gets_the_first_evaluation_of_a_replayed_closure():
    model, trainer, losses = Graphed(), tb.Trainer(max_epochs=1), []
    trainer.on("batch_end")(lambda output: losses.append(output["loss"].item()))
    trainer.fit(model, [3], optimizers=TwoPass(model.parameters()))
    assert losses == [3]


def test_each_optimizer_keeps_its_own_loss():
    class Two(Graphed):
        def training_step(self, batch, optimizer_idx):
            return super().training_step(batch + optimizer_idx)

    model, trainer, seen = Two(), tb.Trainer(max_epochs=1), []
    trainer.on("batch_end")(lambda output: seen.extend(map(float, output["losses"].values())))
    trainer.fit(model, [3], optimizers=[torch.optim.SGD([model.w], 0) for _ in range(2)])
    assert seen == [3, 4]


def test_gradients_accumulate_outside_a_graphs_memory(monkeypatch):
    class Model(Graphed):
        def training_step(self, batch):
            return IntoBuffer.apply(self.w, None, self.memory) * batch

    monkeypatch.setattr(torch, "compile", lambda step, mode: step)
    trainer = tb.Trainer([Accumulate(2), Compile(mode="reduce-overhead")], max_epochs=1)
    trainer.fit(model := Model(), [2, 6, 10, 20])
    assert model.w.item() == -(2 + 6) / 2 - (10 + 20) / 2


def test_the_passes_of_one_batch_accumulate_outside_a_graphs_memory(monkeypatch):
    class Model(Graphed):
        def training_step(self, batch):
            return IntoBuffer.apply(self.w, None, self.memory) * batch.mean()

    monkeypatch.setattr(torch, "compile", lambda step, mode: step)
    plugins = [MicroBatch(1, check=False), Compile(mode="reduce-overhead")]
    tb.Trainer(plugins, max_epochs=1).fit(model := Model(), torch.tensor([[2.0, 6], [10, 20]]))
    assert model.w.item() == -(2 + 6) / 2 - (10 + 20) / 2
