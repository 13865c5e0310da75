"""Live sources are not replayed, and other data is passed over quickly."""

import contextlib
import itertools
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import trainbus as tb
from plugins.resume.scripts import assert_equal, killed_at, trainer_of
from support import Scalar
from trainbus_checkpoint import TimeLimit
from trainbus_report import Progress
from trainbus_resume import Live, Saved

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def count(folder):
    """Count a call in a file, where no resume sees it, and where workers can."""
    with (folder / "calls").open("a") as file:
        file.write(".")


def counted(folder):
    calls = len((folder / "calls").read_text())
    (folder / "calls").unlink()
    return calls


class World:
    def __init__(self, folder):
        self.position, self.folder = 0.0, folder

    def step(self, action):
        count(self.folder)
        self.position += action
        return torch.tensor([self.position])


class SavedWorld(World):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def acting(net, world):
    while True:
        with torch.no_grad():
            action = net(torch.tensor([world.position])).tanh().item()
        yield world.step(action + torch.rand(()).item())


class Declared(IterableDataset):
    live = True

    def __init__(self, world):
        self.world = world

    def __iter__(self):
        while True:
            yield self.world.step(torch.rand(()).item())


def wandering(world):
    while True:
        yield world.step(torch.rand(()).item())


SOURCES = {
    "declared": lambda net, world: DataLoader(Declared(world), None),
    "wrapped": lambda net, world: Live(wandering(world)),
    "found by its calls of the model": acting,
    "found by a saved object": lambda net, world: wandering(world),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_live_data_is_neither_replayed_nor_fetched_early(kind, tmp_path):
    def build():
        torch.manual_seed(0)
        net, world = nn.Linear(1, 1), (SavedWorld if "saved" in kind else World)(tmp_path)
        return net, world, torch.optim.SGD(net.parameters(), 1e-3)

    def script(folder, die_at):
        net, world, optimizer = build()
        plugins = [Saved(world=world)] if "saved" in kind else []
        trainer = trainer_of(folder, *plugins, die_at=die_at, max_steps=12)
        trainer.provide("training_step")(lambda batch: net(batch).square().mean())
        trainer.fit(net, SOURCES[kind](net, world), optimizers=optimizer)
        return net.weight, world.position

    found = killed_at([1, 5, 9], script, tmp_path / "run")
    assert counted(tmp_path) == 12
    net, world, optimizer = build()
    for batch in itertools.islice(SOURCES[kind](net, world), 12):
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
    assert_equal(found, (net.weight, world.position))


def test_a_pass_that_the_model_made_at_its_start_cannot_be_found_again_and_says_so(tmp_path):
    class Rollouts:
        def __iter__(self):
            return iter([net(torch.ones(1)).detach()] * 8)

    for steps in (3, 6):
        torch.manual_seed(0)
        net, trainer = nn.Linear(1, 1), trainer_of(tmp_path, max_steps=steps)
        trainer.provide("training_step")(lambda model, batch: model(batch).square().mean())
        with (
            pytest.warns(UserWarning, match="not exact") if steps == 6 else contextlib.nullcontext()
        ):
            trainer.fit(net, Rollouts(), optimizers=torch.optim.SGD(net.parameters(), 0.1))


class Rows(Dataset):
    def __init__(self, folder, noise):
        self.folder, self.noise = folder, noise

    def __len__(self):
        return 200

    def __getitem__(self, index):
        count(self.folder)
        return index + (torch.rand(()).item() > 0.99 if self.noise else 0.0)


@pytest.mark.parametrize(
    ("workers", "noise", "place", "most"),
    [
        ({}, False, 90, 5),
        ({}, True, 190, 5),
        ({"num_workers": 2}, False, 90, 16),
        ({"num_workers": 2, "persistent_workers": True}, False, 190, 24),
        ({"num_workers": 1, "persistent_workers": True}, False, 100, 24),
        ({"num_workers": 2}, True, 90, 110),  # These workers draw, so they are replayed.
    ],
    ids=str,
)
def test_a_late_resume_is_exact_and_loads_few_batches(workers, noise, place, most, tmp_path):
    def start(folder, steps):
        torch.manual_seed(0)
        trainer, seen = trainer_of(folder, max_steps=steps, saving={"every_steps": None}), []
        trainer.on("batch_start")(lambda batch: seen.append(batch.tolist()))
        trainer.fit(Scalar(), DataLoader(Rows(tmp_path, noise), 2, shuffle=True, **workers))
        return seen

    whole = start(tmp_path / "whole", 230)
    start(tmp_path / "run", place)
    counted(tmp_path)
    found = start(tmp_path / "run", place + 1)
    assert counted(tmp_path) <= 2 * most
    assert found + start(tmp_path / "run", 230) == whole[place:]


def test_without_replay_workers_a_plain_loader_gives_the_same_rows_quickly(tmp_path):
    def start(steps):
        saving, seen = {"every_steps": None, "replay_workers": False}, []
        trainer = trainer_of(tmp_path / "run", max_steps=steps, saving=saving)
        trainer.on("batch_start")(lambda batch: seen.append(batch[0].item()))
        trainer.fit(Scalar(), DataLoader(Rows(tmp_path, True), 2, num_workers=1))
        return seen, counted(tmp_path)

    start(90)
    (first,), loaded = start(91)
    assert (first in (180, 181), loaded <= 2 * 6) == (True, True)


class Stream(IterableDataset):
    def __init__(self, at_row):
        self.at_row = at_row

    def __iter__(self):
        for index in range(100):
            self.at_row(index)
            yield float(index)


def test_a_replay_shows_its_progress(tmp_path, capsys):
    for steps in (50, 51):
        progress = Progress(refresh_seconds=1e-9, line_seconds=1e-9)
        trainer_of(tmp_path, progress, max_steps=steps).fit(Scalar(), Stream(int))
    assert "finding the place in the data: batch 25/50" in capsys.readouterr().err


@pytest.mark.parametrize("ends_the_loader", [False, True])
def test_a_signal_ends_a_replay_and_loses_nothing(ends_the_loader, tmp_path):
    def at_row(index):
        count(tmp_path)
        if index == 20:
            os.kill(os.getpid(), signal.SIGTERM)
            if ends_the_loader:  # A worker that is still starting has no handler yet.
                raise RuntimeError("DataLoader worker exited unexpectedly")

    trainer_of(tmp_path, max_steps=90).fit(Scalar(), Stream(int))
    with pytest.raises(SystemExit, match="143"):
        trainer_of(tmp_path, max_steps=99).fit(Scalar(), Stream(at_row))
    assert counted(tmp_path) == 21
    trainer_of(tmp_path, max_steps=99).fit(model := Scalar(), Stream(int))
    assert model.w.item() == -sum(range(99))


def test_a_job_whose_replay_takes_all_its_time_says_so(tmp_path, monkeypatch):
    trainer_of(tmp_path, max_steps=90).fit(Scalar(), Stream(int))
    (tmp_path / "calls").touch()
    monkeypatch.setattr("time.monotonic", lambda: (tmp_path / "calls").stat().st_size)
    trainer = trainer_of(tmp_path, TimeLimit(30, reserve=0), max_steps=99)
    with pytest.raises(tb.ConfigurationError, match=r"beyond step 90.*more time"):
        trainer.fit(Scalar(), Stream(lambda _: count(tmp_path)))
    assert counted(tmp_path) == 30


def test_rollouts_that_the_model_collects_at_an_epochs_start_are_resumed(tmp_path):
    def script(folder, die_at):
        torch.manual_seed(0)
        net, rows = nn.Linear(1, 1), torch.rand(8, 1) + (die_at or 0)  # These are never used.
        trainer = trainer_of(folder, die_at=die_at, max_epochs=3)
        trainer.on("epoch_start")(lambda: rows.copy_(net(torch.randn(8, 1)).detach()))
        trainer.provide("training_step")(lambda batch: net(batch[0]).square().mean())
        data = DataLoader(TensorDataset(rows), 2, shuffle=True)
        trainer.fit(net, data, optimizers=torch.optim.SGD(net.parameters(), 0.1))
        return net.weight

    assert_equal(killed_at([2, 7], script, tmp_path / "a"), script(tmp_path / "b", None))


def test_a_generator_that_feeds_the_model_its_own_output_gets_a_warning(tmp_path):
    def unrolled(net):
        state = torch.ones(1)
        while True:
            yield (state := net(state).detach())

    def start(steps):
        net, trainer = nn.Linear(1, 1), trainer_of(tmp_path, max_steps=steps)
        trainer.provide("training_step")(lambda batch: net(batch).square().mean())
        trainer.fit(net, unrolled(net), optimizers=torch.optim.SGD(net.parameters(), 0.1))

    start(3)
    with pytest.warns(UserWarning, match="variables cannot be saved"):
        start(6)
