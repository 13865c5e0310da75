"""`validate`, `test` and `predict`, and what `log` does in them."""

import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader

from plugins.lightning.subjects import Plain, loader, points, variant
from plugins.lightning.twins import assert_close, compare, trainer


class Several(Plain):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch), on_step=True, on_epoch=True)
        self.log(f"own_{dataloader_idx}", float(batch_idx), add_dataloader_idx=False, batch_size=1)
        return batch_idx

    def on_validation_epoch_end(self):
        self.log("overall", 3)


@pytest.mark.parametrize("pack", [list, lambda pair: dict(zip("ab", pair, strict=True))])
def test_several_loaders(pack):
    def script(run):
        data = pack([loader(10, seed=2, shuffle=True), loader(6, seed=3)])
        fit, model = run.trainer(), run.model(Several)
        fit.fit(model, loader(shuffle=True), data)
        return fit.validate(model, data) + fit.test(model, data), fit.predict(model, data)

    # Lightning shows a loader's epoch values while the next runs, and none in the sanity check.
    theirs, ours = compare(script, metrics_except="(?i)batch_end|sanity")
    assert_close(ours.result[0], theirs.result[0])
    assert "val_loss_epoch/dataloader_idx_1" in ours.result[0][1]
    torch.testing.assert_close(ours.result[1], theirs.result[1], rtol=0, atol=0)


def test_a_best_value_is_tracked_from_metric_objects_at_validations_end():
    class Tracking(Plain):
        def setup(self, stage):
            self.mean, self.best = torchmetrics.MeanMetric(), torchmetrics.MinMetric()

        def on_train_start(self):
            self.best.reset()  # of the sanity check's value

        def validation_step(self, batch):
            self.mean(self.loss(batch))
            self.log("mean", self.mean)

        def on_validation_epoch_end(self):
            self.best(self.mean.compute())
            self.log("best", self.best.compute(), sync_dist=True)

    compare(lambda run: run.trainer(max_epochs=3).fit(run.model(Tracking), loader(), loader(8)))


def test_loaders_combined_into_one_batch():
    kind = variant(test_step=lambda m, batch: m.log("sum", sum(map(m.loss, batch)), batch_size=4))

    def script(run):
        data = CombinedLoader([loader(12), loader(8, seed=2)], "max_size_cycle")
        return run.trainer().test(run.model(kind), data)

    theirs, ours = compare(script)
    assert_close(ours.result, theirs.result)


@pytest.mark.parametrize("limit", [0, 2, 0.5])
def test_limits_of_testing_and_prediction(limit):
    def script(run):
        fit = run.trainer(limit_test_batches=limit, limit_predict_batches=limit)
        model = run.model(Plain)
        return fit.test(model, loader()), len(fit.predict(model, loader()) or ())

    theirs, ours = compare(script)
    assert_close(ours.result[0], theirs.result[0])
    assert ours.result[1] == theirs.result[1]


def test_one_metric_object_gives_each_loader_its_own_value():
    class Summing(Plain):
        def __init__(self):
            super().__init__()
            self.rows = torchmetrics.SumMetric()

        def test_step(self, batch, batch_idx, dataloader_idx):
            self.rows.update(len(batch[0]))
            self.log("rows", self.rows)

    found = trainer().test(Summing(), [loader(10), loader(6)])
    assert found == [{"rows/dataloader_idx_0": 10}, {"rows/dataloader_idx_1": 6}]


def test_metric_objects_in_the_ways_that_people_log_them():
    class Styles(Plain):
        def __init__(self):
            super().__init__()
            self.means = torch.nn.ModuleList(torchmetrics.MeanMetric() for _ in range(4))

        def training_step(self, batch):
            self.means[0].update(loss := self.loss(batch))
            self.log("only_updated", self.means[0], on_epoch=True)
            self.means[1](loss)
            self.log("on_steps", self.means[1])
            return loss

        def validation_step(self, batch):
            for mean in self.means[2:]:
                mean.update(self.loss(batch))

        def on_validation_epoch_end(self):
            self.log("logged_at_the_end", self.means[2])
            self.log("by_hand", self.means[3].compute())
            self.means[3].reset()

    def script(run):
        run.trainer().fit(model := run.model(Styles), loader(), loader(8))
        return [mean.update_count for mean in model.means]

    theirs, ours = compare(script)
    assert ours.result == theirs.result


def test_logging_from_a_callback_through_an_own_log_and_a_logged_step():
    class Prefixing(Plain):
        def log(self, name, value, **options):
            super().log(name if name == "step" else f"my/{name}", value, **options)

    class Counting(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.log("seen", torch.tensor([batch_idx]), on_epoch=True, reduce_fx="max")

        def on_validation_epoch_end(self, trainer, module):
            module.log("step", 100.0 * trainer.current_epoch)

    def script(run):
        for kind in (Plain, Prefixing):
            run.trainer([Counting()]).fit(run.model(kind), loader(), loader(8))

    compare(script)


def test_a_value_is_logged_as_it_was_before_a_change_in_place():
    def training_step(self, batch):
        self.log("first", loss := self.loss(batch))
        loss += 100
        return loss

    compare(
        lambda run: run.trainer().fit(run.model(variant(training_step=training_step)), loader())
    )


def test_a_copy_made_during_a_run_holds_nothing_of_the_trainer():
    copies = []

    def keep(_, module):
        copies.extend([copy.deepcopy(module), pickle.loads(stored := pickle.dumps(module))])
        assert b"trainbus" not in stored

    model = Plain()
    trainer(callbacks=pl.callbacks.LambdaCallback(on_test_end=keep)).test(model, loader())
    assert "log" not in vars(model)
    for each in copies:
        assert trainer().test(each, loader()) == trainer().test(model, loader())


def test_a_prediction_writer_gets_the_sample_indices():
    def script(run):
        written = []

        class Writer(pl.callbacks.BasePredictionWriter):
            def write_on_batch_end(self, trainer, module, output, indices, *_):
                written.append(list(indices))

            def write_on_epoch_end(self, trainer, module, outputs, indices):
                written.append((torch.cat(outputs).tolist(), indices))

        fit = run.trainer([Writer("batch_and_epoch")])
        return fit.predict(run.model(Plain), loader(10), return_predictions=False), written

    theirs, ours = compare(script)
    assert ours.result == theirs.result


def test_prediction_falls_back_on_forward():
    model = variant(predict_step=pl.LightningModule.predict_step)()
    x = points(8).tensors[0]
    found = trainer().predict(model, torch.utils.data.DataLoader(x, 4))
    assert model.training
    torch.testing.assert_close(torch.cat(found), model.eval()(x))


@pytest.mark.parametrize("inference_mode", [True, False])
def test_inference_mode(inference_mode):
    model = variant(predict_step=lambda *_: torch.is_inference_mode_enabled())()
    assert trainer(inference_mode=inference_mode).predict(model, loader(4)) == [inference_mode]


def test_results_are_printed_unless_verbose_is_off(capsys):
    trainer().test(model := Plain(), loader(), verbose=False)
    assert capsys.readouterr().out == ""
    (found,) = trainer().test(model, loader())
    assert f"test_loss  {found['test_loss']:.6g}" in capsys.readouterr().out
