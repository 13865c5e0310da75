"""The best weights are never lost."""

import os
import shutil

import pytest
import torch
from torchmetrics import MeanMetric, MetricCollection

import trainbus as tb
from support import Scalar
from trainbus import options
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_distributed import DDP
from trainbus_metrics import EarlyStopping
from trainbus_report import RunRecord
from trainbus_report._record_file import read_record

VALUES = [0.3, 0.2, 0.5, 0.9, 0.6, 0.1, 0.4, 0.45]  # The highest is at step 4, the lowest at 6.
ONE = [[-1.0]]


class Gain(MeanMetric):
    higher_is_better = True


class Cost(MeanMetric):
    higher_is_better = False


class Walk(Scalar):
    """`w` is the number of updates, and validation logs that step's entry of `values`."""

    def __init__(self, name="val_loss", metric=None, values=VALUES):
        super().__init__()
        self.name, self.metric, self.values = name, metric, values

    def validation_step(self):
        value = self.values[int(self.w) - 1]
        if self.metric is not None:
            self.metric.update(value)
        self.log(self.name, value if self.metric is None else self.metric)


def fit(*plugins, model=None, epochs=8, train=ONE, **limits):
    model = Walk() if model is None else model
    tb.Trainer(plugins, max_epochs=epochs, **limits).fit(model, train, ONE)
    return int(model.w)


def steps_in(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("*.ckpt"))


def best_in(folder):
    load_weights(model := Scalar(), folder)
    return int(model.w)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "val_loss loss/val valLoss val_dice_loss top1_error val/error_rate val_ppl"),
        ("min", "val_loss_epoch val_loss/dataloader_idx_0 RMSE"),
        ("max", "val_accuracy val_r2 acc@1 acc_top5 val_f1_score val_mIoU val/MulticlassF1Score"),
        ("max", "val_map_50 rougeL mean_reward val-acc"),
        (None, "score val val_neg_loss negative_mse -loss 1-acc accuracy_drop loss_improvement"),
        (None, "val_acc_std error_free_rate inv_loss val_elbo val_lossless"),
    ],
)
def test_only_a_name_that_leaves_no_doubt_gives_the_direction(mode, names):
    assert {name: options.usual_mode(name) for name in names.split()} == dict.fromkeys(
        names.split(), mode
    )


@pytest.mark.parametrize(
    ("name", "metric", "monitor", "best"),
    [
        ("val_accuracy", lambda: None, "val_accuracy", 4),
        ("val_loss", lambda: None, "val_loss", 6),
        ("score", Gain, "score", 4),
        ("score", Cost, "score", 6),
        ("val_error", Gain, "val_error", 4),
        ("val", lambda: MetricCollection({"a": Cost(), "b": Gain()}), "val/b", 4),
    ],
)
def test_the_checkpoint_the_stop_and_the_record_agree_on_the_best(
    name, metric, monitor, best, tmp_path
):
    stopping = EarlyStopping(monitor, patience=9)
    plugins = Checkpoint(tmp_path, monitor=monitor, keep=1), stopping, RunRecord(tmp_path)
    fit(*plugins, model=Walk(name, metric()))
    assert (steps_in(tmp_path), best_in(tmp_path)) == ([best, 8], best)
    assert stopping.best == pytest.approx(VALUES[best - 1])
    assert read_record(tmp_path / "run.json")["best"][monitor]["step"] == best


def test_a_doubtful_name_is_refused_with_the_run_saved_and_mode_then_carries_on(tmp_path):
    with pytest.raises(tb.ConfigurationError, match=r'higher or a lower .score.*mode="max"'):
        fit(Checkpoint(tmp_path, monitor="score"), model=Walk("score"))
    with pytest.raises(tb.ConfigurationError, match="did not know"):
        best_in(tmp_path)
    assert steps_in(tmp_path) == [1]
    fit(Checkpoint(tmp_path, monitor="score", mode="max", resume=True), model=Walk("score"))
    assert best_in(tmp_path) == 4


@pytest.mark.parametrize("saving", [False, True])
def test_early_stopping_refuses_a_doubtful_name(saving, tmp_path):
    with pytest.raises(tb.ConfigurationError, match="EarlyStopping cannot tell"):
        fit(EarlyStopping("score"), *[Checkpoint(tmp_path)] * saving, model=Walk("score"))
    assert steps_in(tmp_path) == [1] * saving


def test_a_resume_removes_no_scored_file_before_the_metric_has_said_its_direction(tmp_path):
    def run(steps):
        saving = Checkpoint(tmp_path, monitor="val_error", keep=1, every_steps=1, resume=True)
        fit(saving, model=Walk("val_error", Gain()), epochs=9, max_steps=steps, validate_every=2)

    run(6)
    run(8)
    assert steps_in(tmp_path) == [4, 8]


def test_the_ranks_agree_on_the_direction_though_one_has_no_validation_batch(pair, tmp_path):
    def run(rank):
        saving = Checkpoint(tmp_path, monitor="score", load_best=True)
        trainer = tb.Trainer([DDP(), saving], max_epochs=8, device="cpu")
        trainer.fit(model := Walk("score", Gain()), ONE, [] if rank else ONE)
        return int(model.w)

    assert pair(run) == [4, 4]


@pytest.mark.parametrize("place", ["{}", "memory://{}"])
@pytest.mark.parametrize("epochs", [5, 8])
@pytest.mark.parametrize("source", ["a", "a/step-00000005.ckpt"])
def test_the_best_survives_a_resume_into_another_folder(source, epochs, place, tmp_path):
    def saving(folder, **more):
        return Checkpoint(folder, monitor="val_acc", keep=1, load_best=True, **more)

    fit(saving(tmp_path / "a"), model=Walk("val_acc"), epochs=5)
    other = place.format(tmp_path / "b")
    assert fit(saving(other, resume=tmp_path / source), model=Walk("val_acc"), epochs=epochs) == 4
    assert steps_in(tmp_path / "a") == [4, 5]
    shutil.rmtree(tmp_path / "a")
    assert best_in(other) == 4


def test_the_best_that_comes_along_replaces_an_overwritten_runs_file_of_its_step(tmp_path):
    fit(Checkpoint(tmp_path / "a", monitor="val_acc"), model=Walk("val_acc"), epochs=5)
    fit(Checkpoint(tmp_path / "b", keep=None), train=[[5.0]], model=Walk(values=[0] * 99))
    saving = Checkpoint(
        tmp_path / "b", monitor="val_acc", keep=1, resume=tmp_path / "a", overwrite=True
    )
    fit(saving, model=Walk("val_acc"))
    assert (steps_in(tmp_path / "b"), best_in(tmp_path / "b")) == ([4, 8], 4)


def test_a_resume_from_a_file_without_the_best_beside_it_says_so(tmp_path):
    fit(Checkpoint(tmp_path / "a", monitor="val_acc"), model=Walk("val_acc"), epochs=6)
    alone = shutil.copy(tmp_path / "a/step-00000006.ckpt", tmp_path / "last.ckpt")
    saving = Checkpoint(tmp_path / "b", monitor="val_acc", resume=alone, load_best=True)
    with pytest.warns(UserWarning, match="best checkpoint, step-00000004.ckpt with val_acc at 0.9"):
        assert fit(saving, model=Walk("val_acc")) == 8


def test_a_file_that_was_named_as_resume_outlives_this_run_and_the_next(tmp_path):
    fit(Checkpoint(tmp_path), epochs=2)
    fit(Checkpoint(tmp_path, keep=1, resume=tmp_path / "step-00000002.ckpt"), epochs=5)
    assert steps_in(tmp_path) == [2, 5]
    fit(Checkpoint(tmp_path, keep=1, resume=True))
    assert steps_in(tmp_path) == [2, 8]


def test_a_damaged_best_is_noticed_at_the_resume_and_the_next_best_is_kept(tmp_path):
    def run(epochs):
        model = Walk("val_acc")
        model.register_buffer("bulk", torch.full([999], 7.0))
        saving = Checkpoint(tmp_path, monitor="val_acc", resume=True, load_best=True)
        return fit(saving, model=model, epochs=epochs)

    run(6)
    best, seven = tmp_path / "step-00000004.ckpt", torch.tensor([7.0]).numpy().tobytes()
    best.write_bytes(best.read_bytes().replace(seven * 9, bytes(36), 1))
    with pytest.warns(UserWarning, match="step-00000004.ckpt is damaged.* It was the best"):
        assert run(8) == 5
    assert "step-00000004.damaged" in os.listdir(tmp_path)  # noqa: PTH208


@pytest.mark.parametrize("end", ["max_epochs", "max_steps", "stop", "stop in epoch_end"])
def test_the_last_weights_are_scored_before_earlier_ones_replace_them(end, tmp_path):
    model = Walk(values=range(0, -99, -1))  # Every update is an improvement.
    trainer = tb.Trainer(
        [Checkpoint(tmp_path, monitor="val_loss", load_best=True)],
        max_epochs=3 if end == "max_epochs" else 9,
        max_steps=11 if end == "max_steps" else None,
        validate_every=5,
    )
    if end == "stop":
        trainer.on("step_end", every=7)(lambda trainer: trainer.stop())
    if end == "stop in epoch_end":
        trainer.on("epoch_end", every=2)(lambda trainer: trainer.stop())
    validated = []
    trainer.on("evaluation_end")(lambda trainer: validated.append(trainer.progress.step))
    trainer.fit(model, ONE * 3, ONE)
    last = {"max_epochs": 9, "max_steps": 11, "stop": 7, "stop in epoch_end": 6}[end]
    assert (int(model.w), best_in(tmp_path)) == (last, last)
    assert validated == [*range(5, last, 5), last]
