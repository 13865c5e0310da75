"""Real Optuna studies."""

import contextlib
import json

import optuna
import pytest
import torch

import trainbus as tb
from support import Scalar
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP
from trainbus_optuna import Optuna
from trainbus_report import RunRecord

DATA = [torch.ones(2)] * 2


class Rising(Scalar):
    def validation_step(self, batch):
        self.log("val_loss", float(self.trainer.progress.epoch))


def study_that_prunes_above(limit):
    return optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=limit))


@pytest.mark.parametrize(("limit", "status", "epochs"), [(0.5, "pruned", 2), (9, "finished", 4)])
def test_a_trial_gets_each_epochs_value_and_a_record(tmp_path, limit, status, epochs):
    def objective(trial):
        trial.suggest_int("width", 7, 7)
        plugins = [Optuna(trial, "val_loss"), RunRecord(tmp_path), Checkpoint(tmp_path)]
        return tb.Trainer(plugins, max_epochs=4).fit(Rising(), DATA, DATA)["val_loss"]

    study = study_that_prunes_above(limit)
    study.optimize(objective, 1)
    (trial,), record = study.trials, json.loads((tmp_path / "run.json").read_text())
    assert trial.state.name == {"pruned": "PRUNED", "finished": "COMPLETE"}[status]
    assert trial.intermediate_values == {epoch: epoch for epoch in range(epochs)}
    assert (record["status"], record["hyperparameters"]) == (status, {"width": 7})
    assert max(tmp_path.glob("*.ckpt")).name == f"step-{2 * epochs:08}.ckpt"


def test_a_rate_that_is_suggested_with_the_optimizer_is_recorded(tmp_path):
    trial, model = study_that_prunes_above(9).ask(), Rising()
    model.configure_optimizers = lambda: torch.optim.SGD(
        model.parameters(), trial.suggest_float("lr", 0.25, 0.25)
    )
    plugins = [RunRecord(tmp_path), Optuna(trial, "val_loss")]
    tb.Trainer(plugins, max_epochs=1).fit(model, DATA, DATA)
    assert json.loads((tmp_path / "run.json").read_text())["hyperparameters"] == {"lr": 0.25}


def test_all_ranks_are_pruned_at_one_step_and_can_go_on_to_the_next_trial(pair):
    def search(rank):
        study, steps = study_that_prunes_above(0.5), []
        for _ in range(2):
            plugin = Optuna(None if rank else study.ask(), "val_loss")
            trainer = tb.Trainer([plugin, DDP(shard=False)], max_epochs=4, validate_every=1)
            with pytest.raises(optuna.TrialPruned):
                trainer.fit(Rising(), DATA, DATA)
            steps.append(trainer.progress.step)
        return steps

    assert pair(search) == [[3, 3]] * 2


def test_a_metric_that_never_comes_or_a_missing_trial_is_an_error():
    trainer = tb.Trainer([Optuna(study_that_prunes_above(1).ask(), "val_los")], max_epochs=9)
    with pytest.raises(tb.ConfigurationError, match=r"'val_los'.*\['val_loss'\]"):
        trainer.fit(Rising(), DATA, DATA)
    assert trainer.progress.epoch == 1
    with pytest.raises(tb.ConfigurationError, match="no epoch value"):
        tb.Trainer([Optuna(study_that_prunes_above(1).ask(), "a")], max_steps=1).fit(Rising(), DATA)
    with pytest.raises(tb.ConfigurationError, match="no trial on rank 0"):
        tb.Trainer([Optuna(None, "val_loss")], max_epochs=1).fit(Rising(), DATA, DATA)


@pytest.mark.parametrize(
    ("direction", "monitor", "mode", "refused"),
    [
        ("minimize", "val_accuracy", None, True),
        ("maximize", "val_loss", None, True),
        ("maximize", "score", "min", True),
        ("maximize", "val_accuracy", None, False),
        ("maximize", "score", None, False),
        ("minimize", "val_accuracy", "min", False),
    ],
)
def test_a_study_that_would_prune_the_best_trials_is_refused(direction, monitor, mode, refused):
    trial = optuna.create_study(direction=direction).ask()
    trainer = tb.Trainer([Optuna(trial, monitor, mode=mode)], max_epochs=1)
    trainer.on("epoch_end")(lambda trainer: trainer.log(monitor, 0.5))
    refusal = pytest.raises(tb.ConfigurationError, match="best trials would be pruned")
    with refusal if refused else contextlib.nullcontext():
        trainer.fit(Scalar(), [[1.0]])
    assert trainer.progress.step == (not refused)
