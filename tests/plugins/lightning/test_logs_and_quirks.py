"""One route for logged values, and what libraries do to a trainer."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics

import trainbus as tb
from plugins.lightning.subjects import Plain, Points, halving, loader, scheduled, variant
from plugins.lightning.twins import QUIET, Notebook, assert_close, compare, trainer
from trainbus_batching import MicroBatch, Regroup


def logging_step(name):
    def step(self, batch, batch_idx):
        logits = self(batch[0])
        loss, both = self.loss(batch), {"on_step": True, "on_epoch": True}
        self.log(f"{name}_loss", loss, **both)
        self.log(f"{name}_rows", float(len(logits)), reduce_fx="sum", **both)
        self.log(f"{name}_most", logits.max(), reduce_fx="max", **both)
        self.accuracy(logits, batch[1])
        self.log(f"{name}_accuracy", self.accuracy, **both)
        return loss

    return step


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "plugin",
    [lambda: MicroBatch(3), MicroBatch, lambda: Regroup(lambda batch: batch[0].isfinite())],
)
def test_a_cut_and_its_check_change_no_logged_value(plugin, accumulate):
    found = []
    for plugins in [], [plugin()]:
        torch.manual_seed(0)
        model = variant(training_step=logging_step("train"), validation_step=logging_step("val"))
        (model := model(dropout=0)).accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        flags = {"log_every_n_steps": 1, "accumulate_grad_batches": accumulate}
        fit = trainer(max_epochs=2, plugins=plugins, logger=Notebook(rows := []), **flags)
        fit.fit(model, loader(30, batch_size=8), loader(14, batch_size=8))
        found.append([*rows, {name: float(value) for name, value in fit.callback_metrics.items()}])
    assert_close(*found)


@pytest.mark.parametrize("hook", ["before_optimizer_step", "batch_end", "window_end", "step_end"])
def test_what_a_plugin_logs_reaches_the_loggers_at_its_step(hook):
    def log(self, trainer):
        self.calls += 1
        trainer.log("own", {"calls": torch.tensor(self.calls)})

    plugin = type("Counting", (), {hook: log, "calls": 0})()
    fit = trainer(max_epochs=1, plugins=[plugin], logger=Notebook(rows := []), log_every_n_steps=2)
    fit.fit(Plain(), loader())
    assert [(r["at step"], r["own/calls"]) for r in rows if "own/calls" in r] == [
        (1, 2),
        (3, 4),
        (5, 6),
    ]
    assert fit.callback_metrics["own/calls"] == 6


def test_an_optimizer_step_that_never_runs_its_closure_is_an_error_at_once():
    fit = trainer(max_epochs=1)
    with pytest.raises(tb.ConfigurationError, match="has not run its closure"):
        fit.fit(variant(optimizer_step=lambda *_: None)(), loader())
    assert fit.global_step == 0


def test_a_hook_that_is_reset_on_the_instance_counts_as_absent():
    def script(run):
        data = Points()
        data.val_dataloader = super(Points, data).val_dataloader
        run.trainer().fit(run.model(Plain), data)

    compare(script)


def test_a_new_optimizer_beside_an_old_scheduler():
    class Switch(pl.Callback):
        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == 1:
                trainer.strategy.optimizers = [torch.optim.Adam(model.parameters())]

    compare(lambda run: run.trainer([Switch()]).fit(run.model(scheduled(halving)), loader()))


def test_the_devices_are_listed_and_the_chosen_one_is_current(monkeypatch):
    ours, theirs = (kind._accelerator_connector for kind in (trainer(), pl.Trainer(**QUIET)))  # noqa: SLF001
    assert ours._parallel_devices == theirs._parallel_devices  # noqa: SLF001
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    with pytest.raises(ZeroDivisionError):
        trainer(accelerator="cuda", devices=[1]).test(
            variant(setup=lambda *_, **__: 1 / 0)(), loader()
        )
    assert current == [torch.device("cuda:1")]


@pytest.mark.parametrize(("job", "processes"), [("interactive", 2), ("train", None)])
def test_only_a_batch_job_of_slurm_has_started_the_ranks(job, processes, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    monkeypatch.setenv("SLURM_JOB_NAME", job)
    assert trainer(devices=2)._session.engine.plugins["ddp"].processes == processes  # noqa: SLF001
