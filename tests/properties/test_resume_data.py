"""With data of any kind, a resume is bit-identical or warned, and an exact one is never warned."""

import contextlib
import functools
import itertools
import pickle
import random
import warnings

import datasets
import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils import data as td
from torchdata.stateful_dataloader import StatefulDataLoader

import trainbus as tb
from support import Killed

ROWS, BATCH, EPOCHS = 24, 6, 3
SHARED = random.Random()


class Private:
    def __init__(self):
        self._parts = {"noise": np.random.default_rng(0)}

    def __call__(self, x):
        return x + self._parts["noise"].random()


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, x):
        return x + torch.rand((), generator=self.generator).item()


class Ramp:
    """Its memory is a number, which no search for generators finds."""

    calls = 0

    def __call__(self, x):
        self.calls += 1
        return x + self.calls / 100


class Cache(dict):
    """It has a memory that does not matter."""

    def __call__(self, x):
        return self.setdefault(x, x / 2)


class Lazy:
    rng = None

    def __call__(self, x):
        self.rng = self.rng or random.Random(0)
        return x + self.rng.random()


def cycling():
    offsets = itertools.cycle(range(97))
    return lambda x: x + next(offsets)


def closure():
    draw = random.Random(0).random
    return lambda x: x + draw()


def shared():
    SHARED.seed(0)
    return lambda x: x + SHARED.random()


TRANSFORMS = {
    "none": lambda: float,
    "global": lambda: lambda x: x + random.random(),
    "global torch": lambda: lambda x: x + torch.rand(()).item(),
    "private": Private,
    "slots": Slotted,
    "partial": lambda: functools.partial(lambda rng, x: x + rng.random(), random.Random(0)),
    "closure": closure,
    "module global": shared,
    "lazy": Lazy,
    "ramp": Ramp,
    "cycle": cycling,
    "cache": Cache,
}


class Rows(td.Dataset):
    def __init__(self, transform):
        self._transform = transform

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return {"x": self._transform(int(index))}


class Remembering(td.Sampler):
    passes = 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        yield from random.Random(self.passes).sample(range(ROWS), ROWS)
        self.passes += 1


SAMPLERS = {
    "in order": td.SequentialSampler,
    "random": td.RandomSampler,
    "replacement": lambda rows: td.RandomSampler(rows, True, generator=torch.Generator()),
    "subset": lambda rows: td.SubsetRandomSampler(range(ROWS)),
    "weighted": lambda rows: td.WeightedRandomSampler(range(1, ROWS + 1), ROWS),
    "distributed": lambda rows: td.DistributedSampler(rows, 1, 0),
    "remembering": lambda rows: Remembering(),
}


@functools.cache
def table():
    return datasets.Dataset.from_dict({"x": list(map(float, range(ROWS)))})


def build_loader(source, sampler, transform, stateful):
    kind, change = StatefulDataLoader if stateful else td.DataLoader, TRANSFORMS[transform]()
    if source == "own":
        return kind(rows := Rows(change), BATCH, sampler=SAMPLERS[sampler](rows))

    def collate(rows):
        return {"x": torch.tensor([change(row["x"]) for row in rows])}

    if source == "map":
        return kind(table(), BATCH, sampler=SAMPLERS[sampler](table()), collate_fn=collate)
    stream = table().to_iterable_dataset(2)
    stream = stream.shuffle(seed=1, buffer_size=8) if source == "shuffled stream" else stream
    return kind(stream, BATCH, collate_fn=collate)


def train(data, dropout, kill_at=None, saved=None):
    """Return the batches that were seen and the final weights, or else the saved state."""
    tb.seed_everything(0 if saved is None else 1)
    net, trainer, seen = torch.nn.Linear(1, 1), tb.Trainer(max_epochs=EPOCHS, **ALONE), []

    @trainer.provide("training_step")
    def step(batch):
        seen.append(batch["x"].tolist())
        x = batch["x"].float().div_(ROWS)[:, None]  # A step may change its batch in place.
        return net(torch.dropout(x, 0.2, dropout)).square().mean()

    @trainer.on("save_point")
    def kill():
        points.append(pickle.dumps(trainer.state_dict()) if len(points) == kill_at else None)
        if points[-1]:
            raise Killed

    points = []
    if saved is not None:
        trainer.load_state_dict(pickle.loads(saved))
    with contextlib.suppress(Killed):
        trainer.fit(net, build_loader(*data), optimizers=torch.optim.SGD(net.parameters(), 0.1))
    return seen, points[-1] or [p.tolist() for p in net.parameters()]


ALONE = {"disable": ["progress", "metrics"]}
DATA = st.tuples(
    st.sampled_from(["own", "own", "map", "stream", "shuffled stream"]),
    st.sampled_from(list(SAMPLERS)),
    st.sampled_from(list(TRANSFORMS)),
    st.booleans(),
)


@settings(max_examples=settings().max_examples // 6)
@given(DATA, st.booleans(), st.sampled_from(range(13)))
@example(("shuffled stream", "in order", "none", True), False, 5)
@example(("shuffled stream", "in order", "none", False), True, 6)
@example(("stream", "in order", "global torch", False), True, 7)
@example(("own", "remembering", "none", False), False, 4)
@example(("own", "remembering", "none", False), False, 9)
@example(("own", "random", "ramp", True), True, 9)
@example(("own", "in order", "ramp", True), True, 3)
@example(("stream", "in order", "cycle", True), False, 4)
@example(("stream", "in order", "ramp", True), False, 3)
@example(("own", "random", "lazy", False), True, 9)
@example(("own", "in order", "lazy", True), False, 0)
@example(("own", "random", "cycle", False), False, 9)
def test_a_resume_is_warned_if_and_only_if_it_is_not_exact(data, dropout, kill_at):
    with warnings.catch_warnings(record=True, action="always") as caught:
        whole = train(data, dropout)
        before, saved = train(data, dropout, kill_at)
        after, weights = train(data, dropout, saved=saved)
    warned = [str(w.message) for w in caught if "resume" in str(w.message)]
    exact = (before + after, weights) == whole
    assert exact != bool(warned), warned
    if data[1] != "remembering" and data[2] not in ("ramp", "cycle"):
        assert exact
