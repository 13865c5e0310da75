"""A log that fails, or whose run does, loses no row and repeats none."""

import contextlib
import errno
import json

import pytest

import trainbus as tb
from curves import read_curves
from support import Scalar
from trainbus.storage import URL, locate
from trainbus_checkpoint import Checkpoint
from trainbus_report import CSVLog, JSONLog, TensorBoard

LOGS = [CSVLog, JSONLog, TensorBoard]
TRAIN, VAL = [[-1.0]] * 4, [[0.0]] * 2


class Counts(Scalar):
    def training_step(self, batch):
        self.log("before", self.w.item())
        return super().training_step(batch)

    def validation_step(self, batch_idx):
        self.log("val", self.w.item())
        self.log("val_batch", batch_idx, on_step=True, on_epoch=False)


def fit(log, folder, *plugins):
    saving = Checkpoint(folder, resume=True, every_steps=3)
    tb.Trainer([log, saving, *plugins], max_epochs=3).fit(Counts(), TRAIN, VAL)


def assert_whole(place):
    curves = read_curves(locate(place, "log"))
    assert curves["before"] == [(step, step - 1) for step in range(1, 13)]
    assert curves["val"] == [(4, 4), (8, 8), (12, 12)]
    assert curves["val_batch"] == [(step, batch) for step in (4, 8, 12) for batch in (0, 1)]


class From:
    def __init__(self, step):
        self.step, self.broken = step, False

    def step_end(self, trainer):
        self.broken = trainer.progress.step >= self.step


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("step", [2, 7, 12])
@pytest.mark.parametrize("fails", ["append", "half of an append", "sync", "upload"])
def test_the_rows_that_could_not_be_written_arrive_with_the_resume(
    kind, step, fails, tmp_path, monkeypatch
):
    place, disk = f"memory://{tmp_path}" if fails == "upload" else tmp_path / "log", From(step)
    owner, name = {"sync": (kind, "_sync_to_disk"), "upload": (URL, "write_bytes")}.get(
        fails, (kind, "_append")
    )
    real = getattr(owner, name)

    def write(self, *arguments, **options):
        if not disk.broken:
            return real(self, *arguments, **options)
        if fails == "half of an append":
            real(self, arguments[0][:1])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, write)
        with pytest.raises(OSError, match="No space left"):
            fit(kind(place), tmp_path / "run", disk)
    fit(kind(place), tmp_path / "run")
    assert_whole(place)


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("hook", ["eval_batch_end", "evaluation_end"])
def test_a_validation_that_runs_again_has_its_rows_once(kind, hook, tmp_path):
    def fail(self, trainer):
        if (trainer.progress.step, trainer.progress.eval_batch_idx) == (8, 1):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(kind(tmp_path), tmp_path, type("Fails", (), {hook: fail})())
    fit(kind(tmp_path), tmp_path)
    assert_whole(tmp_path)


def test_a_failed_validation_that_will_not_run_again_keeps_its_rows(tmp_path):
    trainer = tb.Trainer([JSONLog(tmp_path)], max_epochs=1)
    trainer.on("evaluation_end")(lambda: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        trainer.fit(Counts(), TRAIN, VAL)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["val"] == 4
