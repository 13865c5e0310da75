"""The three plugins on two real ranks."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import trainbus as tb
from plugins.batching.text import VOCABULARY, Text, Watch, batch_of, data, plain
from plugins.distributed.sharded import Model, refusal, rows, whole
from trainbus_accumulate import Accumulate
from trainbus_batching import FastLoader, MicroBatch, Regroup
from trainbus_distributed import DDP, FSDP, ZeRO

STRATEGIES = {
    "ddp": lambda: DDP(timeout=60),
    "zero": lambda: ZeRO(timeout=60),
    "fsdp": lambda: FSDP(
        wrap=lambda module: getattr(module, "num_embeddings", 0) == VOCABULARY, timeout=60
    ),
}
PLUGINS = {
    "regroup": lambda: [Regroup(pass_cost=2)],
    "micro-batch": lambda: [MicroBatch(2)],
    "both": lambda: [MicroBatch(2), Regroup(pass_cost=2)],
}
strategies = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


@pytest.mark.parametrize(
    ("strategy", "plugins"),
    [
        pytest.param(*case, marks=() if case == ("ddp", "both") else pytest.mark.slow)
        for case in itertools.product(STRATEGIES, PLUGINS)
    ],
)
def test_ranks_with_other_cuts_and_uneven_data_give_one_process_s_weights(strategy, plugins, pair):
    # Rank 0 has nothing to trim at first, and rank 1 has no batch in the last window.
    own = [batch_of("tokens", [4, 4], seed) for seed in (0, 1)] + data("tokens", [5, 5, 3])
    other = data("tokens", [5, 5, 4], seed=9)

    def fit(rank):
        listed = [*PLUGINS[plugins](), STRATEGIES[strategy](), Accumulate(2), watch := Watch()]
        trainer, model = tb.Trainer(listed, max_epochs=2), Text("tokens")
        metrics = trainer.fit(model, [own, other][rank], [own, other][rank])
        return whole(model), metrics["val_loss"], len(watch.shapes)

    expected = Text("tokens")
    optimizer = expected.configure_optimizers()
    expected.configure_optimizers = lambda: optimizer
    for _ in range(2):
        for at in (0, 2, 4):
            plain(expected, own[at : at + 2] + other[at : at + 2], window=4)
    losses = [expected.loss(batch) for batch in own + other]
    mean = sum(loss.item() * count for loss, count in losses) / sum(count for _, count in losses)
    for (weights, loss, count), batches in zip(pair(fit), (own, other), strict=True):
        torch.testing.assert_close(weights, whole(expected), rtol=0, atol=1e-9)
        assert loss == pytest.approx(mean)
        assert count > 2 * len(batches)


@strategies
@pytest.mark.slow
def test_a_sharded_loaders_uneven_last_batch_keeps_its_weight(strategy, pair):
    lengths = [1, 9, 2, 8, 3, 9, 1, 7, 8, 1, 9, 2, 1, 9, 2]

    def collate(indices):
        everything = batch_of("sequences", lengths)
        return {key: value[indices] for key, value in everything.items()}

    def fit(rank):
        plugins = [STRATEGIES[strategy](), Regroup(pass_cost=2), Accumulate(2)]
        trainer, model = tb.Trainer(plugins, max_epochs=1), Text()
        trainer.fit(model, loader := DataLoader(range(15), 4, collate_fn=collate))
        return whole(model), torch.cat(trainer.predict(model, loader))

    plain(expected := Text(), [collate(list(range(15)))], 1)
    predictions = expected(collate(list(range(15)))).detach()
    for result in pair(fit):
        torch.testing.assert_close(result, (whole(expected), predictions), rtol=0, atol=1e-9)


@strategies
@pytest.mark.slow
def test_every_rank_refuses_auto_and_an_unknown_weight(strategy, pair):
    def fit(rank):
        return [
            refusal(
                tb.Trainer([plugin, STRATEGIES[strategy]()], max_epochs=1).fit,
                Text("tokens", weighted=False),
                data("tokens", seed=rank),
            )
            for plugin in (MicroBatch("auto"), Regroup(pass_cost=2))
        ]

    for auto, unknown in pair(fit):
        assert "Give a number, as in MicroBatch(8)" in auto
        assert "weight is unknown" in unknown


@pytest.mark.slow
def test_a_fast_loader_gives_each_rank_its_own_share_in_either_order_and_in_a_second_fit(pair):
    def fit(plugins):
        trainer, model = tb.Trainer(plugins, max_epochs=1), Model()
        loader = DataLoader(rows(21, torch.float64), 4, shuffle=True)
        trainer.fit(model, loader, loader)
        trainer.max_epochs = 2
        trainer.fit(model, loader, loader)
        fast = trainer.loaders["train"][None].dataset is not loader.dataset
        assert fast == (len(plugins) == 2)
        return whole(model), trainer.predict(model, DataLoader(loader.dataset, 4)), torch.rand(1)

    def all_three(rank):
        return [fit([DDP()]), fit([FastLoader(), DDP()]), fit([DDP(), FastLoader()])]

    for expected, *found in pair(all_three):
        torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0)
