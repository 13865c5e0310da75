"""Saving on disks that fill up, lose a folder, or lack what a local disk has."""

import contextlib
import errno
import multiprocessing
import os
import resource
import shutil
import signal
import stat
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem

import trainbus as tb
from plugins.checkpoint.test_best import ONE, Walk, best_in, fit, steps_in
from support import Scalar
from trainbus.storage import locate
from trainbus_checkpoint import Checkpoint, export, load_weights
from trainbus_helpers import locks
from trainbus_report import CSVLog, JSONLog, RunRecord, TensorBoard


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past the limit fail in the operating system, as they do on a full disk."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def bulky():
    model = Walk()
    model.register_buffer("bulk", torch.zeros(3_000_000))
    return model


def test_a_save_calls_a_full_disk_a_full_disk(tmp_path):
    with files_limited_to(10**7), pytest.raises(OSError, match=r"checkpoint .* the disk is full"):
        fit(Checkpoint(tmp_path), model=bulky())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["torch", "safetensors"])
def test_so_does_an_export_and_it_leaves_nothing(kind, tmp_path):
    fit(Checkpoint(tmp_path / "run"), model=bulky(), epochs=1)
    with files_limited_to(10**7), pytest.raises(OSError, match=r"out could not .* disk is full"):
        export(tmp_path / "run", tmp_path / "out", format=kind)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_first_error_is_raised_though_the_save_and_the_record_fail_after_it(
    tmp_path, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Breaks:
        def metrics_ready(self):
            monkeypatch.setattr(os, "replace", full)
            raise LookupError("the first")

    with pytest.raises(LookupError, match="the first") as raised:
        fit(Breaks(), Checkpoint(tmp_path), RunRecord(tmp_path))
    notes = " ".join(raised.value.__notes__)
    assert "step-00000001.ckpt could not be written: the disk is full" in notes
    assert "run.json could not be written: the disk is full" in notes


@pytest.mark.parametrize("background", [False, True])
def test_a_removed_folder_is_made_again_and_its_lost_files_are_not_the_best(background, tmp_path):
    run = tmp_path / "run"

    class Remover:
        def epoch_start(self, trainer):
            if trainer.progress.epoch == 4:
                trainer.plugins["checkpoint"]._fit.saver.finish()  # noqa: SLF001
                shutil.rmtree(run)

    saving = Checkpoint(run, monitor="val_acc", keep=1, load_best=True, background=background)
    logs = CSVLog(run), JSONLog(run), TensorBoard(run), RunRecord(run)
    assert fit(Remover(), saving, *logs, model=Walk("val_acc")) == 5
    assert steps_in(run) == [5, 8]
    assert {"metrics.csv", "metrics.jsonl", "run.json"} <= {path.name for path in run.iterdir()}


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_folder_that_cannot_be_synced_is_no_error_unless_the_disk_fails(
    number, tmp_path, monkeypatch
):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    with (
        pytest.raises(OSError, match="output") if number == errno.EIO else contextlib.nullcontext()
    ):
        fit(Checkpoint(tmp_path), CSVLog(tmp_path), RunRecord(tmp_path))
    assert steps_in(tmp_path) == ([] if number == errno.EIO else [7, 8])


def second_writer(file):
    with pytest.raises(tb.ConfigurationError, match="Another process is saving"):
        locks.Lock(file, "saving")


def test_a_mount_without_locks_saves_and_keeps_a_second_writer_out(tmp_path, monkeypatch):
    def lockf(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "lockf", lockf)
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.05)
    fit(Checkpoint(tmp_path / "run"), CSVLog(tmp_path / "run"))
    assert steps_in(tmp_path / "run") == [7, 8]
    assert not list((tmp_path / "run").glob(".*"))
    first = locks.Lock(tmp_path / ".lock", "saving")
    fork = multiprocessing.get_context("fork")
    (other := fork.Process(target=second_writer, args=(tmp_path / ".lock",))).start()
    other.join()
    first.check()
    first.release()
    assert other.exitcode == 0


def test_a_store_without_conditional_writes_saves_and_refuses_a_replaced_writer(
    tmp_path, monkeypatch
):
    real = MemoryFileSystem.pipe_file

    def pipe_file(self, path, value, mode="overwrite"):
        if mode == "create":
            raise OSError(errno.ENOSYS, "Not implemented")
        real(self, path, value)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_file)
    fit(Checkpoint(url := f"memory://{tmp_path}"))
    assert best_in(url) == 8
    lock = locks.Lock(file := locate(url, "url") / ".lock", "saving")
    file.write_bytes(b'{"token": "that of one who began at the same moment"}')
    with pytest.raises(tb.ConfigurationError, match="Another process"):
        lock.check()
    lock.release()


class Marker:
    loaded = False

    def __reduce__(self):
        return setattr, (Marker, "loaded", True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("load", ["load_weights", "export", "resume"])
def test_an_object_among_the_shards_is_refused_and_never_unpickled(load, tmp_path):
    fit(Checkpoint(tmp_path), epochs=1)
    file, shards = tmp_path / "step-00000001.ckpt", tmp_path / "step-00000001.ckpt.0.shards"
    dcp.save({"w": Marker()}, checkpoint_id=shards / "tensors", no_dist=True)
    contents = torch.load(file)
    contents["state"]["model"]["w"] = {"__trainbus__": "shards", "value": ["w", [], torch.float32]}
    sums = {f"tensors/{p.name}": zlib.crc32(p.read_bytes()) for p in shards.glob("tensors/*")}
    torch.save(contents | {"annex": {"folder": shards.name, "files": sums}}, file)
    loads = {
        "load_weights": lambda: load_weights(Scalar(), file),
        "export": lambda: export(file, tmp_path / "out"),
        "resume": lambda: fit(Checkpoint(tmp_path, resume=True), train=ONE),
    }
    with pytest.raises(tb.ConfigurationError, match="not a tensor, and loading it could run code"):
        loads[load]()
    assert not Marker.loaded
