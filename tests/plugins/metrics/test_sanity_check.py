"""The sanity check finds a mistake at once, and otherwise leaves no trace."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from support import dataset
from trainbus_metrics import EarlyStopping, SanityCheck


class Noisy(tb.Module):
    """Its validation draws random numbers, counts in its saved state, and collects outputs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Dropout(0.3), nn.Linear(dataset()[0][0].numel(), 1).double())
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.count, self.sizes = 0, []

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state

    def training_step(self, batch):
        return self.net(batch[0].double()).square().mean()

    def evaluation_start(self):
        self.outputs = []

    def validation_step(self, batch):
        self.count += 1
        self.calls += 1
        self.outputs.append(self.training_step(batch) + torch.rand(()))
        self.log("val_loss", self.outputs[-1])

    def evaluation_end(self):
        self.sizes.append(len(self.outputs))
        self.report(self.sizes[-1])

    def report(self, size):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def run(model, *plugins):
    trainer, rows = tb.Trainer([*plugins, EarlyStopping("a/val_loss")], max_epochs=2), []
    trainer.on("metrics_ready")(_collector(rows))
    val = DataLoader(dataset(), 6, shuffle=True, generator=torch.Generator().manual_seed(3))
    trainer.fit(model, DataLoader(dataset(), 8, shuffle=True), {"a": val, "b": [*val][:1]})
    return rows, trainer.plugins["early-stopping"].state_dict()


def _collector(found):
    return lambda rows: found.extend(rows)


def test_it_runs_a_few_batches_first_and_changes_nothing():
    expected = run(plain := Noisy())
    sizes, checked = [], Noisy()
    checked.report = sizes.append
    assert run(checked, SanityCheck(3)) == expected
    assert (sizes, checked.sizes) == ([3 + 1, *plain.sizes], plain.sizes)
    assert (checked.count, checked.calls) == (plain.count, plain.calls)
    assert torch.equal(checked.net[1].weight, plain.net[1].weight)


def test_a_typo_shows_before_the_first_training_batch():
    class Typo(Noisy):
        def validation_step(self, batch):
            return self.nett(batch)

    with pytest.raises(AttributeError, match="in the sanity check"):
        run(model := Typo(), "sanity-check")
    assert model.trainer.progress.batches.ready == 0


def test_it_refuses_to_use_up_an_iterator():
    data = [*DataLoader(dataset(), 8)]
    with pytest.raises(tb.ConfigurationError, match="is an iterator"):
        tb.Trainer(["sanity-check"], max_epochs=1).fit(Noisy(), data, iter(data))
