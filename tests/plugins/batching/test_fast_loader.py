"""FastLoader gives the loader's own batches and draws."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import trainbus as tb
from plugins.batching.text import Watch
from support import Killed, Regressor, assert_same_weights, batches, dataset, network, plain_loop
from trainbus_batching import FastLoader
from trainbus_checkpoint import Checkpoint

SUBSETS = {
    "all": lambda whole: whole,
    "split": lambda whole: data.random_split(whole, [9, 4])[0],
    "tensor": lambda whole: data.Subset(whole, torch.arange(12, 2, -1)),
    "numpy": lambda whole: data.Subset(whole, np.arange(-5, 5)),
    "nested": lambda whole: data.Subset(data.Subset(whole, range(2, 13)), [7, 0, 0, -1, 3, 4]),
}
ORDERS = {
    "in order": lambda rows, size: {"batch_size": size},
    "shuffled": lambda rows, size: {"batch_size": size, "shuffle": True, "drop_last": True},
    "own generator": lambda rows, size: {
        "batch_size": size, "shuffle": True, "generator": torch.Generator().manual_seed(3),
    },
    "weighted": lambda rows, size: {
        "batch_size": size, "sampler": data.WeightedRandomSampler(range(1, rows + 1), 7),
    },
    "own batches": lambda rows, size: {"batch_sampler": [[1, 0], [2] * size, torch.tensor([4])]},
}  # fmt: skip


def prepared(loader, **options):
    trainer = tb.Trainer([FastLoader(**options), watch := Watch()])
    return trainer.hook.prepare_loader(loader, "train"), watch.notices


def two_epochs(loader):
    seen = [(batch, [x.stride() for x in batch], torch.rand(1)) for _ in "12" for batch in loader]
    return seen, len(loader), torch.get_rng_state()


@settings(max_examples=settings().max_examples // 8)
@given(
    st.sampled_from(list(SUBSETS)), st.sampled_from(list(ORDERS)), st.integers(2, 5), st.booleans()
)
def test_batches_and_random_streams_are_the_loaders_own(subset, order, size, on_device):
    def build():
        torch.manual_seed(0)
        tensors = torch.randn(13, 2, 3, 2), torch.randn(13, 5)[:, :3], torch.arange(13) > 5
        part = SUBSETS[subset](data.TensorDataset(*tensors))
        return data.DataLoader(part, **ORDERS[order](len(part), size))

    expected = two_epochs(build())
    fast, notices = prepared(own := build(), on_device=on_device)
    found = two_epochs(fast)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (type(found[0][0][0]), fast is own, notices) == (list, False, [])


def test_no_row_is_read_alone_in_the_process_or_in_a_worker(monkeypatch):
    expected = list(data.DataLoader(dataset(), 5))
    monkeypatch.setattr(data.TensorDataset, "__getitem__", None)
    for workers in (0, 1):
        fast, _ = prepared(data.DataLoader(dataset(), 5, num_workers=workers))
        torch.testing.assert_close(list(fast), expected, rtol=0, atol=0)


class Augmenting(data.TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] + 1


CHANNELS_LAST = torch.ones(4, 3, 2, 2).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (batches(), "it is a list"),
        (data.DataLoader(Augmenting(torch.ones(4))), "its dataset is a Augmenting"),
        (data.DataLoader(dataset(), collate_fn=list), "default collate"),
        (data.DataLoader(dataset(), batch_size=None), "default collate"),
        (data.DataLoader(dataset(), num_workers=1, persistent_workers=True), "keeps its workers"),
        (data.DataLoader(data.TensorDataset(CHANNELS_LAST)), "channels-last"),
    ],
)
def test_any_other_loader_is_left_alone_with_a_notice(loader, reason):
    result, (notice,) = prepared(loader)
    assert result is loader
    assert reason in notice


def test_workers_with_data_on_the_device_and_a_bad_index_are_errors():
    with pytest.raises(tb.ConfigurationError, match="num_workers=0"):
        prepared(data.DataLoader(dataset(), num_workers=1), on_device=True)
    with pytest.raises(IndexError, match="0 to 24 for 24 rows"):
        list(prepared(data.DataLoader(dataset(), batch_sampler=[[0, 24]]))[0])


@pytest.mark.parametrize(("order", "first"), [("shuffled", True), ("own generator", False)])
def test_a_resume_in_mid_epoch_is_the_plain_loop(order, first, tmp_path):
    def loader():
        return data.DataLoader(data.Subset(dataset(), range(12)), **ORDERS[order](12, 2))

    def fit(plugins, kill_at=None):
        checkpoint = Checkpoint(tmp_path, every_steps=1, resume=True)
        trainer = tb.Trainer([*plugins, checkpoint], max_epochs=3)

        @trainer.on("batch_start")
        def kill():
            if (trainer.progress.epoch, trainer.progress.batch_idx) == kill_at:
                raise Killed

        trainer.fit(model := Regressor(dropout=0.3), loader(), loader())
        return model

    with pytest.raises(Killed):
        fit([FastLoader()] * first, kill_at=(1, 3))
    model, net = fit([FastLoader()]), network(0.3)
    assert_same_weights(model, plain_loop(net, torch.optim.SGD(net.parameters(), 0.1), loader(), 3))
