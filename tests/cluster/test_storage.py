"""Checkpoints, logs and commands at a URL: in memory, and on a real S3 server."""

import json
import multiprocessing
import os
import signal
import time
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import trainbus as tb
from curves import read_curves
from plugins.checkpoint.job import Model, build
from s3_server import BUCKET, s3_server
from support import Killed, Scalar, batches
from trainbus.settings import without_credentials
from trainbus.storage import URL, locate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_distributed import FSDP
from trainbus_helpers import locks
from trainbus_report import CSVLog, JSONLog, TensorBoard
from trainbus_tools.command import main

ONES = [[1.0]] * 2


@pytest.fixture(scope="module")
def server():
    with s3_server() as process:
        yield process


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.cluster)])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "s3":
        request.getfixturevalue("server")
    yield f"{request.param}://bucket/{uuid.uuid4().hex}"
    assert not list(tmp_path.glob("*:"))


def names(url):
    system, path = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return sorted(name.removeprefix(f"{path}/") for name in system.find(path))


def fit(plugins, epochs=2, model=None):
    trainer = tb.Trainer(plugins, max_epochs=epochs)
    trainer.fit(model or Scalar(), ONES)
    return trainer.model.w.item()


@pytest.mark.parametrize(("kind", "background"), [(CSVLog, 0), (JSONLog, 1), (TensorBoard, 1)])
def test_a_run_resumes_from_a_url_with_its_log(url, kind, background, tmp_path):
    def start(folder):
        options = {"every_steps": 2, "monitor": "val_loss", "keep": 1, "background": background}
        return build(folder, plugins=[kind(folder)], metric=False, **options)

    def kill(trainer):
        if trainer.progress.step == 5:
            raise Killed

    trainer, run = start(url)
    trainer.on("step_end")(kill)
    with pytest.raises(Killed):
        run()
    assert start(url)[1]() == start(tmp_path)[1]()
    there, here = read_curves(locate(url, "url")), read_curves(tmp_path)
    assert there | {"steps_per_second": 0} == here | {"steps_per_second": 0}
    kept = sorted(path.name for path in tmp_path.glob("*.ckpt"))
    assert [name for name in names(url) if name.endswith((".ckpt", ".lock"))] == kept
    assert load_weights(Model(False), url).name == load_weights(Model(False), tmp_path).name


def test_the_commands_take_urls(url, capsys):
    fit([Checkpoint(url), CSVLog(url)])
    for command in (["inspect", url], ["export", url, f"{url}/w.pt"], ["plot", url]):
        assert main(command) == 0
    assert "step 4, epoch 2" in capsys.readouterr().out
    with fsspec.open(f"{url}/w.pt") as file:
        assert torch.load(file) == {"w": -4}
    assert "metrics.png" in names(url)


def test_damage_earlier_runs_and_going_back_are_handled_as_on_a_disk(url):
    fit([Checkpoint(url, keep=None), CSVLog(url)], 3)
    with pytest.raises(tb.ConfigurationError, match="another run's"):
        fit([Checkpoint(url)])
    locate(f"{url}/step-00000006.ckpt", "url").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="Falling back"):
        assert fit([Checkpoint(url, resume=True)]) == -4
    fit([Checkpoint(url, resume=f"{url}/step-00000002.ckpt")], 1)
    fit([CSVLog(url)], 1)
    assert names(url) == [
        "metrics.1.csv", "metrics.csv", "set-aside-1/step-00000004.ckpt", "step-00000002.ckpt",
        "step-00000006.damaged",
    ]  # fmt: skip


def lease(url, age):
    holder = {"token": "theirs", "host": "another", "pid": 1, "time": time.time() - age}
    locate(f"{url}/.lock", "url").write_bytes(json.dumps(holder).encode())


def test_a_lease_that_is_renewed_is_respected_and_one_that_is_not_is_taken(url, monkeypatch):
    lease(url, 0)
    with monkeypatch.context() as patch:
        patch.setattr(
            locks, "time", type("Clock", (), {"time": time.time, "sleep": lambda _: lease(url, 0)})
        )
        with pytest.raises(tb.ConfigurationError, match="Another process"):
            fit([Checkpoint(url)])
    lease(url, 60)
    assert fit([Checkpoint(url)]) == -4


def test_a_writer_that_has_lost_its_lease_writes_nothing_more(url):
    trainer = tb.Trainer([Checkpoint(url)], max_epochs=2)
    trainer.on("step_end", every=3)(lambda: lease(url, 0))
    with pytest.raises(tb.ConfigurationError, match="Another process"):
        trainer.fit(Scalar(), ONES)
    assert names(url) == [".lock", "step-00000002.ckpt"]


@pytest.mark.parametrize("kind", [Checkpoint, CSVLog])
def test_a_missing_driver_is_named(kind):
    with pytest.raises(tb.ConfigurationError, match="ocifs"):
        kind("oci://bucket/run")


def test_a_password_in_a_url_is_never_shown_or_saved(capsys, monkeypatch):
    class Guarded(MemoryFileSystem):
        protocol = "guarded"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("@")[2])

    def refuse(*_):
        raise RuntimeError(f"cannot reach {url}")

    fsspec.register_implementation("guarded", Guarded, clobber=True)
    url = f"guarded://me:hunter2@{uuid.uuid4().hex}/run"
    for epochs in (1, 2):
        fit(plugins := [Checkpoint(url, resume=True), CSVLog(url)], epochs)
    stored = b"".join(file.read_bytes() for file in locate(url, "url").iterdir())
    monkeypatch.setattr(Guarded, "put_file", refuse)
    with pytest.raises(OSError, match="cannot reach") as caught:
        fit([Checkpoint(url, resume=True)], 3)
    shown = f"{capsys.readouterr()} {plugins} {caught.getrepr(style='native')} {stored}"
    assert ("Resuming from guarded://" in shown, "hunter2" in shown) == (True, False)


@pytest.mark.parametrize("scheme", ["abfs", "abfss", "az", "wasb", "wasbs"])
def test_an_azure_container_is_part_of_the_place(scheme):
    first, second = (f"{scheme}://{name}@account.dfs.core.windows.net/run" for name in "ab")
    assert str(URL(first)) == without_credentials(f"{first}?sig=hunter2") == first
    assert URL(first).resolve() != URL(second).resolve()
    assert str(URL(f"{scheme}://me:hunter2@box/run")) == f"{scheme}://box/run"


def test_shards_are_uploaded_from_each_ranks_own_disk(pair, tmp_path):
    def job(rank):
        from fsspec.implementations.local import LocalFileSystem  # noqa: PLC0415

        class Shared(LocalFileSystem):
            @classmethod
            def _strip_protocol(cls, path):
                return super()._strip_protocol(str(path).removeprefix("shared://"))

        def run(folder, epochs):
            saving = Checkpoint(f"shared://{tmp_path}/{folder}", resume=True, keep=1)
            trainer = tb.Trainer([saving, FSDP(timeout=60, shard=False)], max_epochs=epochs)
            trainer.fit(Model(metric=False), batches(2))
            load_weights(model := Model(metric=False), saving.directory)
            return [p.tolist() for p in model.parameters()]

        fsspec.register_implementation("shared", Shared, clobber=True)
        return run("a", 1) != run("a", 2) == run("b", 2)

    (tmp_path / "a/step-00000009.ckpt.0.shards").mkdir(parents=True)
    (tmp_path / "a/step-00000009.ckpt.0.shards/left").touch()
    assert pair(job) == [True, True]
    assert [path.name[:18] for path in (tmp_path / "a").iterdir()] == ["step-00000004.ckpt"] * 2


@pytest.mark.cluster
def test_a_kill_between_the_parts_of_an_upload_leaves_the_older_checkpoint(server):
    url = f"{BUCKET}/killed"

    def large():
        model = Scalar()
        model.register_buffer("ballast", torch.zeros(30_000_000))  # s3fs sends this in parts.
        return model

    def job():
        system = fsspec.filesystem("s3")
        call = system._call_s3  # noqa: SLF001

        async def dying(method, *arguments, **options):
            if method == "upload_part" and options["PartNumber"] == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return await call(method, *arguments, **options)

        system._call_s3 = dying  # noqa: SLF001
        fit([Checkpoint(url, resume=True, keep=1, background=True)], 2, large())

    fit([Checkpoint(url)], 1, large())
    child = multiprocessing.get_context("fork").Process(target=job)
    child.start()
    child.join()
    assert (child.exitcode, names(url)) == (-signal.SIGKILL, [".lock", "step-00000002.ckpt"])
    assert len(fsspec.filesystem("s3").list_multipart_uploads("bucket")) == 1
    assert fit([Checkpoint(url, resume=True)], 2, large()) == -4


@pytest.mark.cluster
def test_a_server_that_goes_away_is_an_error_and_never_a_fresh_start(tmp_path):
    with s3_server() as own:
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        url = f"{BUCKET}/gone"
        trainer = tb.Trainer([Checkpoint(tmp_path), CSVLog(url)], max_epochs=9)
        remote = tb.Trainer([Checkpoint(url, background=True)], max_epochs=2)
        remote.on("step_end", every=3)(lambda: (own.kill(), own.wait()))

        @trainer.on("step_end", every=3)
        def lose_the_server():
            with pytest.raises(OSError, match="could not be written"):
                remote.fit(Scalar(), ONES)

        with pytest.raises(OSError, match=url):
            trainer.fit(Scalar(), ONES)
        assert load_weights(Scalar(), tmp_path).stem == f"step-{trainer.progress.step:08}"
        with pytest.raises(tb.ConfigurationError, match="cannot be written"):
            fit([Checkpoint(url, resume=True)])
    fsspec.get_filesystem_class("s3").clear_instance_cache()


def test_the_size_of_a_missing_file_is_an_os_error(url):
    file = locate(url, "url") / "file"
    with pytest.raises(FileNotFoundError):
        file.size()
    file.write_bytes(b"abc")
    assert file.size() == 3
