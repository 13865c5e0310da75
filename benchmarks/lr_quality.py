"""How well training goes at each finder's suggested rate, beside a grid search.

Every score is from a plain PyTorch loop: 200 steps at a constant rate, then held-out accuracy, or
loss for text. Each is the mean over the seeds; a finder suggests a rate for each seed.
"""

import argparse
import contextlib
import io
import itertools
import json
import logging
import math
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.tuner.tuning import Tuner
from torch import Tensor, nn
from torch.nn import functional as F

import trainbus as tb
from tasks import TASKS, Split, Task
from trainbus_lrfind import Sweep, lr_find

STEPS = 200
GRID = [10 ** (exponent / 3) for exponent in range(-10, 1)]
METHODS = ("minimum", "steepest", "valley")


class Batches:
    def __init__(self, task: Task) -> None:
        self.task = task

    def __iter__(self) -> Iterator[Split]:
        x, y = self.task.data()[0]
        for rows in torch.randperm(len(y)).split(self.task.batch_size)[:-1]:
            yield x[rows], y[rows]


def network(task: Task, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return task.network()


def score(task: Task, seed: int, rate: float) -> float:
    net = network(task, seed)
    optimizer = task.optimizer(net.parameters(), lr=rate)
    for x, y in itertools.islice(
        itertools.chain.from_iterable(itertools.repeat(Batches(task))), STEPS
    ):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    x, y = task.data()[1]
    with torch.no_grad():
        logits = net(x)
    return float(
        F.cross_entropy(logits, y) if task.is_text else (logits.argmax(1) == y).float().mean()
    )


def our_sweep(task: Task, seed: int) -> Sweep:
    net, trainer = network(task, seed), tb.Trainer(device="cpu", disable=["progress"])
    trainer.provide("training_step")(lambda batch: F.cross_entropy(net(batch[0]), batch[1]))
    sweep = lr_find(
        trainer, net, Batches(task), optimizers=task.optimizer(net.parameters(), lr=1e-3)
    )
    assert sweep is not None
    return sweep


def lightnings_rate(task: Task, seed: int) -> float:
    class Model(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.lr = network(task, seed), 1e-3

        def training_step(self, batch: Split) -> Tensor:
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return task.optimizer(self.parameters(), lr=self.lr)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        trainer = lightning.Trainer(
            accelerator="cpu", default_root_dir=folder, max_epochs=-1, logger=False,
            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        finder = Tuner(trainer).lr_find(Model(), Batches(task))
    return (finder and finder.suggestion()) or math.nan


def measure(task: Task, seeds: range) -> dict[str, Any]:
    sweeps = [our_sweep(task, seed) for seed in seeds]
    rates = {method: [sweep.suggestion(method) for sweep in sweeps] for method in METHODS}
    rates["Lightning"] = [lightnings_rate(task, seed) for seed in seeds]
    return {
        "grid": {rate: [score(task, seed, rate) for seed in seeds] for rate in GRID},
        "rates": rates,
        "scores": {
            n: [score(task, s, r) for s, r in zip(seeds, found, strict=True)]
            for n, found in rates.items()
        },
        "raw_losses": [sweep.raw_losses for sweep in sweeps],
    }


def row(name: str, task: Task, measured: dict[str, Any]) -> str:
    """A seed has diverged if it ends less than half way from guessing to the grid's best."""
    sign, guess = (-1, math.log(128)) if task.is_text else (1, 0.1)
    means = {rate: statistics.fmean(scores) for rate, scores in measured["grid"].items()}
    rate = max((r for r in means if math.isfinite(means[r])), key=lambda r: sign * means[r])
    cells = [f"{means[rate]:.3f} at {rate:.2g}"]
    for method, scores in measured["scores"].items():
        failed = sum(not sign * value > sign * (guess + means[rate]) / 2 for value in scores)
        cell = (
            f"{statistics.fmean(scores):.3f} at {statistics.median(measured['rates'][method]):.2g}"
        )
        cells.append(cell + (f" ({failed} failed)" if failed else ""))
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=10, help="0 to 9 tuned the default")
    parser.add_argument("--json", type=Path, help="write every score and curve here")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    seeds, results = range(options.first_seed, options.first_seed + options.seeds), {}
    print(f"| Task | Grid | {' | '.join(METHODS)} | Lightning |\n|---|---|---|---|---|---|")
    for name, task in TASKS.items():
        results[name] = measure(task, seeds)
        print(row(name, task, results[name]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
