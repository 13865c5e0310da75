"""`validate`, `test` and `predict` score the model that was trained, or say why not."""

import errno
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from trainbus_helpers import files

JOB = """
    from pathlib import Path

    import torch
    from torch import nn

    import trainbus as tb


    class Net(tb.Module):
        def __init__(
            self, gain: float = 1.0, act: nn.Module | None = None, options: dict | None = None,
            remove: str = "", api_key: str = "",
        ):
            super().__init__()
            self.gain = gain * (options or {}).pop("factor", 1)
            self.act, self.remove = act or nn.Identity(), remove
            self.w = nn.Parameter(torch.zeros(()))

        def predict_step(self, batch):
            return self.act(self.gain * self.w - 1)

        def training_step(self, batch):
            if self.remove:
                Path(self.remove).unlink()
            return self.predict_step(batch) ** 2

        def test_step(self, batch):
            self.log("test_loss", self.predict_step(batch) ** 2)

        validation_step = test_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)


    class Other(Net): ...


    class Doubling(Net):
        def __init__(self, gain: float = 1.0):
            gain *= 2
            super().__init__(gain)
            self.save_hyperparameters()


    class Data:
        train = test = [torch.ones(1)]
"""
CONFIG = """\
model: job.Net
data: job.Data
trainer: {max_epochs: 1}
plugins:
  run-record: {directory: runs/a}
  checkpoint: {directory: runs/a, resume: true, keep: 1}
"""
LEAKY = "--model.act={class_path: torch.nn.LeakyReLU, init_args: {negative_slope: 0.5}}"


def loss(trained, tested=None):
    """One step of SGD from zero gives w = 0.02 * gain."""
    return pytest.approx(((tested or trained) * 0.02 * trained - 1) ** 2, rel=1e-4)


def recorded(folder="runs/a"):
    return json.loads(Path(folder, "run.json").read_text())["final"].get("test_loss")


def printed(shown):
    return float(shown.err.split("test_loss")[-1].split()[0])


def contents(folder="runs/a"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_an_untrained_model_is_refused_before_anything_is_written(trainbus, command):
    for options in ([], ["--plugins.checkpoint=false"]):
        assert "--as_built" in trainbus(command, "config.yaml", *options, status=1).err
    assert not Path("runs").exists()


def test_a_model_as_built_is_scored_outside_the_fits_record(trainbus):
    trainbus("fit", "config.yaml")
    before = contents()
    assert printed(trainbus("test", "config.yaml", "--as_built")) == 1
    assert contents() == before


def test_the_checkpoints_arguments_replace_the_files(trainbus):
    trainbus("fit", "config.yaml", "--model.gain=4", "--model.api_key=hunter2")
    assert "gain=4.0" in trainbus("test", "config.yaml").err
    assert recorded() == loss(4)
    shutil.copy("runs/a/step-00000001.ckpt", "alone.ckpt")
    shown = trainbus("test", "config.yaml", "--weights=alone.ckpt")
    assert printed(shown) == loss(4)
    assert "cannot be checked" in shown.err


def test_an_option_wins_and_its_score_stays_out_of_the_record(trainbus):
    trainbus("fit", "config.yaml", "--model.gain=4")
    shown = trainbus("test", "config.yaml", "--model.gain=2")
    assert "`model.gain`" in shown.err
    assert (printed(shown), recorded()) == (loss(4, 2), None)
    trainbus("test", "config.yaml", "--model.gain=4")
    assert recorded() == loss(4)


@pytest.mark.parametrize(
    ("option", "key", "meant"),
    [
        ("--model=job.Other", "class_path", loss(1)),
        (LEAKY, "act", pytest.approx((0.5 * (0.005 - 1)) ** 2)),
        ("--model.options={factor: 3}", "options", loss(3)),
    ],
)
def test_what_the_checkpoint_cannot_supply_is_refused_if_it_differs(trainbus, option, key, meant):
    Path("more.yaml").write_text("model: {init_args: {options: {factor: 1}}}")
    trainbus("fit", "config.yaml", "more.yaml", option)
    assert f"`model.{key}`" in trainbus("test", "config.yaml", "more.yaml", status=1).err
    assert recorded() is None
    trainbus("test", "runs/a/config.yaml")
    assert recorded() == meant


def test_a_constructor_that_changes_its_argument_does_not_get_it_back(trainbus):
    trainbus("fit", "config.yaml", "--model=job.Doubling", "--model.gain=2")
    trainbus("test", "runs/a/config.yaml")
    assert recorded() == loss(4)
    assert "`model.gain`" in trainbus("test", "config.yaml", "--model=job.Doubling", status=1).err


def test_a_config_beside_the_weights_imports_nothing(trainbus):
    trainbus("fit", "config.yaml", LEAKY)
    Path("stranger.py").write_text("")
    file = Path("runs/a/config.yaml")
    file.write_text(file.read_text().replace("torch.nn.LeakyReLU", "stranger.Act"))
    assert "`model.act`" in trainbus("test", "config.yaml", status=1).err
    assert "stranger" not in sys.modules


def test_another_seed_is_named(trainbus):
    trainbus("fit", "config.yaml", "--seed=4")
    assert "`seed`" in trainbus("test", "config.yaml").err
    assert "`seed`" not in trainbus("test", "runs/a/config.yaml").err


def test_predictions_get_their_folder_and_a_path_that_is_text(trainbus):
    shown = trainbus("predict", "config.yaml", "--as_built", "--output=new/a\x1b[2Jb.pt")
    assert shown.out == "new/a\\x1b[2Jb.pt\n"
    assert torch.load("new/a\x1b[2Jb.pt") == [-1]


def test_a_failed_write_leaves_the_earlier_predictions_in_place(trainbus, monkeypatch):
    def full(_path):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out").mkdir()
    Path("out/p.pt").write_bytes(b"earlier")
    monkeypatch.setattr(files, "sync", full)
    shown = trainbus("predict", "config.yaml", "--as_built", "--output=out/p.pt", status=1)
    assert "the disk is full" in shown.err
    assert contents("out") == {Path("out/p.pt"): b"earlier"}
