"""Regroup and MicroBatch against the plain loop, alone and together."""

import dataclasses
import itertools
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import trainbus as tb
from plugins.batching.text import PAD, TASKS, Counting, Text, Watch, batch_of, data, plain, sgd
from support import Killed, TwoPass, assert_same_weights
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch, Regroup
from trainbus_checkpoint import Checkpoint
from trainbus_optim import LossWeight
from trainbus_precision import Precision
from trainbus_speed import Compile

OPTIMIZERS = {
    "sgd": sgd,
    "two passes": lambda parameters: TwoPass(parameters, lr=0.3),
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2, history_size=1),
}
LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=5)


def looks_like_labelled_padding(batch):
    """Targets that are as wide as the inputs, and reach the end of every short one, are refused."""
    mask, labels = batch["attention_mask"], batch["labels"]
    short = mask[:, -1] == 0
    return mask.shape == labels.shape and short.any() and (labels[short, -1] >= 0).all()


@settings(max_examples=settings().max_examples // 6)
@given(
    task=st.sampled_from(TASKS),
    weighted=st.booleans(),
    lengths=st.lists(
        LENGTHS | st.lists(st.integers(1, 12), min_size=4, max_size=4), min_size=1, max_size=5
    ),
    width=st.sampled_from([None, None, 12]),
    window=st.integers(1, 4),
    cost=st.sampled_from([0, 2, 10, None, "off"]),
    rows=st.sampled_from([None, None, 1, 2, 3, "auto"]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    order=st.sampled_from([1, -1]),
)
def test_any_cut_gives_the_plain_loops_weights_and_loss_within_the_batches_memory(
    task, weighted, lengths, width, window, cost, rows, optimizer, order
):
    batches = [batch_of(task, each, at, width) for at, each in enumerate(lengths)]
    assume(task != "pairs" or not any(map(looks_like_labelled_padding, batches)))
    model, expected = (Text(task, weighted or None, OPTIMIZERS[optimizer]) for _ in range(2))
    plugins = [Accumulate(window), watch := Watch()]
    plugins += [Regroup(pass_cost=cost)] if cost != "off" else []
    plugins += [MicroBatch(rows)] if rows else []
    metrics = tb.Trainer(plugins[::order], max_epochs=1).fit(model, batches, batches)
    assert metrics["loss"] == pytest.approx(plain(expected, batches, window), rel=1e-6)
    assert_same_weights(model, expected, 1e-9)
    losses = [expected.loss(batch) for batch in batches]
    mean = sum(loss.item() * count for loss, count in losses) / sum(count for _, count in losses)
    assert metrics["val_loss"] == pytest.approx(mean, rel=1e-6)
    assert metrics["length"] == pytest.approx(np.mean([*itertools.chain(*lengths)]), rel=1e-6)
    assert not [notice for notice in watch.notices if "none had enough" not in notice]
    most = rows if isinstance(rows, int) else 100
    originals = [batch["input_ids"].shape for batch in batches]
    assert sum(size for size, _ in watch.shapes) == sum(map(len, lengths))
    for size, tokens in watch.shapes:
        assert size <= most
        assert any(tokens <= w and size * tokens <= min(r, most) * w for r, w in originals)


def passes(batches, *plugins, task="sequences"):
    trainer = tb.Trainer([*plugins, Accumulate(len(batches)), watch := Watch()], max_epochs=1)
    trainer.fit(Text(task), batches)
    return watch.shapes


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 10)
@given(st.lists(st.integers(1, 20), min_size=6, max_size=6), st.integers(0, 15))
def test_no_other_cut_of_the_sorted_rows_is_cheaper(lengths, cost):
    batches = [batch_of("sequences", lengths[at : at + 3], width=30) for at in (0, 3)]
    found = passes(batches, Regroup(pass_cost=cost, check=False))
    ordered, costs = sorted(lengths), []
    for cuts in itertools.product([False, True], repeat=5):
        bounds = [0, *itertools.compress(range(1, 6), cuts), 6]
        tokens = [(stop - start) * ordered[stop - 1] for start, stop in itertools.pairwise(bounds)]
        costs += [sum(tokens) + cost * len(tokens)] if max(tokens) <= 90 else []
    assert sum(cost + rows * width for rows, width in found) == min(costs)


def test_rows_of_several_batches_share_a_pass_and_the_longest_runs_first():
    batches = [batch_of("tokens", lengths) for lengths in ([2, 12, 2], [9, 2, 1])]
    assert passes(batches, Regroup(pass_cost=5), task="tokens") == [(2, 12), (4, 2)]


def test_rows_that_hold_an_image_are_never_more_than_in_a_batch():
    image = {"pixel_values": torch.zeros(3, 3, 16, 16)}
    batches = [batch_of("sequences", lengths) | image for lengths in ([2, 12, 2], [9, 2, 2])]
    assert max(rows for rows, _ in passes(batches, Regroup(pass_cost=5))) == 3


def test_batches_with_no_padding_are_left_bit_for_bit_with_a_notice():
    batches = [batch_of("tokens", [5] * 4, seed) for seed in range(4)]
    models = [Text("tokens", dropout=0.5) for _ in range(2)]
    for model, plugins in zip(models, ([], [Regroup()]), strict=True):
        torch.manual_seed(1)
        tb.Trainer([*plugins, Accumulate(2), watch := Watch()], max_epochs=1).fit(model, batches)
    assert_same_weights(*models)
    assert watch.notices == ["Regroup left every window as it was: none had enough padding."]


Pair = namedtuple("Pair", "tokens extras")


@dataclasses.dataclass(frozen=True)
class Extras:
    labels: torch.Tensor
    names: list
    numbers: np.ndarray
    source: str


@pytest.mark.parametrize(
    "plugin", [lambda: Regroup(lambda b: b.tokens != PAD, pass_cost=0), lambda: MicroBatch(2)]
)
def test_nested_batches_keep_their_types_and_each_rows_items(plugin):
    class Nested(Text):
        def training_step(self, batch):
            tokens, extras = batch
            assert extras.names == [str(n) for n in extras.numbers]
            assert extras.numbers.tolist() == extras.labels.tolist()
            assert (extras.source, len(tokens)) == ("web", len(extras.names))
            fields = {"input_ids": tokens, "attention_mask": tokens != PAD, "labels": extras.labels}
            return super().training_step(fields)

    def nested(batch):
        labels = batch["labels"]
        names = list(map(str, labels.tolist()))
        return Pair(batch["input_ids"], Extras(labels, names, labels.numpy(), "web"))

    trainer = tb.Trainer([plugin(), Accumulate(2)], max_epochs=1)
    trainer.fit(model := Nested(), list(map(nested, data())))
    plain(expected := Text(), data(), 2)
    assert_same_weights(model, expected, 1e-9)
    assert trainer.progress.batches.completed == 5


def test_features_that_happen_to_be_as_wide_as_the_tokens_stay_whole_also_after_a_resume(tmp_path):
    features = {"features": torch.ones(3, 7)}
    batches = [batch_of("sequences", lengths) | features for lengths in ([9, 1, 1], [7, 1, 1])]
    widths = set()
    for steps in (1, 2):
        plugins = [Regroup(pass_cost=1), Checkpoint(tmp_path, resume=True), watch := Watch()]
        trainer = tb.Trainer(plugins, max_steps=steps)
        trainer.on("training_step")(lambda batch: widths.add(batch["features"].shape[1]))
        trainer.fit(Text(), batches)
    assert (widths, watch.shapes) == ({7}, [(1, 7), (2, 1)])


def test_a_resumed_run_with_dropout_is_the_whole_one_bit_for_bit(tmp_path):
    def fit(folder, kill_at=None):
        checkpoint = Checkpoint(tmp_path / folder, every_steps=1, resume=True)
        plugins = [MicroBatch(4), Regroup(pass_cost=3), Accumulate(2), checkpoint]
        trainer = tb.Trainer(plugins, max_epochs=2)

        @trainer.on("batch_start")
        def kill():
            if trainer.progress.step == kill_at:
                raise Killed

        model = Counting("pairs", dropout=0.3)
        return trainer.fit(model, data("pairs"), data("pairs")), model

    with pytest.raises(Killed):
        fit("cut", kill_at=4)
    (resumed, model), (whole, expected) = fit("cut"), fit("whole")
    assert resumed == whole
    assert_same_weights(model, expected)


def test_the_loss_weight_plugin_counts_each_pass():
    plugins = [Regroup(pass_cost=2), LossWeight(lambda batch: (batch["labels"] >= 0).sum())]
    trainer = tb.Trainer([*plugins, Accumulate(2)], max_epochs=1)
    trainer.fit(model := Text("tokens", weighted=False), data("tokens"))
    plain(expected := Text("tokens"), data("tokens"), 2)
    assert_same_weights(model, expected, 1e-9)


def test_each_optimizer_gets_the_whole_window_of_its_own_loss():
    class Two(Text):
        def training_step(self, batch, optimizer_idx):
            return self.loss(batch)[0] * (optimizer_idx + 1)

        def configure_optimizers(self):
            self.places.requires_grad_(False)
            return [sgd(self.head.parameters()), sgd(self.words.parameters())]

    for plugins, model in zip(([], [Regroup(pass_cost=2)]), models := [Two(), Two()], strict=True):
        tb.Trainer([*plugins, Accumulate(2)], max_epochs=1).fit(model, data())
    assert_same_weights(*models, 1e-9)


@pytest.mark.parametrize("mode", ["bf16", "fp16"])
@pytest.mark.parametrize("order", [1, -1])
def test_mixed_precision_passes_the_check_and_trains_to_its_rounding(mode, order):
    plugins = [Regroup(pass_cost=2), Precision(mode, init_scale=8), Accumulate(2), watch := Watch()]
    model = Text("tokens").float()
    tb.Trainer(plugins[::order], max_epochs=1).fit(model, data("tokens"), data("tokens"))
    plain(expected := Text("tokens"), data("tokens"), 2)
    assert_same_weights(model.double(), expected, 5e-3)
    assert len(watch.shapes) > 5
    assert not watch.notices


@pytest.mark.slow
def test_a_compiled_step_is_regrouped_and_so_is_its_evaluation():
    torch.compiler.reset()
    plugins = [Regroup(pass_cost=4), Compile(backend="eager", dynamic=True, evaluation=True)]
    batches = [batch_of("sequences", [2, 9, 3, 8])]

    class Simple(Text):
        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self(batch), batch["labels"])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

    metrics = tb.Trainer([*plugins, watch := Watch()], max_epochs=1).fit(
        model := Simple(), batches, batches
    )
    plain(expected := Text(), batches)
    assert_same_weights(model, expected, 1e-9)
    assert metrics["val_loss"] == pytest.approx(expected.loss(batches[0])[0].item())
    assert (watch.shapes, watch.notices) == ([(2, 9), (2, 3)], [])


@pytest.mark.parametrize("on_epoch", [False, True])
def test_a_value_logged_before_the_cut_does_not_fix_the_weight_of_the_passes(on_epoch):
    trainer, model = tb.Trainer(max_epochs=1), nn.Linear(1, 1)
    trainer.on("batch_start")(lambda: trainer.log("early", 0.0, on_epoch=on_epoch))
    trainer.provide("cut_window")(
        lambda batches: (
            (
                batches[0][0, 0].item() == 1
                and [tb.Pass(part, {0: len(part) / 4}) for part in batches[0].split([1, 3])]
            )
            or None
        )
    )

    @trainer.provide("training_step")
    def step(batch):
        trainer.log("mean", batch.mean(), on_step=True, on_epoch=on_epoch)
        return model(batch).mean()

    batches = [torch.zeros(4, 1)] * 2 + [torch.tensor([[1.0], [5.0], [5.0], [5.0]])]
    metrics = trainer.fit(model, batches, optimizers=torch.optim.SGD(model.parameters()))
    assert metrics["mean_step" if on_epoch else "mean"] == 4
