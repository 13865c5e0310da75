import pytest
import torch

import trainbus as tb
from support import Manual, Scalar, batches
from trainbus_accumulate import Accumulate
from trainbus_distributed import DDP, FSDP
from trainbus_optim import LossWeight

DATA = [[1.0], [], [2.0, 4.0, 9.0], [4.0]]  # The mean of the empty batch is NaN.


def test_a_window_gives_the_mean_over_what_was_counted():
    tb.Trainer([LossWeight(len), Accumulate(4)], max_epochs=1).fit(model := Scalar(), DATA)
    assert model.w.item() == pytest.approx(-20 / 5)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("strategy", [DDP, FSDP])
def test_the_counts_hold_over_ranks_in_either_order(pair, strategy, order):
    def train(rank):
        model = Scalar()
        model.w.data = torch.zeros(1)
        trainer = tb.Trainer([LossWeight(len), strategy(), Accumulate(2)][::order], max_epochs=1)
        trainer.provide("predict_step")(lambda: model.w.item())
        trainer.fit(model, DATA[2 * rank : 2 * rank + 2])
        return trainer.predict(model, [0, 1])[rank]

    assert pair(train) == pytest.approx([-20 / 5] * 2)


def test_what_cannot_work_is_refused():
    class Weighing(Scalar):
        def training_step(self, batch):
            return {"loss": self.w * 1, "loss_weight": 1}

    for count, model, said in [
        (len, Weighing(), "Keep one"),
        (len, Manual(), "manual optimization"),
        (lambda batch: -1, Scalar(), "LossWeight's function returned"),
    ]:
        with pytest.raises(tb.ConfigurationError, match=said):
            tb.Trainer([LossWeight(count)], max_epochs=1).fit(model, batches(1))
    with pytest.raises(tb.ConfigurationError, match="a function"):
        LossWeight("tokens")
