"""`RunRecord`, and `trainbus compare` on what it wrote."""

import csv
import importlib
import inspect
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

import trainbus as tb
from curves import as_columns
from plugins.test_options import build, plugin_classes
from support import Killed, Regressor, Scalar, batches, mse
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_distributed import DDP
from trainbus_metrics import EarlyStopping
from trainbus_report import CSVLog, RunRecord, history
from trainbus_report._plot import overlay
from trainbus_report._settings import _options_of
from trainbus_tools.command import main


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Scripted(Scalar):
    """It reports the given value of `val_loss` and of `score` in each epoch."""

    def __init__(self, values=(3.0, 1.0, 2.0), width=4, **others):
        super().__init__()
        self.save_hyperparameters(ignore="values")
        self.values = values

    def validation_step(self, batch):
        self.log_dict(
            dict.fromkeys(("val_loss", "score"), self.values[self.trainer.progress.epoch])
        )

    def test_step(self, batch):
        self.log("test_loss", 7.0)


DATA = [torch.ones(2)] * 4


def fit(folder="run", *plugins, model=None, epochs=3, fail=None, **options):
    trainer = tb.Trainer([RunRecord(folder, **options), *plugins], max_epochs=epochs)

    @trainer.on("epoch_start")
    def sabotage():
        if fail and trainer.progress.epoch == 2:
            fail()

    trainer.fit(model or Scripted(), DATA, DATA[:1])
    return trainer


def read(folder="run", name="run.json"):
    return json.loads(Path(folder, name).read_text())


def throw(error):
    raise error


def test_the_record_has_the_settings_the_end_and_the_metrics():
    tb.seed_everything(12)
    saving = Checkpoint("run", monitor="score", mode="max")
    fit("run", Accumulate(2), saving, model=Scripted(width=37), hyperparameters={"note": (1, "a")})
    record = read()
    assert record["hyperparameters"] == {"width": 37, "note": [1, "a"]}
    assert (record["seed"], record["limits"]["max_epochs"]) == (12, 3)
    assert record["plugins"]["accumulate"] == {"factor": 2}
    assert record["plugins"]["checkpoint"]["monitor"] == "score"
    assert (record["status"], record["step"], record["epoch"]) == ("finished", 6, 3)
    assert (record["device"], record["ranks"]) == ("cpu", 1)
    assert record["command"] == sys.orig_argv
    assert record["versions"]["torch"] == torch.__version__
    assert record["final"] == {"val_loss": 2, "score": 2}
    assert record["best"] == {
        "val_loss": {"value": 1, "mode": "min", "step": 4, "epoch": 1},
        "score": {"value": 3, "mode": "max", "step": 2, "epoch": 0},
    }
    assert Path(record["outputs"]["best checkpoint"]).name == "step-00000002.ckpt"


@pytest.mark.parametrize("kind", list(plugin_classes()), ids=lambda kind: kind.__name__)
def test_every_option_of_our_plugins_is_recorded(kind):
    options = inspect.signature(kind).parameters.values()
    wanted = {p.name for p in options if p.kind is not p.VAR_KEYWORD} - {"name", "hyperparameters"}
    assert wanted <= _options_of(build(kind)).keys()


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError("bad"), "failed"), (KeyboardInterrupt(), "interrupted"), (None, "stopped")],
)
def test_the_record_says_how_a_run_ended(error, status):
    if error is None:
        fit("run", EarlyStopping("val_loss", patience=1), model=Scripted((1, 2, 3)))
    else:
        with pytest.raises(type(error)):
            fit(fail=lambda: throw(error))
    assert read()["status"] == status
    assert read()["starts"][0].get("error") == ("ValueError: bad" if status == "failed" else None)


def test_a_killed_run_has_a_record_and_its_resume_carries_on_with_it():
    def kill():  # The copy is the folder as a kill would leave it.
        shutil.copytree("run", "copy")
        raise Killed

    with pytest.raises(Killed):
        fit("run", Checkpoint("run"), fail=kill)
    shutil.rmtree("run")
    Path("copy").rename("run")
    killed = read()
    assert (killed["status"], killed["hyperparameters"]) == ("running", {"width": 4})
    torch.manual_seed(99)
    fit("run", Checkpoint("run", resume=True), model=Scripted((9, 9, 2, 5)), epochs=4)
    record = read()
    assert (record["id"], record["seed"], record["status"]) == (killed["id"], 0, "finished")
    starts = [(start["status"], start["first_step"]) for start in record["starts"]]
    assert starts == [("killed", 0), ("finished", 8)]
    assert record["starts"][1]["changed"]["trainer.max_epochs"] == [3, 4]
    assert record["best"]["val_loss"]["value"] == 1


def test_a_refused_fit_leaves_the_record_alone_and_another_run_moves_it_aside():
    fit("run", Checkpoint("run"))
    first = read()
    with pytest.raises(tb.ConfigurationError, match="another run's checkpoints"):
        fit("run", Checkpoint("run"))
    assert read() == first
    fit("run")
    assert read(name="run.1.json") == first
    assert read()["id"] != first["id"]


def test_a_damaged_record_is_kept_and_blocks_no_resume():
    fit("run", Checkpoint("run"), epochs=2)
    Path("run/run.json").write_text("{half")
    fit("run", Checkpoint("run", resume=True))
    assert Path("run/run.1.json").read_text() == "{half"
    assert read()["best"]["val_loss"]["value"] == 1


def test_a_test_adds_to_the_record_and_a_validation_replaces_nothing():
    fit()
    trainer, model = tb.Trainer([RunRecord("run")]), Scripted([50.0])
    trainer.test(model, DATA)
    trainer.validate(model, DATA)
    record = read()
    assert record["final"] == {"val_loss": 2, "score": 2, "test_loss": 7}
    assert [start["stage"] for start in record["starts"]] == ["fit", "test", "validate"]
    assert record["starts"][2]["metrics"]["val_loss"] == 50


def test_a_tests_results_stay_in_the_record_until_the_weights_change():
    fit("run", Checkpoint("run"), epochs=2).test(Scripted(), DATA)
    fit("run", Checkpoint("run", resume=True), epochs=2)
    assert read()["final"] == {"val_loss": 1, "score": 1, "test_loss": 7}
    fit("run", Checkpoint("run", resume=True), epochs=3)
    assert read()["final"] == {"val_loss": 2, "score": 2}


def test_a_validation_before_the_fit_belongs_to_the_same_record():
    trainer, model = tb.Trainer([RunRecord("run")], max_epochs=1), Scripted()
    trainer.validate(model, DATA)
    trainer.fit(model, DATA)
    assert [start["stage"] for start in read()["starts"]] == ["validate", "fit"]
    assert not Path("run/run.1.json").exists()


def test_no_credential_and_no_variable_is_written(monkeypatch):
    class Client:
        def __repr__(self):
            return "Client(password=hunter2)"

    monkeypatch.setenv("SOME_SERVICE_KEY_TOKEN", "hunter2-from-the-environment")
    monkeypatch.setenv("HARMLESS", "a-harmless-value")
    words = ["--api-key", "hunter2", "--hf_token=hunter2", "-x", "hunter2-from-the-environment"]
    words += ["--data={user: me, password: hunter2}", '--db={"a": {"clientSecret": "a,hunter2"}}']
    monkeypatch.setenv("PGPASSWORD", "hunter2-for-the-database")
    words += ["-y", "hunter2-for-the-database"]
    monkeypatch.setattr(sys, "orig_argv", ["python", *words, "--pad_token=<pad>"])
    model = Scripted(
        client=Client(), url="s3://me:hunter2@bucket/a?key=hunter2", nested={"password": "hunter2"}
    )
    with pytest.raises(OSError, match="hunter2"):
        fit(model=model, fail=lambda: throw(OSError("no way to https://me:hunter2@host/path")))
    text = Path("run/run.json").read_text()
    assert "hunter2" not in text
    assert "a-harmless-value" not in text
    assert read()["hyperparameters"]["url"] == "s3://bucket/a"
    assert read()["command"][-1] == "--pad_token=<pad>"
    assert "--data={user: me, password: ***}" in read()["command"]


def test_the_lists_of_a_hydra_config_are_recorded():
    fit(hyperparameters=OmegaConf.create({"sizes": [8, 16], "head": {"betas": [0.9]}}))
    assert read()["hyperparameters"] == {"width": 4, "sizes": [8, 16], "head": {"betas": [0.9]}}


def test_any_value_gives_valid_json():
    circle = []
    circle.append(circle)
    values = {"a": float("nan"), "b": torch.ones(2), "c": nn.ReLU, "d": circle, "e": torch.float16}
    fit(model=Scripted([float("inf")] * 3, **values))
    record = json.loads(Path("run/run.json").read_text(), parse_constant=throw)
    del record["hyperparameters"]["d"]
    assert list(record["hyperparameters"].values()) == [
        4, "nan", [1, 1], "torch.nn.modules.activation.ReLU", "torch.float16",
    ]  # fmt: skip
    assert (record["final"]["val_loss"], record["best"]) == ("inf", {})


def test_the_commit_is_recorded_with_whether_the_tree_is_clean(monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.setitem(sys.modules, "__main__", importlib.import_module("trainbus.__main__"))
    fit("outside")
    assert read("outside")["git"] is None
    git("init")
    git("commit", "--allow-empty", "-m", "first")
    fit("clean")
    assert read("clean")["git"] == {"commit": git("rev-parse", "HEAD"), "clean": True}
    Path("job.py").touch()
    fit("untracked")
    assert read("untracked")["git"]["clean"] is False


def test_rank_zero_writes_one_record(pair, tmp_path):
    def train(rank):
        trainer = tb.Trainer([RunRecord(tmp_path), DDP()], max_epochs=1)
        trainer.fit(Regressor(), batches()[rank::2])

    pair(train)
    assert (read(tmp_path)["ranks"], len(read(tmp_path)["starts"])) == (2, 1)


def test_a_record_may_be_at_a_url(tmp_path, capsys):
    fit(url := f"memory://{tmp_path.name}/run")
    assert json.loads(compare(capsys, url, "--format", "json").out)[0]["best"]["val_loss"] == 1


def test_the_last_lines_are_the_results_and_where_they_are(capsys):
    fit("run", Checkpoint("run", monitor="val_loss"), CSVLog("run"))
    assert capsys.readouterr().err.splitlines()[-7:] == [
        "metric    value",
        "val_loss  2",
        "score     2",
        "run-record:         run/run.json",
        "best checkpoint:    run/step-00000008.ckpt",
        "latest checkpoint:  run/step-00000012.ckpt",
        "csv-log:            run/metrics.csv",
    ]


def compare(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["compare", *words]) == status
    return capsys.readouterr()


def test_compare_shows_what_differs_best_first_and_names_what_is_no_run(capsys):
    fit("a", Accumulate(2), model=Scripted((5, 4, 6), 8, same=1))
    fit("b", Accumulate(4), model=Scripted((3, 1, 2), 16, same=1))
    fit("c", Accumulate(2), model=Scripted([float("nan")] * 3, 8, same=1))
    Path("broken").mkdir()
    Path("broken/run.json").write_text("[]")
    shown = compare(
        capsys, "c", "a", "b", "broken", "none", "--sort", "val_loss", "--only", "val_loss"
    )
    assert shown.out.splitlines() == [
        "run  status    step  width  plugins.accumulate.factor  val_loss  best val_loss",
        "b    finished  3     16     4                          2         1",
        "a    finished  6     8      2                          6         4",
        "c    finished  6     8      2                          nan       -",
    ]
    assert [line.split()[2] for line in shown.err.splitlines()] == ["broken/run.json", "none"]
    runs = json.loads(compare(capsys, "b", "a", "--sort=score", "--mode=max", "--format=json").out)
    assert [run["run"] for run in runs] == ["a", "b"]
    assert "'val_loss'" in compare(capsys, "a", "--sort", "val_los", status=1).err
    assert "None of these" in compare(capsys, "none", "broken", status=1).err


def test_compare_takes_a_tests_accuracy_to_be_better_when_higher(capsys):
    class Scored(Scripted):
        def test_step(self, batch):
            self.log("test_accuracy", self.accuracy)

    for folder, accuracy in (("a", 0.2), ("b", 0.9)):
        model = Scored()
        model.accuracy = accuracy
        fit(folder, model=model).test(model, DATA)
    runs = json.loads(compare(capsys, "a", "b", "--sort=test_accuracy", "--format=json").out)
    assert [run["run"] for run in runs] == ["b", "a"]


def test_compare_shows_both_values_of_a_setting_that_a_resume_changed(capsys):
    fit("a", Checkpoint("a"), epochs=2, hyperparameters={"lr": 0.01})
    for folder in "ab":
        fit(folder, Checkpoint(folder, resume=True), hyperparameters={"lr": 0.5})
    runs = json.loads(compare(capsys, "a", "b", "--format=json").out)
    assert [run["hyperparameters"] for run in runs] == [{"lr": "0.01 -> 0.5"}, {"lr": 0.5}]


def test_compare_keeps_text_as_text(capsys):
    fit("a", hyperparameters={"=name": "=1+1", "n": -1})
    fit("b", hyperparameters={"=name": "\x1b[2J\nforged", "n": 2})
    first, _ = csv.DictReader(io.StringIO(compare(capsys, "a", "b", "--format", "csv").out))
    assert (first["'=name"], first["n"]) == ("'=1+1", "-1")
    shown = compare(capsys, "a", "b").out
    assert ("\x1b" in shown, len(shown.splitlines())) == (False, 3)


def test_a_record_of_the_first_format_still_opens(capsys):
    fixture = Path(__file__).with_name("record-format-1.json")
    (run,) = json.loads(compare(capsys, str(fixture), "--format", "json").out)
    stored = json.loads(fixture.read_text())
    assert (run["status"], run["final"]) == ("finished", stored["final"])
    assert run["best"]["val_loss"] == stored["best"]["val_loss"]["value"]


def test_plot_overlays_runs_and_passes_over_what_is_none(capsys):
    for folder in ("_a", "$b"):
        trainer = tb.Trainer([CSVLog(folder)], max_epochs=1)
        trainer.on("batch_end")(
            lambda trainer, model, batch: trainer.log("loss", mse(model.net, batch))
        )
        trainer.fit(Regressor(), batches())
    assert main(["plot", "_a", "$b", "none"]) == 0
    assert "Passed over: none" in capsys.readouterr().err
    assert Path("runs.png").read_bytes().startswith(b"\x89PNG")
    drawing = overlay(
        {"_a": as_columns({"x": [(1, 2)]}), "$b": as_columns({"x": [(1, 3)], "y": [(2, 4)]})},
        ["x", "y"],
    )
    assert [text.get_text() for text in drawing.legends[0].get_texts()] == ["_a", "$b"]
    assert [[line.get_color() for line in axes.lines] for axes in drawing.axes] == [
        ["C0", "C1"], ["C1"],
    ]  # fmt: skip


def test_a_later_validation_does_not_draw_the_curve_back_to_the_start():
    fit("run", CSVLog("run"))
    tb.Trainer([CSVLog("run")]).validate(Scripted([50.0]), DATA)
    assert history("run")["val_loss"] == ([4, 8, 12], [3, 1, 2])


def test_running_a_finished_script_again_with_the_other_mode_corrects_the_best():
    fit("run", Checkpoint("run", monitor="score", mode="min", keep=None), CSVLog("run"))
    fit("run", Checkpoint("run", monitor="score", mode="max", keep=None, resume=True))
    assert load_weights(Scripted(), "run").name == "step-00000004.ckpt"
    assert Path(read()["outputs"]["best checkpoint"]).name == "step-00000004.ckpt"
    assert ("score" in read()["best"], "csv-log" in read()["outputs"]) == (False, True)
