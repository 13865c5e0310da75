"""What cannot be cut exactly is refused before the first update, and the check leaves no trace."""

import copy
import re

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainbus as tb
from plugins.batching.text import Counting, Text, Watch, batch_of, data, plain, sgd
from support import Manual, assert_same_weights, batches
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch, Regroup
from trainbus_precision import Precision

both = pytest.mark.parametrize(
    "plugin",
    [lambda **o: Regroup(pass_cost=2, **o), lambda **o: MicroBatch(4, **o), MicroBatch],
    ids=["regroup", "4 rows", "auto"],
)


def refusal(plugins, model, given):
    trainer = tb.Trainer([*plugins, Accumulate(2)], max_epochs=1)
    with pytest.raises(tb.ConfigurationError) as raised:
        trainer.fit(model, given)
    assert trainer.progress.step == 0
    return str(raised.value)


class Contrastive(Text):
    def loss(self, batch):
        vectors = self(batch)
        return F.cross_entropy(vectors @ vectors.T, torch.arange(len(vectors))), len(vectors)


class Summing(Text):
    def loss(self, batch):
        loss, count = super().loss(batch)
        return loss * count, count


class ByRows(Text):
    def loss(self, batch):
        return super().loss(batch)[0], len(batch["labels"])


class Unmasked(Text):
    def pool(self, hidden, mask):
        return hidden.mean(1)


class Normalized(Text):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4).double()

    def pool(self, hidden, mask):
        return self.norm(super().pool(hidden, mask))


@both
@pytest.mark.parametrize(
    ("model", "task", "advice"),
    [
        (lambda: Text("tokens", weighted=False), "tokens", "weight is unknown"),
        (Summing, "sequences", "if it is a sum, return the mean"),
        (lambda: ByRows("tokens"), "tokens", '"loss_weight" is not the number'),
        (lambda: Contrastive(weighted=True), "sequences", "couples rows"),
        (Normalized, "sequences", "BatchNorm 'norm'"),
    ],
)
def test_a_loss_that_a_cut_would_change_is_refused_with_the_cause(plugin, model, task, advice):
    assert advice in refusal([plugin()], model(), data(task))


@pytest.mark.parametrize("others", [list, lambda: [Precision("bf16")]])
def test_a_model_that_reads_the_padding_is_refused_even_if_its_first_loss_hides_that(others):
    model = Unmasked().float()
    nn.init.zeros_(model.head.weight)
    nn.init.zeros_(model.head.bias)
    said = refusal([Regroup(pass_cost=2), *others()], model, data())
    assert "a gradient that is off" in said
    assert "depends on the padding" in said


def test_padding_that_first_comes_in_a_later_window_is_checked_then():
    trainer = tb.Trainer([Regroup(pass_cost=2), MicroBatch(2)], max_epochs=1)
    with pytest.raises(tb.ConfigurationError, match="depends on the padding"):
        trainer.fit(Unmasked(), [batch_of("sequences", [4] * 4), *data()])
    assert trainer.progress.step == 1


def changed(change, task="tokens"):
    return [batch | change(batch) for batch in data(task)]


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (lambda: changed(lambda b: {k: v.flip(1) for k, v in b.items()}), "Pad on the right"),
        (lambda: changed(lambda b: {"labels": b["input_ids"]}), "Set those labels to -100"),
        (lambda: changed(lambda b: {"edges": torch.ones(2, 5)}), "['edges'] is a Tensor of shape"),
        (lambda: changed(lambda b: {"graph": object()}), "['graph'] is a object"),
        (lambda: changed(lambda b: {"attention_mask": torch.ones(6, 3, 3)}), "rows by tokens"),
        (lambda: batches(), "Regroup(mask=lambda batch"),
    ],
)
def test_data_that_cannot_be_trimmed_is_refused_with_the_fix(given, advice):
    assert advice in refusal([Regroup()], Text("tokens"), given())


@both
def test_manual_optimization_is_refused(plugin):
    with pytest.raises(tb.ConfigurationError, match="manual optimization"):
        tb.Trainer([plugin()], max_epochs=1).fit(Manual(), batches())


def test_a_limit_that_another_cut_would_ignore_is_refused():
    trainer = tb.Trainer([MicroBatch(2)], max_epochs=1)
    trainer.provide("cut_window")(lambda: None)
    with pytest.raises(tb.ConfigurationError, match="could not limit the passes"):
        trainer.fit(Text(), data())


def test_a_frozen_batch_norm_is_exact_and_a_live_one_can_be_accepted():
    model, expected = Normalized(), Normalized()
    model.norm.eval()
    expected.norm.eval()
    tb.Trainer([Regroup(pass_cost=2)], max_epochs=1).fit(model, data())
    plain(expected, data())
    assert_same_weights(model, expected, 1e-9)
    tb.Trainer([MicroBatch(3, check=False)], max_epochs=1).fit(model := Normalized(), data())
    assert model.norm.num_batches_tracked == 9


@both
def test_the_check_leaves_no_trace(plugin):
    def fit(check):
        model, trainer = Counting(dropout=0.4), tb.Trainer([plugin(check=check)], max_epochs=1)
        model.history, model.calls, model.total = {"rows": []}, 0, torch.zeros(())
        seen, count = [], 0

        @trainer.provide("training_step")
        def step(batch):
            nonlocal count
            count += 1
            seen.append(len(batch["labels"]))
            model.history["rows"].append(count)
            model.calls += 1
            model.total += 1
            batch["labels"].add_(1).remainder_(12)
            return Counting.training_step(model, batch)

        vars(model)["training_step"] = None
        metrics = trainer.fit(model, data())
        kept = seen, count, model.history, model.calls, model.total.item()
        return model, (metrics, kept, trainer.progress, torch.rand(1).item())

    (model, checked), (expected, unchecked) = fit(True), fit(False)
    assert checked == unchecked
    assert_same_weights(model, expected)
    assert all(module.training for module in model.modules())


def test_a_step_that_is_random_without_dropout_is_checked_and_cut():
    class Noisy(Text):
        def pool(self, hidden, mask):
            return super().pool(hidden + torch.randn_like(hidden), mask)

    trainer = tb.Trainer([Regroup(pass_cost=2), watch := Watch()], max_epochs=1)
    trainer.fit(Noisy(), data())
    assert trainer.progress.step == 5
    assert len(watch.shapes) > 5
    assert not watch.notices


def test_reentrant_checkpointing_is_checked():
    class Recomputing(Unmasked):
        def pool(self, hidden, mask):
            return checkpoint(super().pool, hidden, mask, use_reentrant=True)

    assert "depends on the padding" in refusal([Regroup(pass_cost=2)], Recomputing(), data())


def test_a_lazy_layer_is_initialized_by_the_first_real_pass():
    class Lazy(Text):
        def __init__(self):
            super().__init__()
            self.head = nn.LazyLinear(12, dtype=torch.float64)

    tb.Trainer([Regroup(pass_cost=2)], max_epochs=1).fit(model := Lazy(), data())
    plain(expected := Lazy(), data())
    assert_same_weights(model, expected, 1e-9)


class LogsByRows(Text):
    """It logs a mean over tokens for the epoch, and does not say how many there were."""

    def __init__(self, name):
        super().__init__("tokens", configure=sgd)
        self.logged_as, self.average = name, torchmetrics.MeanMetric()

    def training_step(self, batch):
        output = super().training_step(batch)
        self.log("on_step_only", output["loss"])
        if self.logged_as == "mean":
            self.log("mean", output["loss"], on_step=False, on_epoch=True)
        else:
            self.average.update(output["loss"].detach())
        return output


@pytest.mark.parametrize("name", ["mean", "average"])
def test_regroup_makes_no_cut_that_would_change_an_epoch_value(name):
    torch.manual_seed(0)
    expected, batches, losses = LogsByRows(name), data("tokens"), []
    model, optimizer = copy.deepcopy(expected), expected.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        (loss := expected.loss(batch)[0]).backward()
        optimizer.step()
        losses.append(loss.item())
    trainer = tb.Trainer([Regroup(pass_cost=2), watch := Watch()], max_epochs=1)
    metrics = trainer.fit(model, batches)
    rows = [len(batch["input_ids"]) for batch in batches] if name == "mean" else None
    found = metrics["mean"] if name == "mean" else model.average.compute().item()
    assert found == pytest.approx(np.average(losses, weights=rows))
    assert_same_weights(model, expected)
    (notice,) = watch.notices
    assert re.search(f"batches whole.*value of '{name}' depends.*batch_size=tokens", notice)


@pytest.mark.parametrize("name", ["mean", "average"])
def test_a_limit_on_rows_is_refused_if_it_would_change_an_epoch_value(name):
    trainer = tb.Trainer([MicroBatch(4)], max_epochs=1)
    with pytest.raises(tb.ConfigurationError, match=f"value of '{name}' .*batch_size=tokens"):
        trainer.fit(LogsByRows(name), data("tokens"))
    assert trainer.progress.step == 0
