"""An interruption or a side failure saves the run, and the resumed run is the uninterrupted one."""

import datetime
import itertools
import shutil
import signal
import time

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import trainbus as tb
from curves import read_curves
from plugins.checkpoint.job import Augmented, Model
from support import Scalar, batches
from trainbus.inspection import local_shard
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, TimeLimit
from trainbus_distributed import DDP, FSDP
from trainbus_optim import WeightAverage
from trainbus_report import CSVLog, JSONLog, TensorBoard

ONES = [[1.0]] * 4
LOGS = [CSVLog, JSONLog, TensorBoard]


class Counting(Model):
    """Its validation changes saved state, and its result steers the training."""

    def __init__(self):
        super().__init__(metric=False)
        self.total = torchmetrics.SumMetric()

    def validation_step(self, batch):
        self.seen += 1
        self.total.update(batch[0].sum())
        super().validation_step(batch)

    def evaluation_end(self):
        self.log("total", self.total.compute())
        self.total.reset()

    def epoch_start(self):
        draw = self.trainer.broadcast(torch.rand(()).item())
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9 + draw / 10

    def step_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] += (
            self.trainer.metrics.get("val_loss", 0) / 1e3
        )


class Failing(Augmented):
    def __init__(self, at):
        super().__init__()
        self.check = fault_at(at, lambda: 1 / 0)

    def __getitem__(self, index):
        self.check()
        return super().__getitem__(index)


def fault_at(count, fault):
    calls = itertools.count(1)
    return lambda: fault() if next(calls) == count else None


def fit(folder, prepare=None, plugins=(), train_at=None, val_at=None, **limits):
    model = Counting()
    tb.seed_everything(0)
    saving = [Checkpoint(folder, every_steps=100, resume=True)] if folder else []
    trainer = tb.Trainer([*saving, Accumulate(2), *plugins], **limits or {"max_epochs": 3})
    if prepare:
        prepare(trainer)
    val = DataLoader(Failing(val_at), 4, shuffle=True, generator=torch.Generator().manual_seed(3))
    rows = Failing(None)

    @trainer.on("fit_start")
    def plant():  # Before this, ranks load a few rows to compare their data.
        rows.check = Failing(train_at).check

    metrics = trainer.fit(model, DataLoader(rows, 4, shuffle=True), val)
    return [local_shard(p).tolist() for p in model.parameters()], model.seen, metrics


def saved(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("*.ckpt"))


@pytest.mark.parametrize(
    ("limits", "step"),
    [({"max_epochs": 3}, 6), ({"max_epochs": 3, "validate_every": 2}, 4), ({"max_steps": 5}, 5)],
)
@pytest.mark.parametrize("how", ["signal", "step", "loader"])
def test_a_validation_is_cut_short_and_run_again(how, limits, step, tmp_path):
    faults = {"signal": lambda: signal.raise_signal(signal.SIGTERM), "step": lambda: 1 / 0}
    ran = []

    def prepare(trainer):
        trainer.on("eval_batch_start")(lambda: ran.append(1))
        if how in faults:
            trainer.on("eval_batch_end")(fault_at(9, faults[how]))

    with pytest.raises(SystemExit if how == "signal" else ZeroDivisionError):
        fit(tmp_path, prepare, val_at=35 if how == "loader" else None, **limits)
    assert (len(ran), saved(tmp_path)) == (9, [step])
    assert fit(tmp_path, **limits) == fit(None, **limits)


@pytest.mark.parametrize(("sample", "step"), [(15, 1), (24, 3), (29, 3), (43, 5)])
def test_a_loader_that_fails_in_mid_window_loses_nothing(sample, step, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, train_at=sample)
    assert saved(tmp_path) == [step]
    assert fit(tmp_path) == fit(None)


def test_a_failure_inside_a_window_saves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, lambda trainer: trainer.on("after_backward")(fault_at(4, lambda: 1 / 0)))
    assert saved(tmp_path) == []


def test_any_logger_that_fails_is_raised_after_a_save(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, lambda trainer: trainer.on("metrics_ready")(fault_at(3, lambda: 1 / 0)))
    assert 0 < saved(tmp_path)[0] < 9
    assert fit(tmp_path) == fit(None)


@pytest.mark.parametrize("kind", LOGS)
def test_a_log_whose_folder_goes_costs_no_step(kind, tmp_path):
    def prepare(trainer):
        trainer.on("step_end")(fault_at(4, lambda: shutil.rmtree(tmp_path / "log")))

    assert fit(tmp_path, prepare, [kind(tmp_path / "log")]) == fit(None)
    assert any(file.stat().st_size for file in (tmp_path / "log").glob("[me]*"))


DAMAGE = {
    "removed": lambda file: file.unlink(),
    "emptied": lambda file: file.write_bytes(b""),
    "no header": lambda file: file.write_bytes(b"x" + file.read_bytes()),
    "not text": lambda file: file.write_bytes(file.read_bytes() + b"\xff\x00\n"),
}


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("how", DAMAGE)
def test_a_log_that_is_damaged_in_mid_run_does_not_block_a_resume(kind, how, tmp_path):
    def damage():
        for file in (tmp_path / "log").glob("[me]*"):
            DAMAGE[how](file)

    for epochs in (2, 3):
        plugins = [Checkpoint(tmp_path, resume=True), kind(tmp_path / "log")]
        trainer = tb.Trainer(plugins, max_epochs=epochs)
        trainer.on("step_end")(fault_at(6, damage))
        trainer.fit(model := Scalar(), ONES)
    assert model.w.item() == -12
    if kind is not JSONLog or how in ("removed", "emptied"):
        assert [step for step, _ in read_curves(tmp_path / "log")["lr"]][-4:] == [9, 10, 11, 12]


@pytest.mark.parametrize("kind", [Checkpoint, *LOGS])
def test_a_second_writer_is_refused_and_the_first_goes_on(kind, tmp_path):
    trainer = tb.Trainer([kind(tmp_path)], max_epochs=1)

    @trainer.on("step_end", every=2)
    def intrude():
        with pytest.raises(tb.ConfigurationError, match="Another trainer"):
            tb.Trainer([kind(tmp_path)], max_epochs=1).fit(Scalar(), ONES)

    trainer.fit(Scalar(), ONES)
    assert saved(tmp_path) == [4] or len(read_curves(tmp_path)["lr"]) == 4


@pytest.mark.parametrize("how", ["signal", "validation", "log"])
def test_what_befalls_one_rank_saves_all(how, pair, tmp_path):
    def job(rank):
        def prepare(trainer):
            if how == "log" and rank == 0:
                trainer.on("metrics_ready")(fault_at(3, lambda: 1 / 0))
            elif how != "log" and rank == 1:
                fault = (lambda: signal.raise_signal(signal.SIGUSR1)) if how == "signal" else None
                trainer.on("eval_batch_end")(fault_at(1, fault or (lambda: 1 / 0)))

        with pytest.raises((SystemExit, ZeroDivisionError, RuntimeError)) as caught:
            fit(tmp_path, prepare, [DDP(timeout=60)])
        steps = saved(tmp_path)
        same = fit(tmp_path, None, [DDP()]) == fit(None, None, [DDP()])
        return repr(caught.value), len(steps), same

    for error, files, same in pair(job):
        assert ("138" if how == "signal" else "ZeroDivisionError") in error
        assert (files, same) == (1, True)


@pytest.mark.parametrize("strategy", [DDP, FSDP])
@pytest.mark.parametrize(("rank", "sample"), [(1, 9), (0, 15), (1, 16), (1, 20)])
def test_one_ranks_corrupt_sample_saves_all_and_all_name_it(strategy, rank, sample, pair, tmp_path):
    def job(own):
        def run(folder, at=None):
            return fit(folder, plugins=[strategy(timeout=60)], train_at=at if own == rank else None)

        errors = []
        for folder in (None, tmp_path):
            with pytest.raises((ZeroDivisionError, RuntimeError)) as caught:
                run(folder, sample)
            errors.append(repr(caught.value))
        return errors, saved(tmp_path), run(tmp_path) == run(None)

    for errors, steps, same in pair(job):
        assert all("ZeroDivisionError" in error for error in errors)
        assert (len(steps), same) == (1, True)


@pytest.mark.parametrize("where", ["eval_batch_start", "second unit", "eval_batch_end"])
def test_a_validation_that_fails_on_one_sharded_rank_saves_all(where, pair, tmp_path):
    def job(rank):
        def run(folder, fails=False):
            def prepare(trainer):
                fault = fault_at(2 * (fails and rank), lambda: 1 / 0)
                if where != "second unit":
                    trainer.on(where)(fault)
                    return

                @trainer.on("fit_start")
                def plant(model):
                    layer = model.net[0]
                    layer.register_forward_hook(lambda *_: None if layer.training else fault())

            return fit(
                folder, prepare, [FSDP(timeout=60, wrap=torch.nn.Linear), WeightAverage(0.5)]
            )

        with pytest.raises((ZeroDivisionError, RuntimeError)) as caught:
            run(tmp_path, fails=True)
        return repr(caught.value), saved(tmp_path), run(tmp_path) == run(None)

    for error, steps, same in pair(job):
        assert "ZeroDivisionError" in error
        assert (len(steps), same) == (1, True)


def test_sharded_ranks_leave_a_validation_together(pair, tmp_path):
    def job(rank):
        def run(folder, fault):
            saving = Checkpoint(tmp_path / folder, resume=True)
            trainer = tb.Trainer([saving, FSDP(timeout=60)], max_epochs=2)
            trainer.on("eval_batch_end")(fault_at(fault and rank, trainer.interrupt))
            return trainer.fit(Model(metric=False), batches(2), batches(3 + rank))

        tb.seed_everything(0)
        return "val_loss" in run("a", 1), run("a", 0) == run("b", 0)

    assert pair(job) == [(False, True)] * 2


def timed(monkeypatch, plugins, seconds=10.0):
    """Fit with a clock on which each step takes `seconds`."""
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    trainer = tb.Trainer(plugins(), max_steps=1000)
    trainer.on("batch_end")(lambda: clock.append(clock.pop() + seconds))
    trainer.fit(Scalar(), ONES)
    return trainer


@pytest.mark.parametrize("limit", [600, "00:10:00", datetime.timedelta(minutes=10), None])
def test_a_time_limit_leaves_a_tenth_and_two_windows(limit, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 600))
    trainer = timed(monkeypatch, lambda: [TimeLimit(limit), Checkpoint(tmp_path)])
    assert (trainer.progress.step, saved(tmp_path)[-1]) == ((600 - 60 - 20) // 10,) * 2
    assert trainer.plugins["time-limit"].reached


@pytest.mark.parametrize("limit", [0, -1, "10:00", "1:99:00", True, datetime.timedelta()])
def test_a_bad_time_limit_is_refused(limit):
    with pytest.raises(tb.ConfigurationError, match="HH:MM:SS"):
        TimeLimit(limit)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Stand in for SLURM's commands, and return the file that lists the calls of `scontrol`."""
    for name, script in {"squeue": "echo 5:00", "scontrol": f'echo "$@" >{tmp_path}/calls'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.delenv("SLURM_JOB_END_TIME", raising=False)
    return tmp_path / "calls"


def test_a_job_that_runs_out_of_time_is_saved_and_requeued(slurm, tmp_path, monkeypatch):
    with pytest.raises(SystemExit):
        timed(monkeypatch, lambda: [TimeLimit(), Checkpoint(tmp_path, resume=True, requeue=True)])
    assert (saved(tmp_path)[-1], slurm.read_text()) == ((300 - 30 - 20) // 10, "requeue 7\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_cancelled_job_is_not_requeued(number, slurm, tmp_path):
    trainer = tb.Trainer([Checkpoint(tmp_path, resume=True, requeue=True)], max_epochs=1)
    trainer.on("batch_end")(lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit):
        trainer.fit(Scalar(), ONES)
    assert slurm.exists() == (number == signal.SIGUSR1)


def test_a_time_limit_without_a_time_needs_slurm(slurm, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID")
    with pytest.raises(tb.ConfigurationError, match="not a SLURM job"):
        tb.Trainer(["time-limit"], max_epochs=1).fit(Scalar(), ONES)
