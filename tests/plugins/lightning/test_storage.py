"""Where checkpoints go: through a CheckpointIO, to a URL, and to SLURM's requeueing."""

import os
import signal
import threading
import uuid
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

import trainbus as tb
from plugins.lightning.subjects import Plain, halving, loader, scheduled, variant
from plugins.lightning.twins import both, compare, trainer
from support import Killed, assert_same_weights, write

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


class Recording(TorchCheckpointIO):
    def __init__(self):
        self.calls = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.calls.append(("save", Path(path).name, storage_options))
        super().save_checkpoint(checkpoint, path)

    def load_checkpoint(self, path, map_location=None, weights_only="unsaid"):
        self.calls.append(("load", Path(path).name, weights_only))
        return super().load_checkpoint(path)

    def remove_checkpoint(self, path):
        self.calls.append(("remove", Path(path).name))
        super().remove_checkpoint(path)

    def teardown(self):
        self.calls.append("teardown")


def test_a_checkpoint_io_gets_the_calls_that_lightning_makes():
    def script(run):
        fit = run.trainer([ModelCheckpoint(run.folder)], plugins=[io := Recording()])
        fit.fit(model := run.model(Plain), loader())
        fit.test(model, loader(4), ckpt_path="best", verbose=False)
        fit.save_checkpoint(run.folder / "own.ckpt", storage_options={"acl": "private"})
        assert fit.strategy.checkpoint_io is io
        return io.calls

    theirs, ours = compare(script)
    assert ours.result == theirs.result
    assert {call[0] for call in ours.result} >= {"save", "load", "remove"}


def test_storage_options_need_a_checkpoint_io():
    (fit := trainer(max_steps=1)).fit(Plain(), loader())
    with pytest.raises(tb.ConfigurationError, match="storage_options"):
        fit.save_checkpoint("own.ckpt", storage_options={})


def test_a_function_that_replaces_the_strategys_loading_is_used():
    (fit := trainer(max_steps=1)).fit(model := Plain(), loader())
    wanted = Plain()
    fit.strategy.load_checkpoint = lambda *_, **__: {
        "state_dict": wanted.state_dict(),
        "pytorch-lightning_version": pl.__version__,
    }
    fit.test(model, loader(4), ckpt_path="anything")
    assert_same_weights(model, wanted)


def test_writing_in_the_background_removes_a_file_only_after_the_next_is_written():
    trained = threading.Event()

    class Slow(Recording):
        def save_checkpoint(self, *arguments, **options):
            assert trained.wait(60)  # Training would never end if it waited for this.
            super().save_checkpoint(*arguments, **options)

    saver, io = ModelCheckpoint("saved", "{epoch}"), Slow()
    fit = trainer(
        max_epochs=2, callbacks=[saver], enable_checkpointing=True, plugins=AsyncCheckpointIO(io)
    )
    fit.fit(model := variant(on_train_end=lambda _: trained.set())(), loader())
    assert [call[:2] for call in io.calls] == [
        ("save", "epoch=0.ckpt"),
        ("save", "epoch=1.ckpt"),
        ("remove", "epoch=0.ckpt"),
    ]
    assert_same_weights(Plain.load_from_checkpoint(saver.best_model_path), model)


def test_a_failed_write_in_the_background_is_an_error_and_keeps_the_older_file():
    class Full(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["epoch"]:
                raise OSError("the disk is full")
            super().save_checkpoint(checkpoint, path)

    saver = ModelCheckpoint("saved", "{epoch}")
    fit = trainer(
        max_epochs=2,
        callbacks=[saver],
        enable_checkpointing=True,
        plugins=AsyncCheckpointIO(Full()),
    )
    with pytest.raises(OSError, match="disk is full"):
        fit.fit(Plain(), loader())
    assert [path.name for path in Path("saved").iterdir()] == ["epoch=0.ckpt"]


def test_a_run_that_lives_at_a_url_saves_logs_and_resumes():
    root = f"memory://{uuid.uuid4().hex}"

    def fit(epochs, root, **options):
        pl.seed_everything(0, verbose=False)
        saver = ModelCheckpoint(
            f"{root}/saved", "{epoch}", save_last=True, enable_version_counter=False
        )
        logger = pl.loggers.CSVLogger(root)
        run = trainer(
            max_epochs=epochs,
            callbacks=[saver],
            enable_checkpointing=True,
            logger=logger,
            default_root_dir=root,
        )
        run.fit(model := scheduled(halving)(dropout=0), loader(), **options)
        return model

    fit(1, root)
    assert_same_weights(fit(3, root, ckpt_path="last"), fit(3, "whole"))
    system, folder = fsspec.url_to_fs(root)
    names = {Path(path).name for path in system.find(folder)}
    assert {"epoch=2.ckpt", "last.ckpt", "metrics.csv"} <= names
    assert "epoch=0.ckpt" not in names
    assert [path.name for path in Path().iterdir()] == ["whole"]
    system.rm(folder, recursive=True)


@pytest.fixture
def requeued(monkeypatch, tmp_path):
    """Look like a SLURM job, whose `scontrol` only writes its arguments to the file returned."""
    write(tmp_path / "bin/scontrol", f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    for name, value in {"NTASKS": "1", "JOB_ID": "41", "JOB_NAME": "train"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    return tmp_path / "asked"


@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_after_backward", 3), ("on_after_backward", 5), ("on_validation_batch_end", 6)],
)
def test_a_requeued_job_ends_as_the_whole_run_would_have(requeued, hook, step):
    base = scheduled(halving)

    def signal_once(self, *_):
        if self.global_step == step and not requeued.exists():
            assert callable(signal.getsignal(signal.SIGUSR1))  # or the signal would end the tests
            signal.raise_signal(signal.SIGUSR1)

    def die_once_requeued(self, *_):
        if requeued.exists():
            raise Killed

    def fit(kind, folder):
        pl.seed_everything(0, verbose=False)
        trainer(max_epochs=2, default_root_dir=folder).fit(
            model := kind(dropout=0), loader(), loader(8)
        )
        return model

    with pytest.raises(Killed):
        fit(variant(base, **{hook: signal_once}, on_train_batch_start=die_once_requeued), "job")
    assert requeued.read_text() == "requeue 41\n"
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    resumed = fit(base, "job")
    assert (resumed.trainer.ckpt_path, resumed.global_step) == ("job/hpc_ckpt_1.ckpt", 12)
    assert_same_weights(resumed, fit(base, "whole"))


@pytest.mark.parametrize(
    ("make", "handled"),
    [
        (lambda: SLURMEnvironment(auto_requeue=False), []),
        (LightningEnvironment, []),
        (lambda: SLURMEnvironment(requeue_signal=signal.SIGHUP), [signal.SIGHUP]),
    ],
)
def test_a_cluster_environment_chooses_the_signal(requeued, make, handled):
    seen, numbers = [], (signal.SIGUSR1, signal.SIGHUP)
    kind = variant(
        on_train_start=lambda _: seen.extend(n for n in numbers if callable(signal.getsignal(n)))
    )
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` would have it ignored.
    try:
        trainer(max_steps=1, plugins=[make()]).fit(kind(), loader())
    finally:
        signal.signal(signal.SIGHUP, before)
    assert seen == handled


def test_hpc_is_the_checkpoint_with_the_highest_number():
    def script(run):
        (fit := run.trainer(max_steps=1)).fit(Plain(), loader())
        for number in (2, 10, 9):
            fit.save_checkpoint(run.folder / f"hpc_ckpt_{number}.ckpt")
        fit.test(Plain(), loader(4), ckpt_path="hpc", verbose=False)
        return Path(fit.ckpt_path).name

    theirs, ours = both(script, spy=False)
    assert ours.result == theirs.result == "hpc_ckpt_10.ckpt"
