"""What users wrote stays text, in the commands that read a run and print it."""

import csv
import io
import json
from pathlib import Path

import pytest

import trainbus as tb
from curves import read_curves
from support import Scalar
from trainbus_checkpoint import Checkpoint
from trainbus_report import CSVLog, JSONLog, RunRecord
from trainbus_tools.command import main


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(*plugins, **values):
    trainer = tb.Trainer(plugins, max_epochs=2, disable=["progress"])
    for name, series in values.items():
        trainer.on("epoch_end")(logging(name, series))
    trainer.fit(Scalar(), [[1.0]])


def logging(name, series):
    return lambda trainer: trainer.log(name, series[trainer.progress.epoch])


def test_a_cell_of_compare_is_one_inert_line(capsys):
    for run, note in {"a": "x\r=1+1", "b\x1b[31m": "\t=2\n@3"}.items():
        fit(RunRecord(run, hyperparameters={"=note": note}))
    assert main(["compare", "a", "b\x1b[31m", "--format", "csv"]) == 0
    assert list(csv.reader(io.StringIO(capsys.readouterr().out, newline=""))) == [
        ["run", "status", "step", "'=note"],
        ["a", "finished", "2", r"x\r=1+1"],
        [r"b\x1b[31m", "finished", "2", r"'\t=2\n@3"],
    ]


def test_a_printed_path_cannot_steer_the_terminal(capsys):
    fit(CSVLog(run := "a\x1b[2J"), Checkpoint(run), loss=[1, 2])
    for command in (["plot", run], ["export", run, f"{run}/out"], ["new-plugin", "x", f"{run}/p"]):
        assert main(command) == 0
        printed = capsys.readouterr().out
        assert ("\x1b" in printed, r"a\x1b[2J" in printed) == (False, True)


@pytest.mark.parametrize("kind", [CSVLog, JSONLog])
@pytest.mark.parametrize("name", ["Step", "SCOPE", "Epoch"])
def test_a_metric_that_is_spelt_like_a_column_is_just_a_metric(kind, name):
    fit(kind("a"), loss=[3, 4], **{name: [7, 8]})
    curves = read_curves(Path("a"))
    assert (curves["loss"], curves[name]) == ([(1, 3), (2, 4)], [(1, 7), (2, 8)])


@pytest.mark.parametrize(
    ("name", "start"), [("a.svg", b"<?xml"), ("new/a.PDF", b"%PDF"), ("a.png", b"\x89PNG")]
)
def test_a_picture_has_the_format_of_its_name(name, start):
    fit(CSVLog("a"), loss=[1, 2])
    assert main(["plot", "a", "-o", name]) == 0
    assert Path(name).read_bytes().startswith(start)


def test_an_unknown_format_is_refused(capsys):
    fit(CSVLog("a"), loss=[1, 2])
    assert main(["plot", "a", "-o", "a.csv"]) == 1
    assert "no picture format 'csv'" in capsys.readouterr().err


def test_sorting_takes_the_direction_from_the_name_or_asks_for_it(capsys):
    def order(*words):
        status, printed = (
            main(["compare", "a", "b", "--format", "json", *words]),
            capsys.readouterr(),
        )
        return printed.err if status else [run["run"] for run in json.loads(printed.out)]

    fit(RunRecord("a"), r2=[0.1, 0.2], score=[1, 1], loss=[0, 9])
    fit(RunRecord("b"), r2=[0.9, 0.1], score=[2, 2], loss=[5, 5])
    assert order("--sort", "r2") == ["b", "a"]
    assert "Give --mode" in order("--sort", "score")
    assert order("--sort", "score", "--mode", "max") == ["b", "a"]
    assert order("--sort", "loss", "--mode", "max") == [
        "a",
        "b",
    ]  # The recorded best is the lowest.


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize(("command", "file"), [("compare", "run.json"), ("plot", "metrics.jsonl")])
def test_json_that_is_nested_too_deeply_is_refused_in_one_line(command, file, depth, capsys):
    Path(file).write_text('{"a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n")
    assert main([command, "."]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "nested more than 100 levels deep" in line
