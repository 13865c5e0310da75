"""Evaluation in passes gives what whole batches give, or is left whole."""

import pytest
import torch

import trainbus as tb
from plugins.batching.text import TASKS, Text, Watch, batch_of, data, shapes_in
from trainbus_batching import MicroBatch, Regroup


class Predicting(Text):
    def predict_step(self, batch):
        logits = self(batch)
        texts = [str(row[row != 3].tolist()) for row in batch["input_ids"]]
        return {"logits": logits, "best": logits.argmax(-1).numpy(), "texts": texts, "kind": "x"}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "plugins",
    [
        lambda: [Regroup(pass_cost=2)],
        lambda: [MicroBatch(2)],
        lambda: [MicroBatch(2), Regroup(pass_cost=2)],
    ],
)
def test_predictions_keep_their_order_and_shape(task, plugins):
    # In the last batch the trimmed width is also the number of classes.
    model, batches = Predicting(task), [*data(task), batch_of(task, [12, 12], width=20)]
    trainer, shapes = tb.Trainer([*plugins(), watch := Watch()]), shapes_in(model)
    outputs = trainer.predict(model, batches)
    assert len(shapes) > 2 * len(batches)
    assert not watch.notices
    for output, batch in zip(outputs, batches, strict=True):
        expected, real = model.predict_step(batch), batch["labels"] >= 0
        assert (output["texts"], output["kind"]) == (expected["texts"], "x")
        torch.testing.assert_close(output["logits"][real], expected["logits"][real])
        assert (output["best"][real] == expected["best"][real]).all()


def test_listeners_get_each_batchs_own_loss_from_fewer_tokens():
    model, batches, outputs = Text("tokens"), data("tokens", [40, 40]), []
    batches[0]["labels"][batches[0]["attention_mask"].sum(1) == 1] = -100  # A pass with no loss.
    trainer, shapes = tb.Trainer([Regroup(pass_cost=2)]), shapes_in(model)
    trainer.on("eval_batch_end")(lambda output: outputs.append(output))
    trainer.validate(model, {"first": batches[:1], "second": batches[1:]})
    assert sum(rows * width for rows, width in shapes) < 0.8 * 80 * 14
    for output, batch in zip(outputs, batches, strict=True):
        torch.testing.assert_close((output["loss"], output["loss_weight"]), model.loss(batch))


class Collecting(Text):
    def validation_step(self, batch):
        self.seen.append(batch["input_ids"])


class Unweighted(Text):
    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch)[0])


class Noisy(Text):
    def validation_step(self, batch):
        """The noise is too small for a comparison of passes to see."""
        noise = torch.rand(len(batch["labels"])).mean()
        self.log("score", 1 + noise / 10_000)


class Unmasked(Text):
    def pool(self, hidden, mask):
        return hidden.mean(1)


@pytest.mark.parametrize(
    ("kind", "flip", "reason"),
    [
        (Collecting, False, "it keeps values in `seen`"),
        (Unweighted, False, "log it with `batch_size=tokens`"),
        (Unmasked, False, "'val_loss' depends on the cut"),
        (Noisy, False, "'score' depends on random draws"),
        (Text, True, "padded on the left"),
    ],
)
def test_an_evaluation_that_a_cut_would_change_stays_whole_with_a_notice(kind, flip, reason):
    batches = [{k: v.flip(1) if flip else v for k, v in b.items()} for b in data("tokens")]
    results = []
    for plugins in ([], [Regroup(pass_cost=2)]):
        model = kind("tokens")
        model.seen = []
        metrics = tb.Trainer([*plugins, watch := Watch()]).validate(model, batches)
        results.append((metrics, [tokens.tolist() for tokens in model.seen]))
    assert results[0] == results[1]
    assert len(watch.notices) == 1
    assert reason in watch.notices[0]


def test_predictions_whose_shape_stops_agreeing_are_made_whole_from_then_on():
    class Generating(Text):
        def predict_step(self, batch):
            return torch.ones(len(batch["labels"]), 1 + (batch["attention_mask"].sum(1).max() > 9))

    batches = [batch_of("sequences", lengths) for lengths in ([1, 9, 2], [1, 14, 2], [14, 1])]
    outputs = tb.Trainer([Regroup(pass_cost=1), watch := Watch()]).predict(Generating(), batches)
    assert [output.tolist() for output in outputs] == [[[1]] * 3, [[1, 1]] * 3, [[1, 1]] * 2]
    assert "another shape in each pass" in watch.notices[0]


def test_evaluation_can_be_left_alone():
    shapes = shapes_in(model := Text())
    tb.Trainer([Regroup(pass_cost=0, evaluation=False)]).validate(model, data())
    assert shapes == [batch["input_ids"].shape for batch in data()]
