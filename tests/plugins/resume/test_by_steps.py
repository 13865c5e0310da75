"""Training with no epoch's end in sight, and `Mix`."""

import collections
import itertools
import math
import random

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import trainbus as tb
from plugins.resume.scripts import assert_equal, killed_at, rates_of, take, trainer_of
from plugins.resume.test_script_wins import Flat
from support import Killed, Scalar, Unsized
from trainbus_accumulate import Accumulate
from trainbus_batching import Mix
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP
from trainbus_metrics import EarlyStopping

ENDLESS = {"endless": lambda: itertools.repeat(1.0), "long": lambda: [1.0] * 100}


def steps_in(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("*.ckpt"))


@pytest.mark.parametrize("data", ENDLESS)
def test_a_validation_stands_for_an_epochs_end(data, tmp_path):
    trainer = tb.Trainer([Checkpoint(tmp_path, keep=None)], max_steps=8, validate_every=2)
    rates = rates_of(trainer)
    trainer.fit(Flat(), ENDLESS[data](), [0])
    assert [rate for (rate,) in rates] == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    assert steps_in(tmp_path) == [2, 4, 6, 8]


def test_where_epochs_end_they_still_count(tmp_path):
    trainer = tb.Trainer([Checkpoint(tmp_path, keep=None)], max_steps=12, validate_every=2)
    rates = rates_of(trainer)
    trainer.fit(Flat(), [1.0] * 4, [0])
    assert ([rate for (rate,) in rates], steps_in(tmp_path)) == ([1] * 8 + [0.5] * 4, [4, 8, 12])


@pytest.mark.parametrize("kind", [lambda name: Checkpoint("run", monitor=name), EarlyStopping])
def test_a_misspelt_monitor_shows_at_the_first_validation(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = tb.Trainer([kind("val_los")], max_steps=500, validate_every=3)
    with pytest.raises(tb.ConfigurationError, match="'val_los', which has not been logged"):
        trainer.fit(Flat(), itertools.repeat(1.0), [0])
    assert trainer.progress.step == 3


@pytest.mark.parametrize(
    ("options", "saved"),
    [({}, [3, 6, 7]), ({"every_steps": 5}, [3, 5, 7]), ({"every_seconds": math.inf}, [7])],
)
def test_no_run_goes_more_than_half_an_hour_without_a_save(options, saved, tmp_path, monkeypatch):
    trainer = tb.Trainer([Checkpoint(tmp_path, keep=None, **options)], max_steps=7)
    monkeypatch.setattr("time.monotonic", lambda: 600.0 * trainer.progress.step)
    trainer.fit(Scalar(), itertools.repeat(1.0))
    assert steps_in(tmp_path) == saved


def test_a_mix_follows_its_weights_and_goes_through_each_loader_whole():
    mix = Mix({"a": DataLoader(range(6), 2, shuffle=True), "b": [7], "c": [8]}, [3, 1, 0])
    drawn = take(mix, 2000)
    counts = collections.Counter(name for name, _ in drawn)
    assert (counts["c"], counts["a"]) == (0, pytest.approx(1500, abs=4 * math.sqrt(2000 * 3 / 16)))
    passes = torch.cat([batch for name, batch in drawn if name == "a"][:300]).view(-1, 6).tolist()
    assert {tuple(sorted(one)) for one in passes} == {tuple(range(6))}
    assert len(set(map(tuple, passes))) > 50


def test_a_mix_draws_nothing_from_the_global_streams_and_goes_by_its_seed():
    def first(**options):
        loaders = {"a": DataLoader(range(99), shuffle=True), "b": DataLoader(Shuffled())}
        return str(take(Mix(loaders, **options), 20))

    before = torch.get_rng_state(), random.getstate()
    assert first() == first() == first(seed=torch.initial_seed()) != first(seed=5)
    assert (torch.equal(before[0], torch.get_rng_state()), before[1]) == (True, random.getstate())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1]],), "a dict of loaders"),
        (({},), "a dict of loaders"),
        (({"a": iter([1])},), "cannot start again"),
        (({"a": [1]}, [1, 2]), "one for each"),
        (({"a": [1]}, {"b": 1}), "one for each"),
        (({"a": [1], "b": [1]}, [1]), r"weights\['b'\]"),
        (({"a": [1]}, [-1]), r"weights\['a'\]"),
        (({"a": [1]}, [0]), "are 0"),
        (({"a": []},), "'a' is empty"),
    ],
)
def test_a_mix_refuses_bad_input(arguments, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        take(Mix(*arguments), 1)


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.rand(()).item() + random.random()


class Shuffled(IterableDataset):
    def __iter__(self):
        rows = list(range(7))
        while rows:  # It draws as it goes, from the stream that the step draws from too.
            yield float(rows.pop(torch.randint(len(rows), ()).item()))


class Reshuffling:
    def __init__(self, rows):
        self.rows = list(rows)

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


class Continuing:
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position % 5 + random.random()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


PARTS = {
    "sampler with a memory": lambda: DataLoader(Noisy(), 3, sampler=Reshuffling(range(10))),
    "own state": Continuing,
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 3, True, generator=torch.Generator()),
    "workers": lambda: DataLoader(Noisy(), 2, True, num_workers=2, persistent_workers=True),
    "stream": lambda: DataLoader(Shuffled(), 2),
    "iterable": lambda: Unsized([1.0, 2.0, 3.0]),
}


class Mixed(Scalar):
    def training_step(self, batch):
        name, values = batch
        return (super().training_step(values) - torch.rand(()) - len(name)) ** 2 / 500


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", PARTS)
def test_a_mix_resumes_to_the_plain_loop(kind, tmp_path):
    def mix():
        return Mix({kind: PARTS[kind](), "list": [0.5, 1.5]}, [3, 1], seed=1)

    def script(folder, die_at):
        tb.seed_everything(die_at or 0 if folder.exists() else 0)
        trainer_of(folder, die_at=die_at, max_steps=16).fit(model := Mixed(), mix())
        return model.w

    tb.seed_everything(0)
    optimizer = (plain := Mixed()).configure_optimizers()
    for batch in itertools.islice(mix(), 16):
        optimizer.zero_grad()
        plain.training_step(batch).backward()
        optimizer.step()
    assert_equal(killed_at([2, 5, 11], script, tmp_path / "run"), plain.w)


def test_a_mix_loses_no_batch_of_a_window_in_which_a_loader_fails(tmp_path):
    class Failing(Dataset):
        def __init__(self, bad):
            self.bad = bad

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return 1 / (index != self.bad) * 2.0**index

    def start(bad):
        trainer = trainer_of(tmp_path, Accumulate(2), max_steps=4)
        trainer.on("transform_batch")(lambda batch: batch[1])
        trainer.fit(model := Scalar(), Mix({"a": DataLoader(Failing(bad))}))
        return model.w.item()

    with pytest.raises(ZeroDivisionError):
        start(bad=5)
    assert start(bad=None) == -255 / 2


def test_a_late_resume_of_a_mix_loads_nothing_twice(tmp_path, capfd):
    class Printing(Noisy):
        def __getitem__(self, index):
            print("loaded")
            return float(index)

    for steps in (27, 28):
        capfd.readouterr()
        trainer_of(tmp_path, max_steps=steps).fit(Mixed(), Mix({"a": DataLoader(Printing())}))
    assert capfd.readouterr().out.count("loaded") == 1


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_the_ranks_choose_alike_share_each_pass_out_and_resume(kind, pair, tmp_path):
    def mix():
        rows = DataLoader(range(7), shuffle=True) if kind == "indexed" else DataLoader(Shuffled())
        return Mix({"a": rows, "b": [10, 11, 12]})

    def run(rank):
        seen = []

        def script(folder, die_at):
            torch.manual_seed(rank)
            trainer = trainer_of(folder, DDP(), die_at=die_at, max_steps=12)
            trainer.on("batch_start")(lambda batch: seen.append((batch[0], int(batch[1]))))
            trainer.fit(Mixed(), mix())

        killed_at([3, 8], script, tmp_path)
        return seen

    steps = list(zip(*pair(run), strict=True))
    torch.manual_seed(0)
    alone = [(name, int(batch)) for name, batch in take(mix(), 100)]
    assert [[name for name, _ in step] for step in steps] == [[name] * 2 for name, _ in alone[:12]]
    for wanted in "ab":
        together = [row for step in steps for name, row in step if name == wanted]
        assert together == [row for name, row in alone if name == wanted][: len(together)]


def test_the_weights_that_a_hook_has_given_a_mix_are_resumed(tmp_path):
    def script(folder, die_at):
        trainer, mix = (
            trainer_of(folder, die_at=die_at, max_steps=8),
            Mix({"a": [1], "b": [9]}, [1, 0]),
        )
        trainer.on("transform_batch")(lambda batch: batch[1])

        @trainer.on("step_end")
        def turn():
            if trainer.progress.step == 2:
                mix.weights = {"a": 0, "b": 1}

        trainer.fit(model := Scalar(), mix)
        return model.w.item()

    assert killed_at([4], script, tmp_path) == -2 - 6 * 9


def test_a_stream_that_ends_with_the_last_step_still_ends_its_epoch_after_a_kill(tmp_path):
    ends = []

    def script(dies):
        trainer = trainer_of(tmp_path, Accumulate(2), max_steps=1)

        @trainer.on("epoch_end")
        def end():
            if dies:
                raise Killed
            ends.append(trainer.progress.step)

        trainer.fit(Scalar(), Unsized([1]))

    with pytest.raises(Killed):
        script(dies=True)
    script(dies=False)
    script(dies=False)
    assert ends == [1]
