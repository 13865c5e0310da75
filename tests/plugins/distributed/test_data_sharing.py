"""Data that all ranks have is shared out, a rank's own is kept, and a mixture is refused."""

import contextlib
import itertools
import random
import warnings

import datasets
import pytest
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

import trainbus as tb
from plugins.distributed.sharded import FULLY, Model, each, plain, refusal, rows, whole
from plugins.distributed.test_collectives import PLAIN
from support import Killed, Scalar
from trainbus_batching import Mix
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP

ROWS = torch.arange(22.0)


class Stream(IterableDataset):
    def __init__(self, items, shuffle=False):
        self.items, self.shuffle = items, shuffle

    def __iter__(self):
        order = list(range(len(self.items)))
        if self.shuffle:
            random.shuffle(order)
        worker = torch.utils.data.get_worker_info()
        return (
            self.items[at] for at in (order[worker.id :: worker.num_workers] if worker else order)
        )


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        yield from self.loader


class Rewinding:
    """It is its own iterator, counts its epochs, and refills one buffer."""

    def __init__(self, values):
        self.values, self.buffer, self.epoch = values, torch.zeros(2), 0

    def __iter__(self):
        self.at, self.epoch = 0, self.epoch + 1
        return self

    def __next__(self):
        if self.at == len(self.values):
            raise StopIteration
        self.at += 2
        return self.buffer.copy_(self.values.roll(2 * self.epoch)[self.at - 2 : self.at])


class Endless:
    """Each epoch takes the next batches of one iterator."""

    def __init__(self, values, length):
        self.batches, self.length = itertools.cycle(values.split(1)), length

    def __len__(self):
        return self.length

    def __iter__(self):
        return itertools.islice(self.batches, self.length)


class ByRank(Wrapped):
    def __len__(self):
        return len(self.loader) // 2

    def __iter__(self):
        return itertools.islice(self.loader, dist.get_rank(), None, 2)


def table(shards):
    stream = datasets.Dataset.from_dict({"x": ROWS.tolist()}).to_iterable_dataset(shards)
    return stream.shuffle(seed=0, buffer_size=5)


def interleaved():
    parts = zip(ROWS.chunk(2), (2, 3), strict=True)
    tables = [
        datasets.Dataset.from_dict({"x": x.tolist()}).to_iterable_dataset(n) for x, n in parts
    ]
    return datasets.interleave_datasets(
        tables, stopping_strategy="all_exhausted_without_replacement"
    )


def column(rows):
    return torch.tensor([row["x"] for row in rows])


def seen_in(data, epochs=2, **options):
    trainer, seen = tb.Trainer([DDP(timeout=30, **options)], max_epochs=epochs), []
    trainer.on("epoch_start")(lambda: seen.append([]))
    trainer.on("batch_start")(lambda batch: seen[-1].extend(batch.tolist()))
    trainer.fit(Scalar(), data)
    return seen, trainer.total_steps


SAME = {
    "list": lambda: list(ROWS.split(2)),
    "tuple": lambda: ROWS.split(2),
    "stream": lambda: DataLoader(Stream(ROWS), 2),
    "shuffled stream": lambda: DataLoader(Stream(ROWS, shuffle=True), 2),
    "stream with a worker": lambda: DataLoader(Stream(ROWS, True), 2, num_workers=1),
    "wrapped loader": lambda: Wrapped(DataLoader(ROWS, 2, shuffle=True)),
    "wrapped workers": lambda: Wrapped(
        DataLoader(ROWS, 2, True, num_workers=1, persistent_workers=True)
    ),
    "own iterator": lambda: Rewinding(ROWS),
    "held iterator": lambda: Endless(ROWS, 22),
    "datasets, by file": lambda: DataLoader(table(6), 2, collate_fn=column),
    "datasets, interleaved": lambda: DataLoader(interleaved(), 2, collate_fn=column),
    "datasets, by row": lambda: DataLoader(table(1), 2, collate_fn=column),
}


@pytest.mark.parametrize("kind", SAME)
def test_data_that_all_ranks_have_counts_once(ranks, kind):
    def train(rank):
        random.seed()  # The script has set no seed.
        torch.seed()
        return seen_in(SAME[kind]())

    results = ranks(train)
    for epoch in zip(*(seen for seen, _ in results), strict=True):
        assert sorted(itertools.chain(*epoch)) == ROWS.tolist()
        assert all(epoch)
    if kind in ("list", "wrapped loader"):
        assert {total for _, total in results} == {2 * -(-11 // ranks.size)}
    if "shuffled" in kind or "wrapped" in kind or "datasets, by" in kind:
        assert results[0][0][0] != results[0][0][1]


def test_a_generator_is_shared_out_with_the_batches_that_were_compared(pair):
    found = pair(lambda rank: seen_in((batch for batch in ROWS.split(2)), 1)[0])
    assert found == [[torch.cat(ROWS.split(2)[rank::2]).tolist()] for rank in (0, 1)]


OWN = {
    "list": lambda rank: list(ROWS[rank::2].split(2)),
    "list with one batch in common": lambda rank: [ROWS[:1], *ROWS[1 + rank : 21 : 2].split(1)],
    "generator": lambda rank: (row[None] for row in ROWS[rank::2]),
    "stream": lambda rank: DataLoader(Stream(ROWS[rank::2], shuffle=True), 2),
    "wrapper that skips": lambda rank: ByRank(DataLoader(ROWS, 1)),
    "wrapped sampler": lambda rank: Wrapped(DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS))),
    "wrapped workers": lambda rank: Wrapped(
        DataLoader(ROWS[rank::2], 2, True, num_workers=1, persistent_workers=True)
    ),
    "own iterator": lambda rank: Rewinding(ROWS[:20][rank::2]),
    "held iterator": lambda rank: Endless(ROWS[rank::2], 4),
    "tensor": lambda rank: DataLoader(ROWS[rank::2], 2, shuffle=True),
    "subset": lambda rank: DataLoader(Subset(ROWS, range(rank, 22, 2)), 2, shuffle=True),
    "sampler": lambda rank: DataLoader(ROWS, 2, sampler=SubsetRandomSampler(range(rank, 22, 2))),
    "datasets": lambda rank: DataLoader(
        split_dataset_by_node(table(2), rank, 2), 2, collate_fn=column
    ),
    "own batch sampler": lambda rank: DataLoader(
        ROWS, batch_sampler=[[at] for at in range(rank, 22, 2)]
    ),
    "sampler that asks for the rank": lambda rank: DataLoader(ROWS, 2, sampler=ByRank(range(22))),
    "dataset that asks for the rank": lambda rank: DataLoader(Strided(), 2),
    "split of its own share": lambda rank: DataLoader(Subset(ROWS[rank::2], range(9)), 2),
    "table of texts": lambda rank: DataLoader(
        split_dataset_by_node(
            datasets.Dataset.from_dict({"x": list(map(str, range(10, 50)))}), rank, 2
        ),
        2,
        collate_fn=lambda rows: torch.tensor([float(row["x"]) for row in rows]),
    ),
    "drawn by seed": lambda rank: (torch.manual_seed(rank), Wrapped(Drawn()))[1],
}


class Strided:
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return ROWS[2 * index + dist.get_rank()]


class Drawn:
    def __len__(self):
        return 3

    def __iter__(self):
        return (torch.rand(2) for _ in range(3))


@pytest.mark.parametrize("kind", OWN)
def test_a_ranks_own_share_is_read_as_with_shard_false(pair, kind):
    def train(rank, shard):
        tb.seed_everything(0)
        return seen_in(OWN[kind](rank), 1 if kind == "generator" else 2, shard=shard)

    for default, untouched in pair(lambda rank: (train(rank, True), train(rank, False))):
        assert default == untouched


MANY = torch.rand(200, 3, generator=torch.Generator().manual_seed(0))
SPLITS = {
    "random_split": lambda: DataLoader(random_split(MANY, [150, 50])[0], 5),
    "indexed tensor": lambda: DataLoader(TensorDataset(MANY[torch.randperm(200)[:100]]), 5),
    "mask": lambda: DataLoader(MANY[torch.rand(200) < 0.8], 5),
    "shuffled files": lambda: DataLoader([f"{at}.png" for at in torch.randperm(200).tolist()], 5),
    "sampler": lambda: DataLoader(
        MANY, sampler=SubsetRandomSampler(torch.randperm(200)[:150].tolist())
    ),
    "own sampler": lambda: DataLoader(
        part := random_split(MANY, [150, 50])[0], sampler=DistributedSampler(part)
    ),
    "list": lambda: [MANY[at] for at in torch.randperm(200)[:150]],
    "added noise": lambda: DataLoader(TensorDataset(MANY, torch.rand(200)), 5),
    "labels alone": lambda: DataLoader(torch.randint(3, (200,)), 5),
}


@pytest.mark.parametrize("kind", SPLITS)
def test_random_splits_that_differ_are_refused_and_one_seed_mends_them(pair, kind):
    def train(rank, seed):
        torch.manual_seed(seed)
        trainer, model = tb.Trainer([DDP(timeout=30)], max_steps=1), nn.Linear(1, 1)
        trainer.provide("training_step")(lambda: model.weight.sum())
        trainer.fit(model, SPLITS[kind](), optimizers=torch.optim.SGD(model.parameters()))
        return trainer.progress.step

    for message, steps in pair(lambda rank: (refusal(train, rank, rank), train(rank, 0))):
        assert "seed_everything" in message
        assert steps == 1


def test_a_datasets_stream_that_is_shuffled_without_a_seed_is_refused(pair):
    found = pair(lambda _: refusal(seen_in, DataLoader(table(1).shuffle(), 2, collate_fn=column)))
    assert all("shuffle(seed=0)" in message for message in found)


def test_a_mix_shares_out_only_the_loaders_that_all_ranks_have(pair):
    def train(rank):
        loaders = {"own": DataLoader(ROWS[rank:20:2]), "common": DataLoader(100 + ROWS[:20])}
        trainer, seen = tb.Trainer([DDP(timeout=30)], max_steps=40), {name: [] for name in loaders}
        trainer.on("batch_start")(lambda batch: seen[batch[0]].append(batch[1].item()))
        trainer.provide("training_step")(lambda model: model.weight.sum())
        model = nn.Linear(1, 1)
        trainer.fit(model, Mix(loaders, seed=0), optimizers=torch.optim.SGD(model.parameters()))
        return {name: rows[:10] for name, rows in seen.items()}

    shares = [ROWS[rank:20:2] for rank in (0, 1)]
    assert pair(train) == [{"own": s.tolist(), "common": (100 + s).tolist()} for s in shares]


def test_rounding_does_not_make_data_other_data(pair):
    def train(rank):
        return len(seen_in(DataLoader(MANY[:, 0] * (1 + rank * 2e-7), 10), 1)[0][0])

    assert pair(train) == [100, 100]


def test_a_list_follows_its_changes_if_the_ranks_make_the_same(pair):
    def train(rank, alike):
        data, seen = list(ROWS[:4].split(1)), []
        trainer = tb.Trainer([DDP(timeout=30)], max_epochs=2)
        trainer.on("epoch_start")(lambda: data.reverse() if alike or rank else None)
        trainer.on("batch_start")(lambda batch: seen.extend(batch.tolist()))
        trainer.fit(Scalar(), data)
        return seen

    assert pair(lambda rank: train(rank, True)) == [[3, 1, 0, 2], [2, 0, 1, 3]]
    assert all("changed it differently" in m for m in pair(lambda r: refusal(train, r, False)))


@each(PLAIN, FULLY)
@pytest.mark.parametrize(("count", "drop_last"), [(13, False), (17, False), (15, True)])
def test_a_stream_gives_one_processs_weights_and_predictions(pair, kind, count, drop_last):
    def loader(size):
        return DataLoader(Stream(rows(count, torch.float64)), size, drop_last=drop_last)

    def train(rank):
        trainer, model = tb.Trainer([kind()], max_epochs=2), Model()
        trainer.fit(model, loader(4))
        return whole(model), [trainer.predict(model, data) for data in (loader(4), [*loader(4)])]

    weights, predictions = zip(*pair(train), strict=True)
    kind.assert_close(weights, expected := plain(Model(), [*loader(8)] * 2))
    wanted = [expected.predict_step(batch) for batch in loader(4)]
    torch.testing.assert_close(predictions, ([wanted] * 2,) * 2, rtol=0, atol=1e-8)


# A resume cannot see persistent workers inside a wrapper, in one process either, and warns.
@pytest.mark.parametrize("kind", [kind for kind in SAME if kind != "wrapped workers"])
def test_shared_data_resumes_exactly(pair, kind, tmp_path):
    def train(rank, folder, last=None):
        tb.seed_everything(0)
        saving = Checkpoint(tmp_path / folder, every_steps=1, resume=True)
        trainer, seen = tb.Trainer([DDP(timeout=30), saving], max_epochs=2), {}

        @trainer.on("batch_start")
        def note(batch):
            if trainer.progress.step == last:
                raise Killed
            seen[trainer.progress.step] = batch.tolist()

        with (
            warnings.catch_warnings(action="ignore"),
            pytest.raises(Killed) if last else contextlib.nullcontext(),
        ):
            trainer.fit(Scalar(), SAME[kind]())
        return seen

    def both(rank):
        return train(rank, "a", 2) | train(rank, "a", 8) | train(rank, "a"), train(rank, "b")

    for resumed, uninterrupted in pair(both):
        assert resumed == uninterrupted
