"""MLflow with a real SQLite store and a real server on loopback, and W&B in its offline mode."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch

import trainbus as tb
from support import Killed, Scalar, run_python, write
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_distributed import DDP
from trainbus_report import MLflow, WandB, log_media

pytestmark = pytest.mark.trackers

DATA = [torch.ones(2)] * 4
ODD_NAMES = ("acc@1", "acc#1", "../up", "a" * 300, "step", "_step")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


class Counting(Scalar):
    def __init__(self, width=37, names=(), **others):
        super().__init__()
        self.save_hyperparameters(ignore="names")
        self.names = names

    def training_step(self, batch):
        for name in ("count", *self.names):
            self.log(name, self.trainer.progress.step + 1.0)
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("val_loss", abs(self.trainer.progress.epoch - 1.0))

    def test_step(self, batch):
        self.log("test_loss", 7.0)


def fit(*plugins, model=None, epochs=3, at_step=None):
    trainer = tb.Trainer(plugins, max_epochs=epochs)
    trainer.on("step_end")(lambda: (at_step or {}).get(trainer.progress.step, id)(trainer) and None)
    trainer.fit(model or Counting(), DATA, DATA[:1])
    return trainer


def kill(trainer):
    raise Killed


def show_media(trainer):
    log_media(trainer, "samples/one", torch.ones(3, 4, 5))
    log_media(trainer, "note?", "<b>text</b>")


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """Making MLflow's tables takes seconds, so each test gets a copy."""
    import mlflow  # noqa: PLC0415 (the default tests collect this file without it)

    file = tmp_path_factory.mktemp("mlflow") / "empty.db"
    with contextlib.chdir(file.parent):
        mlflow.MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def uri(empty_store, tmp_path):
    return f"sqlite:///{shutil.copy(empty_store, tmp_path / 'mlflow.db')}"


class Stored:
    """The one run of the experiment "e"."""

    def __init__(self, uri):
        import mlflow  # noqa: PLC0415

        self.client = mlflow.MlflowClient(uri)
        (run,) = self.client.search_runs([self.client.get_experiment_by_name("e").experiment_id])
        self.info, self.data = run.info, run.data

    def history(self, name):
        return sorted(
            (m.step, m.value) for m in self.client.get_metric_history(self.info.run_id, name)
        )

    def files(self, folder):
        return self.client.download_artifacts(self.info.run_id, folder)


def counted(steps):
    return [(step, step) for step in range(1, steps + 1)]


def test_mlflow_gets_the_settings_every_point_media_checkpoints_and_the_status(uri, capsys):
    model = Counting(names=ODD_NAMES, long="x" * 7000, **{f"p{n}": n for n in range(120)})
    plugins = (
        MLflow(uri, "e", run_name="first", checkpoints=True),
        Checkpoint("a", monitor="val_loss"),
    )
    trainer = fit(*plugins, model=model, at_step={2: show_media})
    trainer.test(model, DATA)
    run = Stored(uri)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    assert (
        run.data.params.items() >= {"width": "37", "p119": "119", "trainer.max_epochs": "3"}.items()
    )
    assert run.history("count") == counted(12)
    assert run.history("val_loss") == [(4, 1), (8, 0), (12, 1)]
    assert (run.history("lr")[0], run.history("test_loss")) == ((1, 1), [(12, 7)])
    assert list(run.data.metrics.values()).count(12) == 1 + len(ODD_NAMES)
    assert next(Path(run.files("texts")).glob("*/*")).read_text() == "<b>text</b>"
    assert list(Path(run.files("images")).glob("samples~one+step+2+*.png"))
    load_weights(best := Counting(), run.files("checkpoints/best"))
    assert best.w.item() == -8
    assert f"run {run.info.run_id} in {uri}" in capsys.readouterr().err


SCRIPT = """
    import os, signal, sys, time
    from plugins.report.test_trackers import *

    def die(trainer):
        trainer.metrics
        outbox = trainer.plugins["mlflow"]._outbox
        while sys.argv[2] == "sent" and outbox.unsent():
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    fit(MLflow(sys.argv[1], "e"), Checkpoint("a"), at_step={7: die})
"""


@pytest.mark.parametrize("when", ["sent", "unsent"])
def test_after_a_real_kill_mlflow_has_every_point_once(uri, tmp_path, when):
    paths = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    script = write(tmp_path / "script.py", SCRIPT)
    run_python(script, uri, when, env={"PYTHONPATH": paths}, status=-signal.SIGKILL)
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:  # The client's process outlives the run, and says so.
        with contextlib.suppress(AttributeError, ValueError):
            if Stored(uri).info.status == "KILLED":
                break
        time.sleep(0.5)
    assert Stored(uri).info.status == "KILLED"
    fit(MLflow(uri, "e"), Checkpoint("a", resume=True), epochs=4)
    run = Stored(uri)
    assert (run.info.status, run.history("count")) == ("FINISHED", counted(16))
    assert [step for step, _ in run.history("val_loss")] == [4, 8, 12, 16]
    assert run.data.tags["changed.trainer.max_epochs"] == "4"


def test_a_test_after_a_failed_fit_leaves_the_run_failed(uri):
    trainer, model = tb.Trainer([MLflow(uri, "e")], max_epochs=1), Counting()
    trainer.on("epoch_end")(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, DATA)
    trainer.test(model, DATA)
    assert (Stored(uri).info.status, Stored(uri).history("test_loss")) == ("FAILED", [(4, 7)])


def test_only_rank_zero_logs_and_a_failure_is_the_status(pair, uri, tmp_path):
    def train(rank):
        with contextlib.chdir(tmp_path), pytest.raises(ZeroDivisionError):
            fit(MLflow(uri, "e"), DDP(), at_step={5: lambda trainer: 1 / 0})

    pair(train)
    run = Stored(uri)
    assert (run.info.status, run.history("count")) == ("FAILED", counted(5))


@contextlib.contextmanager
def server(uri, port):
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(
        [*command, "--workers=1", f"--backend-store-uri={uri}"],
        env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True,
    ) as process:  # fmt: skip
        try:
            while True:
                assert process.poll() is None, "the MLflow server did not start"
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.3)
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_server_that_is_down_or_goes_away_costs_one_warning_and_no_point(uri, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def resume(epochs, **options):
        tracker = MLflow(f"http://me:hunter2@127.0.0.1:{port}", "e")
        return fit(tracker, Checkpoint("a", resume=True), epochs=epochs, **options)

    with pytest.warns(UserWarning, match="MLflow failed") as caught:
        assert resume(1).progress.step == 4
    assert [("hunter2" in str(warning.message)) for warning in caught] == [False]
    with server(uri, port) as process:
        resume(300)  # That is more points than one request may have.
        assert Stored(uri).history("count") == counted(1200)
        with pytest.warns(UserWarning, match="MLflow failed") as caught:
            resume(302, at_step={1202: lambda _: os.killpg(process.pid, signal.SIGKILL)})
        assert len(caught) == 1
    fit(MLflow(uri, "e"), Checkpoint("a", resume=True), epochs=302)
    assert Stored(uri).history("count") == counted(1208)


def wandb_records():
    """Read W&B's offline files. They are LevelDB logs, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record  # noqa: PLC0415

    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        data, at, parts = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            _, size, kind = struct.unpack_from("<IHB", data, at)
            parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(parts)
                parts = b""


def values_in(items):
    return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def test_wandb_offline_has_one_run_through_a_resume_with_every_point_once():
    def plugins():
        tracker = WandB("p", mode="offline", checkpoints=True)
        return tracker, Checkpoint("a", resume=True, monitor="val_loss")

    with pytest.raises(Killed):
        fit(*plugins(), model=Counting(names=ODD_NAMES), at_step={2: show_media, 7: kill})
    fit(*plugins(), model=Counting(names=ODD_NAMES))
    records = list(wandb_records())
    assert len({r.run.run_id for r in records if r.HasField("run")}) == 1
    assert [r.exit.exit_code for r in records if r.HasField("exit")] == [1, 0]
    assert values_in(i for r in records for i in r.config.update)["width"] == 37
    rows = [values_in(r.history.item) for r in records if r.HasField("history")]
    assert [(row["step"], row["count"]) for row in rows if "count" in row] == counted(12)
    assert [(row["_step"], row["step (logged)"]) for row in rows if "count" in row] == counted(12)
    assert [row["step"] for row in rows if "val_loss" in row] == [4, 8, 12]
    assert "&lt;b&gt;text" in next(Path("wandb").glob("offline*/files/**/*.html")).read_text()
    assert list(Path("wandb").glob("offline*/files/**/*.png"))
    aliases = [list(r.artifact.aliases) for r in records if r.HasField("artifact")]
    assert sum("best" in each for each in aliases) == 2
