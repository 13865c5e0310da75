"""The rows of `scale.py` that write or read files."""

import csv
import functools
import itertools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image

import trainbus as tb
from scale_training import Case, Model, Pair, batches, deep, fit, loop
from scale_training import case as any_case
from trainbus_checkpoint import Checkpoint, export, load_weights
from trainbus_report import CSVLog, JSONLog, log_media, plot

CASES: dict[str, tuple[Case, int, str]] = {}
case = functools.partial(any_case, into=CASES)
_HEADER = ["stage", "scope", "epoch", "step", "lr", "steps_per_second", "loss"]


class WithAdam(Model):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = torch.optim.Adam(self.parameters())
        return self.optimizer


def saved(size: int, folder: Path) -> tuple[WithAdam, Any]:
    """Return a model that has made one update, with our checkpoint and a plain one."""
    model, data = WithAdam(deep(size + 1, 512)), batches(1, width=512)
    fit(model, data, Checkpoint(folder / "run"))
    save_by_hand(model, folder / "plain.pt")
    return model, data


def save_by_hand(model: WithAdam, path: Path) -> None:
    with path.open("wb") as file:
        torch.save({"model": model.state_dict(), "optimizer": model.optimizer.state_dict()}, file)
        os.fsync(file)


@case(1, "MB of weights")
def save(size: int, folder: Path) -> Pair:
    """Twenty updates, and a save after every tenth."""
    model, data = WithAdam(deep(size + 1, 512)), batches(20, width=512)

    def by_hand() -> None:
        step = itertools.count(1)
        loop(model, data, after=lambda: next(step) % 10 or save_by_hand(model, folder / "plain.pt"))

    return lambda: fit(model, data, Checkpoint(folder, every_steps=10, overwrite=True)), by_hand


@case(1, "MB of weights")
def resume(size: int, folder: Path) -> Pair:
    model, data = saved(size, folder)

    def by_hand() -> None:
        state = torch.load(folder / "plain.pt")
        model.load_state_dict(state["model"])
        model.configure_optimizers().load_state_dict(state["optimizer"])

    return lambda: fit(model, data, Checkpoint(folder / "run", resume=True)), by_hand


@case(1, "MB of weights")
def load(size: int, folder: Path) -> Pair:
    model, _ = saved(size, folder)
    return (
        lambda: load_weights(model, folder / "run"),
        lambda: model.load_state_dict(torch.load(folder / "plain.pt")["model"]),
    )


@case(1, "MB of weights")
def exporting(size: int, folder: Path) -> Pair:
    saved(size, folder)
    names = (folder / f"{number}.pt" for number in itertools.count())
    return (
        lambda: export(folder / "run", next(names)),
        lambda: torch.save(torch.load(folder / "plain.pt")["model"], next(names)),
    )


def _logging(kind: Any, writer: Callable[[Any], Any], size: int, folder: Path) -> Pair:
    data, model = batches(size), Model(deep(2), lambda m, logits, _: m.log("x", logits.mean()))

    def by_hand() -> None:
        with (folder / "plain").open("w") as file:
            write, step = writer(file), itertools.count()
            place = "train", "step", 0

            def also(_: Model, logits: torch.Tensor, __: torch.Tensor) -> None:
                write([*place, next(step), 0.001, 1 / 3, logits.mean().item()])

            loop(Model(model.net, also), data)

    def ours() -> None:
        shutil.rmtree(folder / "run", ignore_errors=True)
        fit(model, data, kind(folder / "run"))

    return ours, by_hand


@case(300, "steps")
def csv_log(size: int, folder: Path) -> Pair:
    return _logging(CSVLog, lambda file: csv.writer(file).writerow, size, folder)


@case(300, "steps")
def json_log(size: int, folder: Path) -> Pair:
    def writer(file: Any) -> Callable[[Any], None]:
        return lambda row: print(json.dumps(dict(zip(_HEADER, row, strict=True))), file=file)

    return _logging(JSONLog, writer, size, folder)


def long_log(size: int, folder: Path) -> Path:
    with (path := folder / "metrics.csv").open("w", newline="") as file:
        rows = (["train", "step", 0, n, 0.001, 100 + n / 7, 1 / n] for n in range(1, size))
        csv.writer(file).writerows([_HEADER, *rows])
    return path


@case(10_000, "rows")
def reopen_log(size: int, folder: Path) -> Pair:
    """By hand, the rows are counted to find where the checkpoint was, and one is added."""
    path, trainer = long_log(size, folder), tb.Trainer([CSVLog(folder)])

    def by_hand() -> None:
        with path.open("r+", newline="") as file:
            csv.writer(file).writerow(
                ["train", "step", 0, sum(1 for _ in csv.reader(file)), 1, 1, 1]
            )

    return lambda: trainer.log("loss", 1.0), by_hand


@case(10_000, "rows")
def plotting(size: int, folder: Path) -> Pair:
    path = long_log(size, folder)

    def by_hand() -> None:
        columns: list[list[float]] = [[], [], [], []]
        with path.open(newline="") as file:
            for row in itertools.islice(csv.reader(file), 1, None):
                for column, cell in zip(columns, row[3:]):  # noqa: B905
                    column.append(float(cell))
        figure = Figure(figsize=(8.4, 5.8))
        for number in (1, 2, 3):
            figure.add_subplot(2, 2, number).plot(columns[0], columns[number], lw=1)
        figure.savefig(folder / "plain.png")

    return lambda: plot(folder).savefig(folder / "ours.png"), by_hand


@case(4, "images")
def media(size: int, folder: Path) -> Pair:
    trainer, images = tb.Trainer([CSVLog(folder)]), torch.rand(size, 3, 64, 64)
    names = map(str, itertools.count())

    def by_hand() -> None:
        strip = (images * 255).round().byte().permute(0, 2, 3, 1).flatten(0, 1)
        Image.fromarray(strip.numpy()).save(folder / "plain.png")

    return lambda: log_media(trainer, next(names), images), by_hand
