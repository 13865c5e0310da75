"""State that training changes, outside the weights."""

import collections
import contextlib
import functools
import operator
import random
import tempfile

import numpy as np
import pytest
import torch
import torchmetrics
from opacus.accountants import RDPAccountant
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.utils.data import DataLoader, Dataset

import trainbus as tb
from plugins.resume.scripts import assert_equal, killed_at, trainer_of
from support import Killed, Scalar
from trainbus_distributed import DDP
from trainbus_resume import Saved

Hidden = collections.namedtuple("Hidden", "h c")


class Normalizer:
    def __init__(self):
        self.mean, self.count = np.zeros(2), 0


class Recurrent(tb.Module):
    seen = 0

    def __init__(self, scale=1.0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.rnn, self.dropout, self.scale = nn.LSTM(1, 2), nn.Dropout(0.0), scale
        self.hidden, self.total, self.helper = None, torch.zeros(()), Normalizer()
        self.recent, self.counts = collections.deque(maxlen=2), collections.Counter()
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)

    def training_step(self, batch):
        output, hidden = self.rnn(torch.tensor([[float(batch)]]), self.hidden)
        self.hidden, self.seen = Hidden(*(part.detach() for part in hidden)), self.seen + 1
        self.total.data += output.detach().sum()
        self.unsaved += 1
        self.dropout.p += 0.05
        self.hparams.scale *= 0.9
        self.recent.append(output.detach().mean())
        self.counts[batch] += 1
        self.helper.mean += self.seen
        self.last = torch.distributions.Normal(output, 1)  # No checkpoint can hold this.
        target = self.total + sum(self.recent) + self.unsaved + self.counts[batch]
        target = target * self.hparams.scale + self.helper.mean.sum() + self.seen
        return (self.dropout(output).sum() * self.scale - target / 50) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_what_a_models_attributes_carry_is_resumed(tmp_path):
    def script(folder, die_at):
        trainer_of(folder, die_at=die_at, max_epochs=3).fit(model := Recurrent(), [1, 2, 3])
        return model.state_dict()

    optimizer = (plain := Recurrent()).configure_optimizers()
    for batch in [1, 2, 3] * 3:
        optimizer.zero_grad()
        plain.training_step(batch).backward()
        optimizer.step()
    assert_equal(killed_at([1, 3, 7], script, tmp_path), plain.state_dict())


def test_an_attribute_that_training_never_changed_is_the_scripts(tmp_path):
    for epochs, scale in ((1, 1.0), (2, 3.0)):
        trainer_of(tmp_path, max_epochs=epochs).fit(model := Recurrent(scale), [1, 2])
    assert (model.scale, model.seen) == (3.0, 4)


def test_a_rewind_takes_the_attributes_back_to_before_their_first_change():
    trainer, model, states = tb.Trainer(max_steps=3), Recurrent(), []
    trainer.on("fit_start")(lambda: states.append(trainer.state_dict(copy=True)))

    @trainer.on("step_end")
    def go_back():
        if trainer.progress.step == 2 and states:
            trainer.rewind(states.pop())

    trainer.fit(model, [1, 2, 3])
    tb.Trainer(max_steps=3).fit(plain := Recurrent(), [1, 2, 3])
    assert_equal(model.state_dict(), plain.state_dict())


def test_each_rank_gets_its_own_attributes_back(pair, tmp_path):
    def run(rank):
        def script(folder, die_at):
            trainer = trainer_of(folder, DDP(), die_at=die_at, max_steps=5)
            trainer.fit(model := Recurrent(), [1 + rank, 4])
            return model.state_dict(), tuple(model.hidden)

        return killed_at([3], script, tmp_path / "a"), script(tmp_path / "b", None)

    for found, expected in pair(run):
        assert_equal(found, expected)


class Tally:
    def __init__(self, start, add):
        self.value, self.add = start(), add

    def batch_end(self, batch):
        self.value = self.add(self.value, batch)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


TALLIES = {
    "number": (int, lambda total, batch: total + batch),
    "tensor": (lambda: torch.zeros(3), lambda total, batch: total + batch),
    "keys": (dict, lambda seen, batch: seen | {f"{len(seen)}: {batch}": True}),
}


@pytest.mark.parametrize("kind", TALLIES)
def test_each_rank_gets_its_own_state_of_a_plugin_back(pair, kind, tmp_path):
    def run(rank):
        def script(folder, die_at):
            trainer = trainer_of(
                folder, tally := Tally(*TALLIES[kind]), DDP(), die_at=die_at, max_epochs=3
            )
            trainer.fit(Scalar(), [1 + rank, 4])
            return tally.value

        return killed_at([3], script, tmp_path)

    start, add = TALLIES[kind]
    for rank, found in enumerate(pair(run)):
        assert_equal(found, functools.reduce(add, [1 + rank, 4] * 3, start()))


def test_a_plugins_state_that_is_alike_on_all_ranks_is_saved_once(pair, tmp_path):
    def run(rank):
        tally = Tally(lambda: torch.rand(250_000, generator=torch.Generator()), operator.add)
        trainer_of(tmp_path, tally, DDP(shard=False), max_steps=1).fit(Scalar(), [1])

    pair(run)
    (file,) = tmp_path.glob("*.ckpt")
    assert 1e6 < file.stat().st_size < 1.2e6


class Fading(Dataset):
    """Its rows depend on its own counter, its transform's, and a level that a hook sets."""

    reads = level = 0

    def __init__(self):
        self.transform = Normalizer()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        self.transform.count += 2
        return float(index + self.reads + self.transform.count + self.level)


@pytest.mark.parametrize("kills", [[1], [4, 6], [11, 12, 17]], ids=str)
def test_what_a_datasets_attributes_carry_is_resumed(kills, tmp_path):
    def script(folder, die_at):
        torch.manual_seed(0)
        trainer, rows = trainer_of(folder, die_at=die_at, max_epochs=3), Fading()
        trainer.on("step_end")(lambda: setattr(rows, "level", trainer.progress.step**2))
        trainer.on("batch_start")(lambda batch: seen.append(batch.tolist()))
        trainer.fit(Scalar(), DataLoader(rows, 2, shuffle=True))

    seen, expected, rows = [], [], Fading()
    killed_at(kills, script, tmp_path)
    torch.manual_seed(0)
    for _ in range(3):
        for batch in DataLoader(rows, 2, shuffle=True):
            expected.append(batch.tolist())
            rows.level = len(expected) ** 2
    assert seen == expected


def test_what_is_set_up_on_first_use_is_set_up_again_and_no_secret_is_saved(tmp_path):
    class Lazy(Dataset):
        def __init__(self, stack):
            self.opened, self.stack = False, stack

        def __len__(self):
            return 4

        def __getitem__(self, index):
            if not self.opened:
                self.opened, self.file = True, self.stack(tempfile.TemporaryFile())  # noqa: SIM115
            return float(self.file.tell() + index)

    class Connecting(Scalar):
        def training_step(self, batch):
            self.api_key, self.urls = "Zq7x9-secret", ["https://me:Zq7x9@example.com/"]
            return super().training_step(batch)

    for steps in (3, 8):
        with contextlib.ExitStack() as stack:
            data = DataLoader(Lazy(stack.enter_context))
            trainer_of(tmp_path, max_steps=steps).fit(model := Connecting(), data)
    assert model.w.item() == -12
    assert not any(b"Zq7x9" in file.read_bytes() for file in tmp_path.glob("*.ckpt"))


def test_torchmetrics_wrappers_keep_their_history(tmp_path):
    class Tracking(Scalar):
        def __init__(self):
            super().__init__()
            self.tracker = torchmetrics.MetricTracker(torchmetrics.MeanMetric(), maximize=True)
            self.extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
            self.running = torchmetrics.wrappers.Running(torchmetrics.SumMetric(), window=3)

        def training_step(self, batch):
            self.tracker.increment()
            for metric in (self.tracker, self.extremes, self.running):
                metric.update(torch.tensor(batch))
            self.extremes.compute()
            return super().training_step(batch)

    def script(folder, die_at):
        trainer_of(folder, die_at=die_at, max_epochs=1).fit(model := Tracking(), [1.0, 9, 2, 4, 0])
        best = model.tracker.best_metric(return_step=True)
        return best, model.extremes.compute()["max"].item(), model.running.compute().item()

    assert killed_at([2, 4], script, tmp_path) == ((9, 1), 5, 6)


class Buffer:
    def __init__(self):
        self.rows = np.zeros(4)
        self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        self.generators.append(torch.Generator().manual_seed(0))

    def draw(self):
        *others, own = self.generators
        self.rows += [*(each.random() for each in others), torch.rand((), generator=own).item()]

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


def test_any_object_with_a_state_dict_is_saved_with_its_generators(tmp_path):
    def script(folder, die_at):
        trainer = trainer_of(folder, Saved(buffer=(buffer := Buffer())), die_at=die_at, max_steps=6)
        trainer.on("batch_start")(buffer.draw)
        trainer.on("epoch_start")(buffer.draw)
        trainer.fit(Scalar(), [1.0] * 4)
        return buffer.rows.tolist()

    plain = Buffer()
    for _ in range(6 + 2):
        plain.draw()
    assert killed_at([2, 5], script, tmp_path) == plain.rows.tolist()


def test_a_privacy_accountant_keeps_its_count(tmp_path):
    def script(folder, die_at):
        accountant = RDPAccountant()
        trainer = trainer_of(folder, Saved(accountant=accountant), die_at=die_at, max_steps=6)
        trainer.on("step_end")(lambda: accountant.step(noise_multiplier=1.0, sample_rate=0.1))
        trainer.fit(Scalar(), [1.0])
        return accountant.history

    assert killed_at([4], script, tmp_path) == [(1.0, 0.1, 6)]


def test_saved_refuses_what_it_could_not_restore(tmp_path):
    with pytest.raises(tb.ConfigurationError, match="Give it the methods"):
        Saved(rows=[])
    with contextlib.suppress(Killed):
        trainer_of(tmp_path, Saved(a=Buffer()), die_at=1, max_steps=2).fit(Scalar(), [1.0])
    with pytest.raises(tb.ConfigurationError, match="the same names"):
        trainer_of(tmp_path, Saved(b=Buffer()), max_steps=2).fit(Scalar(), [1.0])


@pytest.mark.parametrize("savable", [True, False])
def test_a_caches_key_is_never_restored_without_the_cache(savable, tmp_path):
    class Caching(Scalar):
        def __init__(self):
            super().__init__()
            self.size, self.cache = 0, {}

        def training_step(self, batch):
            if self.size < batch:
                self.size, self.cache[self.w.device] = batch, [1] if savable else range(1, 2)
            return self.w * self.cache[self.w.device][0]

    trainer_of(tmp_path, max_steps=2).fit(Caching(), [5])
    warned = pytest.warns(UserWarning, match="`size` goes with `cache`")
    with contextlib.nullcontext() if savable else warned:
        trainer_of(tmp_path, max_steps=4).fit(model := Caching(), [5])
    assert model.w.item() == -4


SCHEDULES = {
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 0.5**step),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, 0.1, total_iters=2), schedules.CosineAnnealingLR(o, 7)], [2]
    ),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, patience=2),
}


def step_by_hand(scheduler):
    scheduler.step(*[1.0] * isinstance(scheduler, schedules.ReduceLROnPlateau))


@pytest.mark.parametrize("place", ["attribute", "list", "saved"])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_scheduler_that_the_script_steps_is_resumed(kind, place, tmp_path):
    def script(folder, die_at):
        optimizer = torch.optim.SGD((model := Scalar()).parameters(), 0.1)
        scheduler = SCHEDULES[kind](optimizer)
        model.held = {"attribute": scheduler, "list": [scheduler]}.get(place)
        plugins = [Saved(scheduler=scheduler)] * (place == "saved")
        trainer = trainer_of(folder, *plugins, die_at=die_at, max_epochs=3)
        trainer.on("step_end")(lambda: step_by_hand(scheduler))
        trainer.fit(model, [1, 2, 3], optimizers=optimizer)
        return model.w

    optimizer = torch.optim.SGD((plain := Scalar()).parameters(), 0.1)
    scheduler = SCHEDULES[kind](optimizer)
    for batch in [1, 2, 3] * 3:
        optimizer.zero_grad()
        (plain.w * batch).backward()
        optimizer.step()
        step_by_hand(scheduler)
    assert_equal(killed_at([1, 3, 7], script, tmp_path), plain.w)


class OwnPlateau(schedules.ReduceLROnPlateau):
    pass


@pytest.mark.parametrize("kind", [schedules.ReduceLROnPlateau, OwnPlateau])
def test_a_plateau_scheduler_that_only_the_script_holds_is_refused(kind, tmp_path):
    optimizer = torch.optim.SGD((model := Scalar()).parameters(), 0.5)
    of_another_job = kind(torch.optim.SGD(Scalar().parameters(), 0.5))
    trainer_of(tmp_path / "none", max_epochs=1).fit(model, [1], optimizers=optimizer)
    scheduler = kind(optimizer)
    with pytest.raises(tb.ConfigurationError, match=r"Saved\(scheduler=scheduler\)"):
        trainer_of(tmp_path / "unsaved", max_epochs=1).fit(model, [1], optimizers=optimizer)
    assert model.w == -0.5
    del scheduler, of_another_job  # They had to live until here.


def test_a_scheduler_that_no_checkpoint_would_hold_is_refused(tmp_path):
    optimizer = torch.optim.SGD((model := Scalar()).parameters(), 0.5)
    scheduler = SCHEDULES["lambda"](optimizer)
    with pytest.raises(tb.ConfigurationError, match=r"Saved\(scheduler=scheduler\)"):
        trainer_of(tmp_path, max_epochs=1).fit(model, [1], optimizers=optimizer)
    assert model.w == 0
    # Once a fit has had the scheduler, the next may do without it.
    tb.Trainer(max_epochs=1).fit(model, [1], optimizers=([optimizer], [scheduler]))
    trainer_of(tmp_path, max_epochs=1).fit(model, [1], optimizers=optimizer)
    assert model.w == -0.75
