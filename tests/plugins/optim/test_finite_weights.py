import math

import pytest
import torch
from torch import nn

import trainbus as tb
from support import Scalar
from trainbus_distributed import DDP, FSDP


class Unread(Scalar):
    """The batch 1.0 gives a row a NaN gradient from a finite loss, and no other batch reads it."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(2))

    def training_step(self, batch):
        return self.w[1].abs().sqrt() if batch else self.w[0] * 1


class UnreadByHand(Unread):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


@pytest.mark.parametrize("model", [Unread, UnreadByHand])
@pytest.mark.parametrize(("limits", "step"), [({"max_epochs": 9}, 4), ({"max_steps": 2}, 2)])
def test_a_nan_weight_fails_the_fit_though_every_loss_was_finite(model, limits, step):
    with pytest.raises(FloatingPointError, match=f"parameter w turned NaN .* steps 0 and {step}"):
        tb.Trainer(**limits).fit(model(), [0.0, 1.0, 0.0, 0.0])


def test_a_fit_that_is_stopped_early_is_checked():
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("step_end")(lambda: trainer.stop())
    with pytest.raises(FloatingPointError, match="parameter w"):
        trainer.fit(Unread(), [1.0, 0.0, 0.0])


def test_a_long_epoch_does_not_run_to_its_end():
    trainer = tb.Trainer(max_epochs=1)
    with pytest.raises(FloatingPointError, match="parameter w"):
        trainer.fit(Unread(), [1.0, *[0.0] * 5000])
    assert trainer.progress.step < 1100


def test_an_infinity_is_allowed_only_where_the_fit_began_with_one():
    model = Unread()
    model.w.data[1] = -math.inf
    tb.Trainer(max_epochs=1).fit(model, [0.0])
    assert model.w.tolist() == [-1, -math.inf]
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("transform_gradients")(lambda model: model.w.grad.fill_(math.inf) is None or None)
    with pytest.raises(FloatingPointError, match="parameter w"):
        trainer.fit(Unread(), [0.0])


@pytest.mark.parametrize("strategy", [DDP, FSDP])
def test_every_rank_fails_even_if_only_one_holds_the_nan(pair, strategy):
    def train(rank):
        with pytest.raises(FloatingPointError) as caught:
            tb.Trainer([strategy()], max_steps=1).fit(Unread(), [1.0, 0.0])
        return str(caught.value)

    assert all("parameter w" in message for message in pair(train))
