"""Logging a vector or a matrix."""

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as sklearn

import trainbus as tb
from support import Scalar
from trainbus_checkpoint import Checkpoint
from trainbus_metrics import Results

ROWS = torch.rand(500, 4, generator=torch.Generator().manual_seed(0))
SIZES = [1 + at % 3 for at in range(500)]


def fit(*plugins, form=torch.clone, steps=500, **options):
    trainer = tb.Trainer(plugins, max_epochs=1, max_steps=steps)

    @trainer.on("batch_end")
    def log(batch_idx):
        row, given = ROWS[batch_idx], {"batch_size": SIZES[batch_idx], "on_epoch": True, **options}
        trainer.log("v", form(row), **given)
        trainer.log("m", form(row.view(2, 2)), **given)
        for at, value in enumerate(row):
            trainer.log(f"one{at}", value, **given)

    return trainer.fit(Scalar(), [[1.0]] * 500)


@pytest.mark.parametrize("form", [torch.clone, np.asarray])
@pytest.mark.parametrize("reduce_fx", ["mean", "sum", "max"])
@pytest.mark.parametrize("on_step", [False, True])
def test_each_element_gets_the_bits_that_it_would_alone(form, reduce_fx, on_step):
    found = fit(form=form, reduce_fx=reduce_fx, on_step=on_step)
    wanted = {"mean": np.average(ROWS, 0, SIZES), "sum": ROWS.sum(0), "max": ROWS.amax(0)}
    for ending in ("_step", "_epoch") if on_step else ("",):
        alone = [found[f"one{at}{ending}"] for at in range(4)]
        assert [found[f"v/{at}{ending}"] for at in range(4)] == alone
        assert [found[f"m/{at // 2}/{at % 2}{ending}"] for at in range(4)] == alone
    assert alone == pytest.approx(wanted[reduce_fx].tolist(), rel=1e-5)


def test_a_resume_in_mid_epoch_loses_no_row(tmp_path):
    fit(Checkpoint(tmp_path), steps=130, on_step=False)
    assert fit(Checkpoint(tmp_path, resume=True), on_step=False) == fit(on_step=False)


def test_a_confusion_matrix_and_the_classes_recalls_equal_scikit_learns():
    guesses, targets = torch.randint(3, (2, 50), generator=torch.Generator().manual_seed(0))
    trainer, model = tb.Trainer(), Scalar()
    model.matrix = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
    model.recall = torchmetrics.Recall("multiclass", num_classes=3, average=None)

    @trainer.provide("validation_step")
    def step(batch):
        for name in ("matrix", "recall"):
            getattr(model, name)(*batch)
            trainer.log(name, getattr(model, name), on_step=name == "recall", on_epoch=True)

    found = trainer.validate(model, list(zip(guesses.split(8), targets.split(8), strict=True)))
    matrix = [[found[f"matrix/{row}/{column}"] for column in range(3)] for row in range(3)]
    assert matrix == sklearn.confusion_matrix(targets, guesses).tolist()
    recalls = sklearn.recall_score(targets, guesses, average=None)
    assert [found[f"recall_epoch/{at}"] for at in range(3)] == pytest.approx(recalls)


def test_a_loss_that_was_not_reduced_is_not_taken_for_classes():
    trainer = tb.Trainer()
    trainer.provide("validation_step")(lambda batch: trainer.log("loss", batch.sum(1)))
    with pytest.warns(UserWarning, match=r"the batch has 5 rows.*pass `batch_size=`"):
        trainer.validate(Scalar(), [torch.ones(5, 2)])


def test_results_takes_them_too():
    results = Results()
    results.log("v", torch.tensor([1.0, 2.0]), batch_size=3)
    results.log("v", torch.tensor([5.0, 6.0]))
    assert results.epoch_values() == {"v/0": 2, "v/1": 3}
