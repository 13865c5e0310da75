import copy
import csv
import json
import math
import time
from unittest.mock import Mock

import pytest
import torch
from matplotlib import image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

import trainbus as tb
from curves import as_columns, read_curves
from support import Scalar, run_python, write
from trainbus_report import CSVLog, JSONLog, TensorBoard
from trainbus_report._plot import figure, main

LOGS = [CSVLog, JSONLog, TensorBoard]
DATA = [1.0, 2.0, 3.0]


class Model(Scalar):
    def training_step(self, batch):
        self.log("x", batch + 10 * self.trainer.progress.epoch, on_epoch=True)
        return self.w * 1

    def validation_step(self):
        self.log("w", self.w)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]


EXPECTED = {
    "x_step": list(enumerate([1, 2, 3, 11, 12, 13], 1)),
    "x_epoch": [(3, 2), (6, 12)],
    "w": [(3, -1.75), (6, -1.96875)],
    "lr": [(step, 2 / 2**step) for step in range(1, 7)],
}


def read(kind, folder):
    """Read a log with the standard reader of its format."""
    if kind is TensorBoard:
        events = EventAccumulator(str(folder)).Reload()
        return {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}
    with (folder / ("metrics.csv" if kind is CSVLog else "metrics.jsonl")).open(newline="") as file:
        lines = (json.loads(line, parse_constant=pytest.fail) for line in file)
        rows = list(csv.DictReader(file) if kind is CSVLog else lines)
    curves = {}
    for row in rows:
        for name, value in list(row.items())[4:]:
            if value != "":
                curves.setdefault(name, []).append((int(row["step"]), float(value)))
    return curves


def assert_whole(kind, folder):
    curves = read(kind, folder)
    speeds = curves.pop("steps_per_second")
    assert curves == EXPECTED
    assert [step for step, speed in speeds if speed > 0] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("kind", LOGS)
def test_a_log_holds_values_rates_and_throughput(kind, tmp_path):
    tb.Trainer([kind(tmp_path / "run")], max_epochs=2).fit(Model(), DATA, [0])
    assert_whole(kind, tmp_path / "run")
    assert read_curves(tmp_path / "run")["w"] == EXPECTED["w"]


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("saved_at", range(7))
def test_a_resumed_run_neither_loses_nor_repeats_rows(kind, saved_at, tmp_path):
    first, states = tb.Trainer([kind(tmp_path)], max_epochs=2), []
    first.on("save_point")(lambda: states.append(copy.deepcopy(first.state_dict())))
    first.fit(Model(), DATA, [0])
    for file in tmp_path.iterdir():
        with file.open("ab") as torn:
            torn.write(b'{"stage": "tra')
    second = tb.Trainer([kind(tmp_path)], max_epochs=2)
    second.load_state_dict(states[saved_at])
    second.fit(Model(), DATA, [0])
    assert_whole(kind, tmp_path)


def carry_on_with_a_clock_behind_by(seconds, folder, monkeypatch):
    trainer, model = tb.Trainer([TensorBoard(folder)], max_epochs=1), Model()
    with monkeypatch.context() as patch:
        patch.setattr(event_file_writer, "time", Mock(time=lambda: time.time() + seconds))
        trainer.fit(model, DATA, [0])
    trainer.max_epochs = 2
    trainer.fit(model, DATA, [0])


def test_tensorboard_reads_a_resumed_run_in_order_though_clocks_differ(tmp_path, monkeypatch):
    carry_on_with_a_clock_behind_by(1, tmp_path, monkeypatch)
    assert_whole(TensorBoard, tmp_path)


def test_a_clock_too_far_behind_to_wait_for_is_a_warning_and_loses_nothing(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="clock is behind"):
        carry_on_with_a_clock_behind_by(3600, tmp_path, monkeypatch)
    assert sorted(read(TensorBoard, tmp_path)["x_step"]) == EXPECTED["x_step"]


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_log_is_flushed_on_an_error(kind, order, tmp_path):
    trainer = tb.Trainer([kind(tmp_path), "metrics"][::order], max_epochs=1)
    trainer.on("step_end", every=2)(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Model(), DATA)
    assert read(kind, tmp_path)["x_step"] == [(1, 1), (2, 2)]


@pytest.mark.parametrize("kind", LOGS)
def test_an_earlier_runs_log_is_kept_aside_and_later_calls_append(kind, tmp_path):
    tb.Trainer([kind(tmp_path)], max_epochs=1).fit(Model(), [7.0])
    (old,) = (file.read_bytes() for file in tmp_path.iterdir())
    trainer, model = tb.Trainer([kind(tmp_path)], max_epochs=1), Model()
    trainer.fit(model, DATA, [0])
    trainer.validate(model, [0])
    trainer.max_epochs = 2
    trainer.fit(model, DATA, [0])
    assert old in [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    curves = read(kind, tmp_path)
    assert (curves["x_step"], len(curves["w"])) == (EXPECTED["x_step"], 3)


@pytest.mark.parametrize("kind", LOGS)
def test_nothing_is_written_by_a_fork_or_a_fast_dev_run(kind, tmp_path):
    tb.Trainer([kind(tmp_path)], fast_dev_run=True).fit(Model(), DATA, [0])
    tb.Trainer([kind(tmp_path)]).fork([], max_steps=2).fit(Model(), DATA)
    assert list(tmp_path.iterdir()) == []


def test_every_thins_step_rows_only_and_rates_need_no_logged_value(tmp_path):
    tb.Trainer([CSVLog(tmp_path / "a", every=2)], max_epochs=2).fit(Model(), DATA)
    tb.Trainer([CSVLog(tmp_path / "b")], max_epochs=1).fit(Scalar(), [[1.0]] * 2)
    thinned = read(CSVLog, tmp_path / "a")
    assert (thinned["x_step"], thinned["x_epoch"]) == (
        EXPECTED["x_step"][1::2],
        EXPECTED["x_epoch"],
    )
    assert read(CSVLog, tmp_path / "b")["lr"] == [(1, 1), (2, 1)]


NAMES = ["=1+1", "@x", "-2", "1e5", "TRUE", "mar1", "'q", 'a,"b"\nc', "größe", "$\\x$", "step"]


def log_names(log):
    trainer = tb.Trainer([log], max_epochs=1)
    trainer.on("batch_end")(lambda batch_idx: trainer.log(NAMES[batch_idx], batch_idx))
    trainer.fit(Scalar(), [[1.0]] * len(NAMES))


def test_late_columns_fit_and_names_stay_text_in_a_spreadsheet(tmp_path):
    log_names(CSVLog(tmp_path))
    with (tmp_path / "metrics.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[6:] == [
        *(f"'{n}" for n in NAMES[:7]),
        NAMES[7],
        "größe",
        "'$\\x$",
        "step (logged)",
    ]
    assert [len(row) for row in rows] == [len(header)] * len(NAMES)
    curves = read_curves(tmp_path)
    assert [curves[name] for name in NAMES[:-1]] == [[(n + 1, n)] for n in range(10)]


def test_json_stays_valid_for_values_that_are_not_finite(tmp_path):
    tb.Trainer([JSONLog(tmp_path)], max_epochs=1).fit(Model(), [math.inf, -math.inf, math.nan])
    assert str([value for _, value in read(JSONLog, tmp_path)["x_step"]]) == "[inf, -inf, nan]"


def test_the_command_draws_a_png(tmp_path):
    log_names(JSONLog(tmp_path))
    assert "plot" in run_python("-m", "trainbus", cwd=tmp_path).stdout
    run_python("-m", "trainbus", "plot", ".", cwd=tmp_path)
    assert image.imread(tmp_path / "metrics.png").std() > 0
    failed = run_python("-m", "trainbus", "plot", "nowhere", cwd=tmp_path, status=1)
    assert failed.stderr.startswith("trainbus plot: nowhere holds no metrics.csv")


def test_the_figure_pairs_step_and_epoch_curves():
    panels = {
        a.get_title(): [line.get_xydata().tolist() for line in a.lines]
        for a in figure(as_columns(EXPECTED)).axes
    }
    assert list(panels) == ["x", "w", "lr"]
    assert panels["x"][1] == [[3, 2], [6, 12]]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffstep,x\r\n1,0.5\r\n",
        "step;x\n1;0,5\n",
        "scope,step,x,note\nstep,1,0.5,fine\n,1,0.5,\n",
        "My run\n\nStep\tx\n1\t0.5\n\t\n",
    ],
)
def test_a_log_that_a_spreadsheet_saved_again_is_read(text, tmp_path):
    assert read_curves(write(tmp_path / "log.csv", text)) == {"x": [(1, 0.5)]}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,2\n", [], "no `step` column"),
        ("step,x\n1,high\n", [], "line 2 has 'high'"),
        ("step,x\n", [], "no values yet"),
        ("step,x\n1,1\n", ["--only", "y"], r"no 'y'.*\['x'\]"),
    ],
)
def test_what_cannot_be_plotted_says_why(text, options, message, tmp_path):
    with pytest.raises(tb.ConfigurationError, match=message):
        main([str(write(tmp_path / "log.csv", text)), *options])


@pytest.mark.parametrize("kind", LOGS)
def test_a_resume_cuts_no_other_runs_log_and_keeps_what_it_cuts_of_its_own(kind, tmp_path):
    first = tb.Trainer([kind(tmp_path / "a")], max_epochs=1)
    first.fit(model := Model(), DATA, [0])
    state = copy.deepcopy(first.state_dict())
    first.validate(model, [0])
    tb.Trainer([kind(tmp_path / "b")], max_epochs=5).fit(Model(), [7.0] * 3)
    (other,) = (file.read_bytes() for file in (tmp_path / "b").iterdir())
    for folder in "ab":
        second = tb.Trainer([kind(tmp_path / folder)], max_epochs=2)
        second.load_state_dict(state)
        second.fit(Model(), DATA, [0])
    assert_whole(kind, tmp_path / "a")
    assert b"w" in next((tmp_path / "a").glob("*.cut*")).read_bytes()
    assert read(kind, tmp_path / "b")["x_step"] == EXPECTED["x_step"][3:]
    assert other in [file.read_bytes() for file in (tmp_path / "b").rglob("*") if file.is_file()]


def test_a_script_that_validates_first_does_not_merge_two_runs(tmp_path):
    for _ in range(2):
        trainer, model = tb.Trainer([CSVLog(tmp_path)], max_epochs=2), Model()
        trainer.validate(model, [0])
        trainer.fit(model, DATA)
    assert read(CSVLog, tmp_path)["x_step"] == EXPECTED["x_step"]


def test_every_loses_no_metric_altogether(tmp_path):
    trainer = tb.Trainer([CSVLog(tmp_path, every=2)], max_steps=4)
    trainer.on("batch_start")(lambda batch_idx: None if batch_idx else trainer.log("rare", 5))
    trainer.fit(Model(), [1.0, 2.0])
    assert read(CSVLog, tmp_path)["rare"] == [(2, 5), (4, 5)]
