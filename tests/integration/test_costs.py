"""Work that must not grow with a run's size. It is counted, and never timed."""

import cProfile
import os
import pstats
import random
import tempfile
import types
from unittest import mock

import fsspec
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from support import Regressor, Scalar, batches
from trainbus.storage import URL
from trainbus_batching import MicroBatch
from trainbus_checkpoint import Checkpoint, export, load_weights
from trainbus_lrfind import lr_find
from trainbus_optim import WeightAverage
from trainbus_report import CSVLog, history


def calls(function, *arguments):
    (profile := cProfile.Profile()).runcall(function, *arguments)
    return pstats.Stats(profile).total_calls


def fit(net, *plugins, data=None, **limits):
    trainer = tb.Trainer(plugins, **limits or {"max_epochs": 1})
    trainer.provide("training_step")(lambda model, batch: model(batch).square().mean())
    trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
    trainer.fit(net, data or [torch.ones(1, 300)] * 3, optimizers=torch.optim.SGD(trained, 1e-3))
    return trainer


def layers():
    return nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))


class Corpus(torch.utils.data.Dataset):
    def __init__(self, side):
        sides = range(side)
        self.texts = [[[types.SimpleNamespace() for _ in sides] for _ in sides] for _ in sides]
        self._random = random.Random(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(300) * self._random.random()


def test_a_datasets_objects_are_not_searched_and_the_generator_after_them_is_found():
    small, large = (DataLoader(Corpus(side)) for side in (15, 50))
    few, many = (calls(lambda data=data: fit(layers(), data=data)) for data in (small, large))
    assert many < 1.5 * few
    assert any("_random" in name for name in fit(layers(), data=large).state_dict()["random"])


def test_names_cost_in_proportion():
    def validate(count):
        trainer, values = tb.Trainer(), {f"class{at}": 1.0 for at in range(count)}
        trainer.provide("validation_step")(lambda: trainer.log("v", values))
        trainer.validate(Scalar(), [torch.ones(2)])

    assert calls(validate, 2000) < 9 * calls(validate, 250)


def test_a_window_that_may_be_tried_again_does_not_go_through_a_metrics_list():
    class Collecting(Regressor):
        def training_step(self, batch):
            self.seen.update(batch[1])
            return super().training_step(batch)

    def train(steps):
        model = Collecting()
        model.seen = torchmetrics.CatMetric()
        tb.Trainer([MicroBatch("auto")], max_epochs=1).fit(model, batches(1) * steps)

    train(1)
    assert calls(train, 600) < 6.5 * calls(train, 100)


def test_a_second_trainer_reads_no_package_again():
    tb.Trainer()
    with mock.patch("importlib.metadata.entry_points", side_effect=AssertionError):
        assert "optim" in tb.Trainer().plugins


@pytest.mark.parametrize("frozen", [False, True])
def test_a_checkpoint_holds_the_average_and_a_frozen_weight_once(frozen, tmp_path):
    net, average = layers(), WeightAverage()
    net[0].requires_grad_(not frozen)
    fit(net, Checkpoint(tmp_path), average)
    (file,) = tmp_path.glob("*.ckpt")
    assert file.stat().st_size / (4 * 300 * 300) == pytest.approx(4 - frozen, abs=0.2)
    average.copy_to(net)
    load_weights(loaded := layers(), tmp_path)
    assert all(map(torch.equal, loaded.parameters(), net.parameters()))


def test_equal_weights_are_not_tied_by_a_save(tmp_path):
    net = nn.Sequential(*layers(), nn.Linear(300, 1))
    net[1].load_state_dict(net[0].state_dict())
    net[:2].requires_grad_(False)
    fit(net, Checkpoint(tmp_path), WeightAverage())
    export(tmp_path, tmp_path / "out.pt")
    weights = torch.load(tmp_path / "out.pt")
    assert weights["0.weight"].data_ptr() != weights["1.weight"].data_ptr()


@pytest.mark.parametrize("monitor", [None, "loss"])
def test_loading_weights_opens_the_latest_and_the_best_file_alone(monitor, tmp_path):
    trainer = tb.Trainer([Checkpoint(tmp_path, keep=None, monitor=monitor)], max_epochs=20)
    trainer.on("epoch_end")(lambda: trainer.log("loss", abs(trainer.progress.step - 7)))
    trainer.fit(Scalar(), [[1.0]])
    with mock.patch("torch.load", wraps=torch.load) as load:
        path = load_weights(Scalar(), tmp_path)
    assert path.name == ("step-00000007.ckpt" if monitor else "step-00000020.ckpt")
    assert {call.args[0].name for call in load.call_args_list} == {path.name, "step-00000020.ckpt"}
    assert all(call.kwargs["mmap"] for call in load.call_args_list)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_resume_changes_a_csv_log_in_place(lost, tmp_path):
    net, file = layers(), tmp_path / "metrics.csv"
    state = fit(net, CSVLog(tmp_path), max_steps=3).state_dict(copy=True)
    with file.open("ab") as opened:
        opened.write(b"train,step,1,4,0.5,1.0\r\n" * lost + b"train,st")
    os.link(file, tmp_path / "same")
    trainer = tb.Trainer([CSVLog(tmp_path)], max_steps=5)
    trainer.provide("training_step")(lambda model, batch: model(batch).square().mean())
    trainer.load_state_dict(state)
    trainer.fit(net, [torch.ones(1, 300)] * 3, optimizers=torch.optim.SGD(net.parameters(), 1e-3))
    assert file.samefile(tmp_path / "same")
    assert history(tmp_path)["lr"] == ([1, 2, 3, 4, 5], [1e-3] * 5)
    assert (tmp_path / "metrics.cut.csv").exists() == bool(lost)


def test_a_log_at_a_url_is_uploaded_in_proportion_and_is_whole_at_every_moment(monkeypatch):
    monkeypatch.setattr("trainbus_report._mirror._LARGE", 500)
    url, sent, write = f"memory://costs-{os.getpid()}", [], URL.write_bytes
    monkeypatch.setattr(
        URL, "write_bytes", lambda *a, **k: sent.append(len(a[1])) or write(*a, **k)
    )
    trainer = tb.Trainer([CSVLog(url)], max_steps=400)

    @trainer.on("step_end")
    def save():
        step = trainer.progress.step
        if step > 300:
            trainer.log("late", 1)  # A new column changes every row.
        trainer.state_dict()
        if step % 7 == 0:
            assert sorted(set(history(url)["lr"].steps)) == [*range(1, step + 1)]

    trainer.fit(Scalar(), [[1.0]] * 400)
    store = fsspec.filesystem("memory")
    (file,) = store.find(url)
    assert sum(sent) < 15 * store.size(file)  # Whole uploads would be 200 times its size.
    store.rm(url, recursive=True)


@pytest.mark.filterwarnings("ignore:The loss was still falling")
@pytest.mark.parametrize("teaches", [False, True])
def test_a_sweep_keeps_a_frozen_base_on_disk_and_puts_back_what_changed(teaches, monkeypatch):
    net, trainer, files, real = layers(), tb.Trainer(), [], tempfile.TemporaryFile
    base = net[0].requires_grad_(False).weight
    before, sizes = base.clone(), []
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: files.append(real()) or files[-1])

    @trainer.provide("training_step")
    def step(model, batch):
        sizes.append(os.fstat(files[0].fileno()).st_size)
        base.data.mul_(0.5 if teaches else 1)
        return model(batch).square().mean()

    optimizer = torch.optim.SGD(net[1].parameters())
    lr_find(trainer, net, [torch.ones(1, 300)], optimizers=optimizer, steps=5, max_lr=1e-4)
    assert sizes[0] == pytest.approx(base.nbytes, rel=0.01)
    assert torch.equal(base, before)


def test_the_default_average_warms_up():
    trainer, model, expected = (
        tb.Trainer([average := WeightAverage()], max_steps=160),
        Scalar(),
        -1.0,
    )
    trainer.fit(model, [[1.0]] * 160)
    for n in range(1, 160):
        decay = (1 + n) / (10 + n)
        expected = decay * expected + (1 - decay) * -(n + 1)
    average.copy_to(model)
    assert model.w.item() == pytest.approx(expected)
