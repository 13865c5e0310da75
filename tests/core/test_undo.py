"""All work that is to leave no trace puts back the same things, through `trainer.remember`."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
import trainbus_lightning
from support import Regressor, assert_same_weights, batches, mse, network, plain_loop
from trainbus_batching import MicroBatch
from trainbus_distributed import FSDP
from trainbus_lrfind import lr_find
from trainbus_metrics import SanityCheck
from trainbus_optim import SkipNonFinite
from trainbus_precision import Precision

pytestmark = pytest.mark.filterwarnings("ignore:The loss was still falling")
DATA = list(torch.randn(4, 8, 2, generator=torch.Generator().manual_seed(0)))


class Store:
    count = 0


class Everything(nn.Module):
    """Each call changes every kind of state that a model can have."""

    def __init__(self):
        super().__init__()
        tb.seed_everything(0)
        self.line, self.norm = nn.Linear(2, 1), nn.BatchNorm1d(2)
        self.register_buffer("written", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.number, self.flag, self.sizes, self.store = 0, False, [], Store()
        self.tensor, self.carried = torch.zeros(2), torch.zeros(2)
        self.generators = np.random.default_rng(0), torch.Generator(), random.Random(0)

    def get_extra_state(self):
        return self.store.count

    def set_extra_state(self, state):
        self.store.count = state

    def forward(self, x):
        self.written += 1
        self.unsaved.data += 1
        self.replaced = self.replaced + 1
        self.number, self.flag, self.carried = self.number + 1, not self.flag, self.carried + 1
        self.store.count += 1
        self.sizes.append(len(x))
        self.tensor.add_(1)
        self.draw()
        return self.line(self.norm(x)).square().mean()

    def draw(self):
        numpy, own, python = self.generators
        everyones = torch.rand(()).item(), random.random(), np.random.rand()  # noqa: NPY002
        return numpy.random(), torch.rand((), generator=own).item(), python.random(), *everyones

    def view(self, weights=True):
        tensors = dict([*self.named_buffers(), *(self.named_parameters() if weights else ())])
        tensors |= {"tensor": self.tensor, "carried": self.carried}
        plain = {"number": self.number, "flag": self.flag, "sizes": list(self.sizes)}
        plain |= {"extra state": self.store.count, "draws": self.draw(), "mode": self.training}
        return plain | {name: value.tolist() for name, value in tensors.items()}


class Steps:
    def __init__(self, most_rows=8):
        super().__init__()
        self.net, self.most_rows, self.lr, self.batch_size = Everything(), most_rows, 0.01, 2

    def training_step(self, batch):
        loss = self.net(batch)
        if len(batch) > self.most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss

    def validation_step(self, batch):
        self.net(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Model(Steps, tb.Module):
    pass


class LightningModel(Steps, pl.LightningModule):
    def train_dataloader(self):
        return DataLoader(torch.cat(DATA), self.batch_size)


def after_a_step(model, *plugins):
    tb.Trainer(plugins, max_steps=1).fit(model, DATA)
    return model.net.view()


def untouched():
    return Model().net.view()


def in_two_passes():
    return after_a_step(Model(), MicroBatch(4, check=False))


def finder(_pair):
    lr_find(tb.Trainer(), model := Model(), DATA, steps=15)
    return model.net.view(), untouched()


def sanity_check(_pair):
    trainer, model, seen = tb.Trainer([SanityCheck()], max_steps=1), Model(), []
    trainer.on("fit_start")(lambda: seen.append(model.net.view()))
    trainer.fit(model, DATA, DATA)
    return seen[0], untouched()


def batching_check(_pair):
    def build():
        model = Model()
        model.net.norm = nn.Identity()  # The check rightly refuses to cut a BatchNorm's batch.
        return model

    return after_a_step(build(), MicroBatch(4)), after_a_step(build(), MicroBatch(4, check=False))


def retry(_pair):
    return after_a_step(Model(4), MicroBatch("auto", check=False)), in_two_passes()


def rescue(_pair):
    trainer, model, seen = tb.Trainer(max_steps=1, validate_every=1), Model(), []
    trainer.on("eval_batch_end")(lambda batch_idx: trainer.interrupt() if batch_idx else None)
    trainer.on("rescue_point")(lambda: seen.append(model.net.view()))
    trainer.fit(model, DATA, DATA)
    return seen[0], after_a_step(Model())


def stand_in(pair):
    def train(rank):
        model = Model()
        model.net.norm, calls = nn.Identity(), []
        model.net.line.register_forward_hook(lambda *_: calls.append(1))
        trainer, seen = tb.Trainer([FSDP(shard=False)], max_epochs=1), []
        trainer.on("step_end")(lambda: seen.append(model.net.view(weights=False)))
        trainer.fit(model, DATA[: 2 - rank])
        return len(calls), [view | {"draws": None} for view in seen]  # Looking draws, too.

    calls, views = pair(train)[1]
    assert calls == 2
    return views[1], views[0]


def lightning(search):
    def run(_pair):
        trainer = trainbus_lightning.Trainer(logger=False, enable_checkpointing=False, max_epochs=1)
        search(trainbus_lightning.Tuner(trainer), model := LightningModel())
        return model.net.view(), untouched()

    return run


OURS = finder, sanity_check, batching_check, retry, rescue, stand_in
WAYS = {way.__name__: way for way in OURS}
WAYS["lightning's rates"] = lightning(lambda tuner, model: tuner.lr_find(model, num_training=25))
WAYS["lightning's sizes"] = lightning(lambda tuner, model: tuner.scale_batch_size(model))


@pytest.mark.filterwarnings("ignore:.*BatchNorm", "ignore::FutureWarning")
@pytest.mark.parametrize("way", WAYS)
def test_every_undo_puts_back_every_kind_of_state(way, pair):
    found, expected = WAYS[way](pair)
    assert found == expected


def test_the_model_changes_all_that_it_shows():
    before, after = untouched(), after_a_step(Model())
    assert [name for name in before if before[name] == after[name]] == ["mode"]


@pytest.mark.parametrize("skipper", [SkipNonFinite, lambda: Precision("fp16", init_scale=4.0)])
def test_a_skipped_update_takes_the_buffers_back(skipper):
    def train(data):
        tb.Trainer([skipper()], max_epochs=1).fit(model := Model(), data)
        return {
            name: value.tolist() for name, value in model.named_buffers()
        }, model.net.store.count

    found, calls = train([DATA[0], DATA[1] * torch.nan])
    assert (found, calls) == (train(DATA[:1])[0], 2)


@pytest.mark.filterwarnings("ignore:`training_step` returned None")
def test_a_step_that_returns_nothing_keeps_what_it_wrote_to_buffers():
    model, trainer = Model(), tb.Trainer(max_epochs=1)
    trainer.provide("training_step")(lambda batch: model.net(batch) if batch is DATA[0] else None)
    plain = nn.Module()
    plain.net = model.net
    trainer.on("batch_start")(lambda: model.net.written.add_(10) and None)
    trainer.fit(plain, DATA[:2], optimizers=model.configure_optimizers())
    assert model.net.written == 21


def test_with_weights_it_covers_the_parameters_the_optimizer_and_the_modes():
    def train(trial):
        model = Regressor(lambda parameters: torch.optim.Adam(parameters, 0.1), dropout=0.5)
        (trainer := tb.Trainer(max_epochs=1)).fit(model, batches())
        if trial:
            with trainer.remember(weights=True):
                mse(model.net, batches()[0]).backward()
                trainer.optimizers[0].step()
                model.eval().requires_grad_(False)
        trainer.max_epochs = 2
        trainer.fit(model, batches())
        return model

    assert_same_weights(train(True), train(False))


class Observing(Regressor):
    """Its validation leaks into a BatchNorm, and its hooks write thresholds on purpose."""

    def __init__(self):
        super().__init__()
        self.net.insert(0, nn.BatchNorm1d(4))
        for name in ("seen", "threshold", "per_batch"):
            self.register_buffer(name, torch.zeros(()))

    def validation_step(self, batch):
        self.seen += 1
        self.net[0].train()(batch[0] * 9)

    def eval_batch_end(self):
        self.per_batch += 1

    def evaluation_end(self):
        self.threshold.copy_(self.seen)


def test_validation_leaves_the_buffers_but_for_what_its_hooks_write():
    tb.Trainer(max_epochs=2).fit(model := Observing(), batches(), batches(3))
    net = network()
    net.insert(0, nn.BatchNorm1d(4))
    plain_loop(net, torch.optim.SGD(net.parameters(), 0.1), batches() * 2)
    torch.testing.assert_close(model.net.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert (model.seen, model.threshold, model.per_batch) == (0, 3, 6)


class Table(nn.Module):
    """A cache whose key is in an attribute. It is either filled in place or replaced."""

    def __init__(self, in_place):
        super().__init__()
        self.register_buffer("rows", torch.zeros(64) if in_place else None, persistent=False)
        self.in_place, self.key = in_place, None

    def forward(self, count):
        if self.key != (count,) and self.in_place:
            self.rows.zero_()[:count] = torch.arange(count)
        elif self.key != (count,):
            self.rows = torch.arange(count)
        self.key = (count,)
        return self.rows[:count].tolist()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_cache_that_is_put_back_keeps_in_step_with_its_key(in_place):
    model, trainer = Regressor(), tb.Trainer(max_epochs=1)
    model.table = Table(in_place)
    trainer.on("validation_step")(lambda: model.table(5) and None)
    trainer.on("evaluation_end")(lambda: setattr(model.table, "best", 7))
    trainer.fit(model, batches(1), batches(1))
    assert (model.table(5), model.table.best) == ([0, 1, 2, 3, 4], 7)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["scripted", "lazy"])
def test_a_first_update_is_skipped_in_a_scripted_or_a_lazy_model(kind):
    def train(data):
        torch.manual_seed(0)
        norm = nn.LazyBatchNorm1d() if kind == "lazy" else nn.BatchNorm1d(2)
        net = nn.Sequential(norm, nn.Linear(2, 1))
        net = torch.jit.script(net) if kind == "scripted" else net
        trainer = tb.Trainer([SkipNonFinite()], max_epochs=1)
        for step in ("training_step", "validation_step"):
            trainer.provide(step)(lambda batch: net(batch).square().mean())
        trainer.fit(net, data, DATA, optimizers=torch.optim.SGD(net.parameters(), 0.1))
        return net.state_dict()

    torch.testing.assert_close(train([DATA[0] * torch.nan, *DATA]), train(DATA), rtol=0, atol=0)


def test_a_sweep_refuses_buffers_that_have_no_values_yet():
    model = Regressor()
    model.net.insert(0, nn.LazyBatchNorm1d(affine=False))
    with pytest.raises(tb.ConfigurationError, match="no values yet"):
        lr_find(tb.Trainer(), model, batches())
