"""What a run shows of how it is going: in the terminal, in its log and in its plot."""

import io
import itertools
import re
import sys

import nbclient
import nbformat
import pytest
import torch
from torch.utils.data import DataLoader

import trainbus as tb
from support import Scalar
from trainbus_checkpoint import Checkpoint
from trainbus_metrics import EarlyStopping
from trainbus_report import CSVLog, JSONLog, Progress, history, plot

DATA = [[1.0]] * 4


class Model(Scalar):
    def validation_step(self):
        self.log("val_accuracy", 0.5)
        self.log("val_loss", self.w * 1)
        self.log("recall", torch.arange(20.0), batch_size=1)
        self.log("confusion", torch.eye(2), batch_size=1, reduce_fx="sum")


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_each_validation_leaves_one_line_with_the_steps_loss(capsys):
    tb.Trainer(["sanity-check"], max_epochs=2).fit(Model(), DATA, [0])
    lines = capsys.readouterr().err.splitlines()
    assert [line for line in lines if "val_loss=" in line] == [
        "epoch 1/2, step 4: loss=-3, val_loss=-4, val_accuracy=0.5",
        "epoch 2/2, step 8: loss=-7, val_loss=-8, val_accuracy=0.5",
    ]
    assert sum(bool(re.fullmatch("recall +20 values", line)) for line in lines) == 1


@pytest.mark.parametrize(("count", "ending"), [(0, r"\|.*loss=-3"), (2, "value1=1"), (9, r"\+\d")])
def test_the_bar_gives_way_to_whole_values_in_80_columns(count, ending, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr("trainbus_report._display.width", lambda: 80)
    trainer = tb.Trainer([Progress(refresh_seconds=0)], max_epochs=1)

    @trainer.on("batch_end")
    def log():
        for number in range(count):
            trainer.log(f"value{number}", number, prog_bar=True)

    trainer.fit(Scalar(), DATA)
    bars = [line.rstrip() for line in re.split("[\r\n]", screen.getvalue()) if "loss=" in line]
    assert re.search(rf"{ending}\]$", bars[-1])
    assert max(map(len, bars)) < 80


@pytest.mark.parametrize(("loading", "said"), [(0.6, 1), (0.2, 0)])
def test_a_fit_that_waits_for_its_data_says_so_once(loading, said, capsys, monkeypatch):
    now = [0.0]

    def passing(seconds, result=None):
        now[0] += seconds
        return result

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("trainbus._loops.fit.perf_counter", lambda: now[0])
    starts = itertools.chain([100], itertools.repeat(loading))  # Workers are slow to start.
    loader = DataLoader([1.0] * 60, collate_fn=lambda rows: passing(next(starts), rows))
    trainer = tb.Trainer(max_epochs=1)
    trainer.on("batch_end")(lambda: passing(1 - loading))
    trainer.fit(Scalar(), loader)
    lines = re.findall("Waiting for batches.*", capsys.readouterr().err)
    assert len(lines) == said
    assert all(re.search("60% of .* num_workers=4", line) for line in lines)


@pytest.mark.parametrize("kind", [EarlyStopping, lambda name: Checkpoint("run", monitor=name)])
def test_a_misspelt_monitor_is_told_the_nearest_name(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = tb.Trainer([kind("valid_loss")], max_epochs=2)
    trainer.on("evaluation_end")(lambda: trainer.log("many", torch.ones(40)))
    with pytest.raises(tb.ConfigurationError, match=r"Did you mean 'val_loss'.* and more"):
        trainer.fit(Model(), DATA, [0])


def test_a_groups_name_labels_its_rate(tmp_path):
    model, names = Scalar(), [{"name": "head"}, {}, {"name": "b"}, {"name": "b"}]
    groups = [{"params": [torch.zeros(1)], "lr": at, **name} for at, name in enumerate(names)]
    groups[0]["params"] = [model.w]
    trainer = tb.Trainer([JSONLog(tmp_path)], max_steps=1)
    trainer.fit(model, DATA, optimizers=torch.optim.SGD(groups))
    rates = {name: curve.values for name, curve in history(trainer).items() if "lr" in name}
    assert rates == {"lr/head": [0], "lr/group1": [1], "lr/b/group2": [2], "lr/b/group3": [3]}


def test_the_plot_begins_with_both_losses_and_gives_each_array_one_panel(tmp_path):
    trainer = tb.Trainer([CSVLog(tmp_path)], max_epochs=2)
    trainer.on("batch_end")(lambda output: trainer.log("train_loss", output["loss"]))
    trainer.fit(Model(), DATA, [0])
    assert history(trainer)["val_loss"] == history(tmp_path)["val_loss"] == ([4, 8], [-4, -8])
    panels = {axes.get_title(): axes for axes in plot(trainer).axes if axes.get_title()}
    assert [*panels] == ["loss", "val_accuracy", "recall", "confusion", "lr", "steps_per_second"]
    legend = panels["loss"].get_legend().get_texts()
    assert [text.get_text() for text in legend] == ["train_loss", "val_loss"]
    assert len(panels["recall"].lines) == 20
    assert panels["confusion"].images[0].get_array().tolist() == [[1, 0], [0, 1]]
    assert [axes.get_title() for axes in plot(tmp_path, only="recall").axes] == ["recall"]
    with pytest.raises(tb.ConfigurationError, match="keeps no history"):
        history(tb.Trainer())


@pytest.mark.slow
def test_a_notebook_shows_the_plot(tmp_path):
    tb.Trainer([CSVLog(tmp_path)], max_epochs=1).fit(Scalar(), DATA)
    cell = nbformat.v4.new_code_cell("from trainbus_report import plot; plot('.')")
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=tmp_path)
    assert "image/png" in cell.outputs[-1]["data"]


def test_a_validations_line_has_no_earlier_epochs_loss_and_hides_no_numbered_name(capsys):
    trainer = tb.Trainer(max_epochs=2)
    trainer.on("batch_end")(lambda: trainer.log("train_loss", 9, on_step=False, prog_bar=True))
    trainer.provide("validation_step")(lambda: trainer.log("recall/5", 0.5))
    trainer.fit(Scalar(), DATA, [0])
    assert "epoch 2/2, step 8: loss=-7, recall/5=0.5\n" in capsys.readouterr().err
