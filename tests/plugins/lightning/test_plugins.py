"""trainbus's own plugins beside a LightningModule, and the learning-rate finder."""

import copy
import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics

import trainbus as tb
from plugins.lightning.subjects import (
    Classifier,
    Plain,
    Points,
    halving,
    loader,
    scheduled,
    variant,
)
from plugins.lightning.twins import Notebook, compare, trainer
from support import Killed, assert_same_weights
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_lightning import Trainer, Tuner
from trainbus_lrfind import AutoLR
from trainbus_metrics import EarlyStopping
from trainbus_optim import ClipGradients, WeightAverage
from trainbus_report import JSONLog, RunRecord
from trainbus_speed import Compile

pytestmark = pytest.mark.filterwarnings("ignore:The loss was still falling")


def fitted(kind=Plain, **flags):
    torch.manual_seed(0)
    trainer(**{"max_epochs": 2} | flags).fit(model := kind(), Points())
    return model


def test_a_plugin_does_what_the_flag_would():
    plugins = [Accumulate(2), ClipGradients(norm=0.1)]
    by_flags = fitted(Classifier, accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert_same_weights(fitted(Classifier, plugins=plugins), by_flags)


@pytest.mark.parametrize(
    "flags",
    [
        {"accumulate_grad_batches": 2},
        {"callbacks": pl.callbacks.GradientAccumulationScheduler({0: 2})},
    ],
)
def test_two_things_that_accumulate_are_refused(flags):
    with pytest.raises(tb.ConfigurationError, match="'accumulate' accumulates"):
        fitted(plugins=Accumulate(3), **flags)


def test_a_trainbus_log_gets_the_modules_values_but_not_the_sanity_checks():
    fitted(plugins=JSONLog("run"), logger=Notebook(wanted := []))
    rows = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    assert sum("loss_step" in row for row in rows) == 12
    for name in ("val_loss", "loss_epoch"):
        found, expected = ([row[name] for row in each if name in row] for each in (rows, wanted))
        assert found == pytest.approx(expected)


def test_a_plugins_stop_ends_the_fit():
    model = fitted(plugins=[EarlyStopping("val_loss", patience=1, min_delta=10.0)], max_epochs=9)
    assert model.current_epoch == 2


@pytest.mark.parametrize("step", [5, 7, 9])
def test_trainbus_checkpoints_resume_exactly(step):
    class Kill(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == step:
                raise Killed

    def fit(**flags):
        return fitted(Classifier, plugins=[Checkpoint("run", every_steps=2, resume=True)], **flags)

    with pytest.raises(Killed):
        fit(callbacks=[Kill()], num_sanity_val_steps=0)
    resumed, whole = fit(), fitted(Classifier)
    assert_same_weights(resumed, whole)
    assert (resumed.global_step, resumed.current_epoch) == (12, 2)
    assert resumed.trainer.callback_metrics == whole.trainer.callback_metrics


def test_a_ckpt_file_holds_a_plugins_state():
    model = fitted(plugins=[WeightAverage(0.5)])
    model.trainer.save_checkpoint("saved.ckpt")
    averaged = model.trainer.test(model, loader())
    assert averaged != trainer().test(model, loader())
    again = trainer(plugins=[WeightAverage(0.5)])
    assert again.test(Plain(), loader(), ckpt_path="saved.ckpt") == averaged


@pytest.mark.parametrize("own_step", [False, True])
def test_an_update_that_a_plugin_skips_counts_and_reaches_the_hooks(own_step):
    class Skip:
        def prepare_gradients(self):
            raise tb.SkipUpdate

    seen, methods = [], {}
    if own_step:
        methods["optimizer_step"] = lambda m, e, i, optimizer, closure: optimizer.step(closure)
    model = variant(on_before_optimizer_step=lambda m, _: seen.append(m.global_step), **methods)()
    before = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="applied no update"):
        trainer(max_steps=3, plugins=[Skip()]).fit(model, loader())
    assert seen == [0, 1, 2]
    assert_same_weights(model, before)


def compare_compiled(kind, **options):
    """Hold a run with Compile to Lightning's without, and return how many graphs it took."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def script(run):
        plugins = None if run.kind is pl.Trainer else [Compile(backend=backend, **options)]
        run.trainer(plugins=plugins).fit(run.model(kind), loader(), loader(8))

    torch.compiler.reset()
    compare(script, spy=False)
    return len(graphs)


def test_neither_log_nor_the_counters_break_a_compiled_step_or_compile_it_again():
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        self.log_dict({"place": self.global_step, "half": loss / 2}, prog_bar=True)
        loss *= 1 + (self.global_step + self.current_epoch + batch_idx) / 64
        return loss

    kind = variant(training_step=training_step)
    assert compare_compiled(kind, fullgraph=True, evaluation=True) == 2  # one is validation's


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's, at any graph break
def test_a_compiled_step_logs_each_call_of_a_torchmetrics_object():
    class Scored(Plain):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanSquaredError()

        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch))
            self.error(batch[0], batch[0] + 1)
            self.log("near", self.error)
            self.error(batch[0], batch[0] + 5)
            self.log("far", self.error)
            self.log("double", 2 * loss)
            return loss

    compare_compiled(Scored)


def test_a_plugin_that_replaces_parameters_is_refused():
    class Swap:
        def prepare_model(self, model):
            model.net[0] = torch.nn.Linear(4, 8)

    with pytest.raises(tb.ConfigurationError, match="replaces the model's parameters"):
        fitted(plugins=[Swap()])


def test_the_progress_bar_is_trainbus_own_unless_one_is_given(capsys):
    fitted(enable_progress_bar=True)
    assert "loss_epoch=" in capsys.readouterr().err
    fitted(enable_progress_bar=True, callbacks=[pl.callbacks.TQDMProgressBar()])
    shown = capsys.readouterr()
    assert ("loss_epoch=" in shown.out, shown.err) == (True, "")
    fitted()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("tuner", [Tuner, pl.tuner.Tuner])
def test_lr_find_sets_the_rate_and_leaves_no_other_trace(tuner):
    kind, data = scheduled(halving), loader(64, shuffle=True, batch_size=16)
    heard, rows = [], []
    listener = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: heard.append(1))
    fit = trainer(max_steps=8, callbacks=[listener], logger=Notebook(rows), log_every_n_steps=1)
    torch.manual_seed(0)
    curve = tuner(fit).lr_find(model := kind(), data, min_lr=1e-4, max_lr=10, num_training=60)
    assert (heard, rows, fit.global_step, fit.callbacks) == ([], [], 0, [listener])
    assert curve.results["lr"][0] == 1e-4
    assert len(curve.results["lr"]) == len(curve.results["loss"]) > 30
    assert 1e-3 < model.hparams.lr == curve.suggestion() < 1
    fit.fit(model, data)

    torch.manual_seed(0)
    trainer(max_steps=8).fit(direct := kind(lr=curve.suggestion()), data)
    assert_same_weights(model, direct)


def test_lr_find_sweeps_the_losses_of_a_plain_loop():
    model, batches = Plain(dropout=0), list(loader())
    curve = Tuner(trainer(max_epochs=1)).lr_find(model, loader(), num_training=9, update_attr=False)
    optimizer, average = model.configure_optimizers(), 0.0
    for step, rate in enumerate(curve.results["lr"]):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (loss := model.loss(batches[step % 6])).backward()
        optimizer.step()
        average = 0.98 * average + 0.02 * loss.item()
        assert curve.results["loss"][step] == pytest.approx(average / (1 - 0.98 ** (step + 1)))
    assert (step, model.hparams.lr) == (8, 0.1)
    assert curve.plot().axes[0].get_xscale() == "log"
    with pytest.warns(UserWarning, match="Too few points"):
        assert curve.suggestion() is None


def test_lr_find_needs_somewhere_to_write():
    fit = trainer(max_epochs=1)
    with pytest.raises(tb.ConfigurationError, match="has 'rate'"):
        Tuner(fit).lr_find(Plain(), loader(), attr_name="rate")
    assert fit.callbacks == []


@pytest.mark.filterwarnings("ignore:The loss fell by no more")
@pytest.mark.parametrize("way", ["callbacks", "plugins"])
def test_a_fit_that_sweeps_first_trains_at_the_suggestion(way):
    finder = {"callbacks": pl.callbacks.LearningRateFinder, "plugins": AutoLR}[way](min_lr=1e-4)
    model = fitted(**{way: [finder]})
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == model.hparams.lr != 0.1
    assert model.global_step == 12


def test_a_run_record_has_lightnings_flags_and_an_unbuilt_plugin_is_refused(tmp_path):
    class Module(pl.LightningModule):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Linear(1, width)

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Data(pl.LightningDataModule):
        def __init__(self, rows=4):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(self.hparams.rows, 1))

    flags = {"logger": False, "enable_checkpointing": False, "accumulate_grad_batches": 2}
    Trainer(max_epochs=1, plugins=[RunRecord(tmp_path)], **flags).fit(Module(), Data())
    recorded = json.loads((tmp_path / "run.json").read_text())["hyperparameters"]
    assert (
        recorded.items()
        >= {"width": 3, "data.rows": 4, "trainer.accumulate_grad_batches": 2}.items()
    )
    with pytest.raises(tb.ConfigurationError, match="whole path"):
        Trainer(plugins=[{"class_path": "RunRecord"}])
