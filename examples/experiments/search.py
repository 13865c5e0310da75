"""Search for the width and the rate with Optuna. Each trial gets a folder with its own record."""

import argparse

import optuna
from job import Data, Net

import trainbus as tb
from trainbus_checkpoint import Checkpoint
from trainbus_optuna import Optuna
from trainbus_report import CSVLog, RunRecord


def objective(trial: optuna.Trial) -> float:
    tb.seed_everything(0)
    model = Net(trial.suggest_int("hidden", 8, 128), trial.suggest_float("lr", 1e-4, 0.1, log=True))
    folder, data = f"runs/trial-{trial.number}", Data()
    plugins = [
        Optuna(trial, "val_loss"),
        RunRecord(folder),
        Checkpoint(folder, monitor="val_loss"),
        CSVLog(folder),
    ]
    trainer = tb.Trainer(plugins, max_epochs=8, disable=["progress"])
    trainer.fit(model, data.train, data.val)
    return trainer.metrics["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=8)
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2),
    )
    study.optimize(objective, parser.parse_args().trials)
    print(f"The best is runs/trial-{study.best_trial.number}, with {study.best_params}.")


if __name__ == "__main__":
    main()
