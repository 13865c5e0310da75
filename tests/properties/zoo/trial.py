"""Running a job under a set-up, with a trainer and in its plain loop, and comparing the two."""

import collections
import csv
import dataclasses
import itertools
import signal
import warnings
from pathlib import Path

import torch

import trainbus as tb
from properties.zoo.job import BATCH, CUTS
from properties.zoo.plain import DECAY, NORM, Loop
from support import Killed
from trainbus_accumulate import Accumulate
from trainbus_batching import FastLoader
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_distributed import DDP
from trainbus_lrfind import lr_find
from trainbus_metrics import SanityCheck
from trainbus_optim import ClipGradients, WeightAverage
from trainbus_precision import Precision
from trainbus_report import CSVLog

ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True)
class Setup:
    job: type
    plugins: tuple = ("csv", "checkpoint")  # In their order. "sweep" stands for `lr_find`.
    accumulate: int = 1
    ranks: int = 1
    shuffle: str | None = None  # The generator that shuffles: "global" or "own".
    short_batch: bool = False
    every_steps: int | None = None
    interruptions: tuple = ()  # Each is how, in which hook, and at which call of it.
    seed: int = 0
    device: str = "cpu"

    @property
    def cuts(self):
        return CUTS.intersection(self.plugins)


class BrokenError(Exception):
    """A mistake in the user's code."""


def start(setup, rank, batch_size):
    """Run the top of the script."""
    tb.seed_everything(setup.seed)
    job = setup.job().to(torch.float32 if "bf16" in setup.plugins else torch.float64)
    own = torch.Generator().manual_seed(setup.seed) if setup.shuffle == "own" else None
    rows = 22 if setup.short_batch else 24
    train, val = job.data(rows, batch_size, shuffle=setup.shuffle is not None, generator=own)
    tb.seed_everything(setup.seed + 1 + rank)
    return job, train, val


def trainer_for(setup, job, train, folder):
    makers = {
        "accumulate": lambda: Accumulate(setup.accumulate),
        "clip": lambda: ClipGradients(norm=NORM),
        "average": lambda: WeightAverage(DECAY),
        "micro-batch": job.micro_batch,
        "regroup": job.regroup,
        "fast-loader": FastLoader,
        "sanity-check": SanityCheck,
        "bf16": lambda: Precision("bf16"),
        "csv": lambda: CSVLog(folder),
        "checkpoint": lambda: Checkpoint(
            folder,
            resume=True,
            monitor="val_loss",
            every_steps=setup.every_steps,
            **job.checkpoint_options,
        ),
    }
    plugins = [makers[name]() for name in setup.plugins if name != "sweep"]
    plugins += [*job.own_plugins(train), *([DDP()] if setup.ranks > 1 else [])]
    return tb.Trainer(plugins, device=setup.device, disable=["progress"], **job.limits)


class Attempt:
    """One run of the script, from a fresh model and trainer."""

    def __init__(self, setup, rank, folder, interruption=None):
        self.setup, self.interrupted, self.metrics = setup, None, None
        self.has_trained = False
        self.job, self.train, self.val = start(setup, rank, BATCH)
        self.trainer = trainer_for(setup, self.job, self.train, folder)
        if interruption:
            self._interrupt(*interruption)

    def run(self):
        if "sweep" in self.setup.plugins:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The loss was still falling")
                lr_find(self.trainer, self.job, self.train, min_lr=1e-3, max_lr=0.1, steps=4)
        try:
            for metrics in self.job.fits(self.trainer, self.train, self.val):
                self.metrics = metrics
                if self.interrupted:
                    break
        except (BrokenError, Killed, KeyboardInterrupt):
            if not self.interrupted:
                raise

    def _interrupt(self, how, hook, call):
        calls = itertools.count(1)

        @self.trainer.on("step_end", fork=False)
        def note():
            self.has_trained = True

        @self.trainer.on(hook, fork=False)
        def interrupt(trainer):
            if next(calls) != call:
                return
            self.interrupted = how
            if how == "stop":
                trainer.stop()
            elif how == "ctrl-c":
                signal.raise_signal(signal.SIGINT)
            else:
                raise {"exception": BrokenError, "kill": Killed}[how]


def check(setup, folder, rank=0):
    """Assert that the job gives its plain loop's results. Return False if it was refused."""
    stops = set()
    for interruption in [*setup.interruptions, None]:
        attempt = Attempt(setup, rank, folder, interruption)
        try:
            attempt.run()
        except tb.ConfigurationError:
            if not setup.job.unsuited.intersection(setup.plugins):
                raise
            untrained = start(setup, rank, BATCH)[0].state_dict()
            assert_close(attempt.job.state_dict(), untrained, 0, "a refused job's weights")
            return False
        if attempt.interrupted == "stop" and attempt.has_trained:  # Or it leaves all as it was.
            stops.add(attempt.trainer.progress.step)

    job, train, val = start(setup, rank, BATCH * setup.ranks)
    loop = Loop(job.to(setup.device), val, setup, rank, stops)
    job.plain(loop, train)
    tolerance = 0 if loop.exact else ROUNDING
    assert attempt.trainer.progress.step == loop.step
    assert_close(attempt.job.state_dict(), job.state_dict(), tolerance, "the weights")
    last = loop.validated[loop.step][0]
    assert_close(attempt.metrics["val_loss"], last, ROUNDING, "the returned metric")
    if "csv" in setup.plugins and rank == 0:
        check_rows(Path(folder, "metrics.csv"), loop)
    if "checkpoint" in setup.plugins and rank == 0:
        best = start(setup, rank, BATCH)[0]
        load_weights(best, folder)
        _, weights = min(loop.validated.values(), key=lambda pair: pair[0])
        assert_close(best.state_dict(), weights, tolerance, "the best checkpoint")
    return True


def check_rows(path, loop):
    with path.open(newline="") as file:
        found = [
            ((row["stage"], row["scope"], int(row["epoch"]), int(row["step"]), name), float(value))
            for row in csv.DictReader(file)
            for name, value in row.items()
            if "loss" in name and value and row["scope"] != "partial"
        ]
    assert [key for key, _ in found] == [key for key, _ in loop.rows], difference(found, loop.rows)
    assert_close(dict(found), dict(loop.rows), ROUNDING, "the logged rows")


def difference(found, expected):
    found, expected = (collections.Counter(key for key, _ in rows) for rows in (found, expected))
    return f"extra rows: {list(found - expected)}, missing rows: {list(expected - found)}"


def assert_close(found, expected, tolerance, what):
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance, check_device=False,
        msg=lambda text: f"{what}: {text}",
    )  # fmt: skip
