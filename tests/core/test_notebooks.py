"""Cells that are run again, and trials that are finished with."""

import gc
import multiprocessing
import weakref

import pytest
import torch

import trainbus as tb
from support import Regressor, Scalar, batches, loader
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_optim import ClipGradients, SkipNonFinite
from trainbus_precision import Precision
from trainbus_report import CSVLog

CELL = """
@trainer.provide("training_step")
def step(model, batch):
    return model.w * {0}

@trainer.on("fit_end")
def report():
    heard.append({0})

for number in "ab":
    trainer.on("fit_end")(lambda: heard.append("x"))
"""


def run_cells(*cells):
    names = {"trainer": tb.Trainer(max_epochs=1), "heard": [], "__name__": "__main__"}
    for cell in cells:
        exec(cell, names)
    model = torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.zeros(()))})
    names["trainer"].fit(model, [0], optimizers=torch.optim.SGD(model.parameters(), 1.0))
    return model.w.item(), names["heard"]


def test_a_cell_that_is_run_again_replaces_its_functions():
    assert run_cells(CELL.format(1), CELL.format(2)) == (-2, [2, "x", "x"])


def test_functions_of_one_name_in_one_script_or_from_one_factory_stay_distinct():
    twice = '@trainer.on("fit_end")\ndef _():\n    heard.append("{}")\n'
    factory = "def make(x):\n    def note():\n        heard.append(x)\n    return note\n"
    attach = 'trainer.on("fit_end")(make("{}"))\n'
    named = (twice.format("a") + twice.format("b")).replace("def _", "def same")
    cells = [named, twice.format("c"), twice.format("d"), factory, *map(attach.format, "ef")]
    assert run_cells(CELL.format(1), *cells)[1] == [1, "x", "x", *"abcdef"]


@pytest.fixture
def _no_collector():
    tb.Trainer(max_epochs=1).fit(Regressor(), batches(1))  # torch's first imports keep frames.
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("model_goes_first", [False, True])
def test_a_finished_trial_is_freed_at_once(model_goes_first, tmp_path):
    plugins = [Accumulate(2), ClipGradients(norm=1), SkipNonFinite(), Precision("bf16")]
    trainer = tb.Trainer([*plugins, Checkpoint(tmp_path), CSVLog(tmp_path)], max_epochs=1)
    model = Regressor(torch.optim.Adam)
    trainer.fit(model, batches(), batches(1))
    held = [weakref.ref(one) for one in (model, model.net[0].weight, trainer.optimizers[0])]
    if model_goes_first:
        del model
        assert trainer.state_dict()["progress"]["step"] == 3
    trainer = model = None
    assert [reference() for reference in held] == [None] * 3


@pytest.mark.usefixtures("_no_collector")
def test_workers_go_with_the_trainer_even_if_the_model_is_kept():
    before, model = set(multiprocessing.active_children()), Regressor()
    tb.Trainer(max_epochs=1).fit(model, loader(num_workers=1, persistent_workers=True))
    assert set(multiprocessing.active_children()) <= before


def test_a_model_that_outlives_its_trainer_can_still_use_it():
    model, data = Scalar(), [1.0, 2.0]
    tb.Trainer([Accumulate(2)], max_epochs=1).fit(model, data)
    model.trainer.max_epochs = 3
    assert model.trainer.model is model
    model.trainer.fit(model, data)
    assert (model.trainer.progress.step, model.w.item()) == (3, -4.5)
