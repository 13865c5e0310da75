import collections
import datetime
import enum
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from plugins.checkpoint.test_finite import refused
from support import (
    Regressor,
    Scalar,
    assert_same_weights,
    batches,
    loader,
    network,
    plain_loop,
    run_python,
)
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_metrics import EarlyStopping
from trainbus_optim import Optimization, WeightAverage
from trainbus_precision import Precision

ONES = [[1.0]] * 2
FIXTURE = Path(__file__).with_name("format-1.ckpt")


class Scored(Scalar):
    def __init__(self, scores=(0,) * 9):
        super().__init__()
        self.scores = scores

    def validation_step(self):
        self.log("error", self.scores[self.trainer.progress.step // 2 - 1])


def fit(folder, model=None, epochs=3, plugins=(), limits=None, **options):
    trainer = tb.Trainer(
        [Checkpoint(folder, **options), *plugins], max_epochs=epochs, **(limits or {})
    )
    trainer.fit(Scored() if model is None else model, ONES, [0])
    return trainer


def steps_in(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("*.ckpt"))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [8, 10]),
        ({"keep": None}, [2, 4, 6, 8, 10]),
        ({"keep": None, "every_steps": 3}, [3, 6, 9, 10]),
        ({"every_seconds": 1000}, [10]),
        ({"monitor": "error", "keep": 1}, [4, 10]),
        ({"monitor": "error"}, [4, 8, 10]),
        ({"monitor": "error", "mode": "max", "keep": 1}, [10]),
        ({"monitor": "error", "keep": 1, "every_steps": 5}, [4, 10]),
    ],
)
@pytest.mark.parametrize("background", [False, True])
def test_which_checkpoints_are_kept(options, steps, background, tmp_path):
    fit(tmp_path, Scored([3, 1, math.nan, 2, 4]), 5, background=background, **options)
    assert steps_in(tmp_path) == steps


def test_the_latest_is_the_last_epochs_though_the_score_never_improves(tmp_path):
    fit(tmp_path, Scored([1, 2, 3, 4, 5]), 5, monitor="error", keep=1)
    best, latest = Scalar(), Scalar()
    assert load_weights(best, tmp_path).name == "step-00000002.ckpt"
    load_weights(latest, tmp_path, best=False)
    assert (best.w.item(), latest.w.item()) == (-2, -10)


def test_the_ranking_survives_a_resume(tmp_path):
    for epochs in (2, 3, 5):
        fit(tmp_path, Scored([2, 1, 3, 1.5, 4]), epochs, monitor="error", resume=True)
    assert steps_in(tmp_path) == [4, 8, 10]


def test_saves_follow_the_clock(tmp_path, monkeypatch):
    trainer = tb.Trainer([Checkpoint(tmp_path, every_seconds=25, keep=None)], max_epochs=1)
    monkeypatch.setattr("time.monotonic", lambda: 10.0 * trainer.progress.step)
    trainer.fit(Scalar(), ONES * 4)
    assert steps_in(tmp_path) == [3, 6, 8]


def test_the_best_weights_are_the_ones_that_were_validated(tmp_path):
    fit(tmp_path, epochs=1, plugins=[WeightAverage(0.5)], monitor="error")
    load_weights(model := Scalar(), tmp_path)
    assert model.w.item() == -1.5


def test_a_monitor_that_is_never_logged_is_an_error_after_a_save(tmp_path):
    with pytest.raises(tb.ConfigurationError, match=r"'scor'.*\['error'\]"):
        fit(tmp_path, monitor="scor")
    assert steps_in(tmp_path) == [2]


def test_a_fresh_start_and_a_resume_each_say_so_and_a_finished_run_is_left_alone(tmp_path, capsys):
    fit(tmp_path, resume=True)
    assert "starts afresh" in capsys.readouterr().err
    trainer = fit(tmp_path, resume=True)
    assert "step-00000006.ckpt, at step 6." in capsys.readouterr().err
    assert (trainer.model.w.item(), trainer.metrics) == (-6, {"error": 0})


def test_another_runs_files_are_replaced_only_when_asked_and_only_after_a_save(tmp_path):
    fit(tmp_path / "a")
    fit(tmp_path / "b")
    for options in ({}, {"resume": tmp_path / "b"}):
        with pytest.raises(
            tb.ConfigurationError, match=r"another run's.*resume=True.*overwrite=True"
        ):
            fit(tmp_path / "a", **options)
    with pytest.raises(IndexError):
        fit(tmp_path / "a", Scored([]), overwrite=True)
    assert steps_in(tmp_path / "a") == [4, 6]
    fit(tmp_path / "a", epochs=1, overwrite=True)
    assert steps_in(tmp_path / "a") == [2]


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(tmp_path):
    fit(tmp_path, keep=None)
    fit(tmp_path, epochs=2, resume=tmp_path / "step-00000002.ckpt")
    assert (steps_in(tmp_path), steps_in(tmp_path / "set-aside-1")) == ([2, 4], [4, 6])


def test_two_processes_cannot_share_a_folder(tmp_path):
    hold = "import os; f = open('.lock', 'w'); os.lockf(f.fileno(), os.F_LOCK, 0); input('\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", hold], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(tb.ConfigurationError, match="Another process"):
            fit(tmp_path, resume=True)
        other.communicate(b"\n")


def test_a_fast_dev_run_writes_nothing(tmp_path):
    fit(tmp_path / "run", limits={"fast_dev_run": True})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("room", [0, 3000, 9000])
def test_a_full_disk_is_an_error_and_the_older_checkpoints_are_whole(background, room, tmp_path):
    fit(tmp_path, epochs=2, keep=1)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        trainer = tb.Trainer(
            [Checkpoint(tmp_path, keep=1, resume=True, background=background)],
            max_epochs=3,
            disable=["progress"],
        )
        with pytest.raises(OSError, match=r"could not be written.*too large"):
            trainer.fit(Scored(), ONES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000004.ckpt"]
    assert fit(tmp_path, resume=True).model.w.item() == -6


def test_a_write_is_synced_before_its_rename_and_the_old_file_goes_last(tmp_path, monkeypatch):
    fit(tmp_path, epochs=1)
    seen, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), seen.append(steps_in(tmp_path))))
    fit(tmp_path, resume=True, keep=1, every_steps=100)
    assert (seen[:2], steps_in(tmp_path)) == ([[2], [2, 6]], [6])


def test_a_background_write_holds_a_copy_and_does_not_hold_training_up(tmp_path, monkeypatch):
    trained_on, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *arguments: trained_on.wait(60) and save(*arguments))
    trainer = tb.Trainer([Checkpoint(tmp_path, background=True)], max_epochs=2)
    trainer.on("step_end", every=3)(trained_on.set)
    trainer.fit(Scalar(), ONES)
    load_weights(model := Scalar(), tmp_path / "step-00000002.ckpt")
    assert model.w.item() == -2


def test_weights_that_turned_non_finite_replace_nothing(tmp_path):
    model = Scalar()
    model.register_buffer("mask", torch.tensor(-math.inf))
    trainer = tb.Trainer(
        [Checkpoint(tmp_path, every_steps=1, keep=1), Optimization(check_finite=False)],
        max_epochs=1,
    )
    with refused("w is not finite"):
        trainer.fit(model, [[1.0], [math.nan], [1.0]])
    assert steps_in(tmp_path) == [1]


class Colour(enum.Enum):
    RED = "r"


Point = collections.namedtuple("Point", "x y")


class Keeps(Scored):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_ordinary_values_come_back_as_they_were_and_the_file_holds_no_code(tmp_path):
    model = Keeps()
    model.extra = {
        "path": Path("a/b"),
        "numpy": [
            np.float64(0.1),
            np.int8(-3),
            np.bool_(True),
            np.str_("é"),
            np.arange(6).reshape(2, 3).T,
            np.zeros(0),
        ],
        Colour.RED: (Colour.RED, signal.SIGINT, Point(1, Path("c"))),
        "containers": [
            {1},
            frozenset(),
            collections.deque([1], 3),
            collections.Counter("aab"),
            range(3),
        ],
        "default": collections.defaultdict(list, {(1, 2): [b"", b"\xff"]}),
        "others": [1j, 2**80, datetime.date(2020, 1, 2), torch.float16, {"__trainbus__": "path"}],
    }
    fit(tmp_path, model, epochs=1)
    assert torch.load(tmp_path / "step-00000002.ckpt", weights_only=True)["version"] == 3
    assert repr(fit(tmp_path, Keeps(), epochs=1, resume=True).model.extra) == repr(model.extra)


@pytest.mark.parametrize("value", [object(), len, np.array([{}]), nn.Identity()])
def test_a_value_that_needs_pickled_code_is_an_error_that_names_its_key(value, tmp_path):
    model = Keeps()
    model.extra = {"a": [0, value]}
    with pytest.raises(tb.ConfigurationError, match=r"\['_extra_state'\]\['a'\]\[1\] is a"):
        fit(tmp_path, model)
    assert list(tmp_path.iterdir()) == []


def flip(path, position, bit=1):
    raw = bytearray(path.read_bytes())
    raw[position] ^= bit
    path.write_bytes(raw)


DAMAGE = {
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 30),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "a weight's bit": lambda path: flip(
        path, path.read_bytes().index(np.float32(-6).tobytes(), 9000)
    ),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_damage_is_an_error_for_a_path_and_a_fall_back_for_a_folder(how, tmp_path):
    fit(tmp_path / "a")
    DAMAGE[how](newest := tmp_path / "a/step-00000006.ckpt")
    with pytest.raises(tb.ConfigurationError, match="is damaged"):
        fit(tmp_path / "b", resume=newest)
    with pytest.warns(UserWarning, match=r"00006.ckpt is damaged.*Falling back on step-00000004"):
        assert fit(tmp_path / "a", epochs=2, resume=True).progress.step == 4
    assert newest.with_suffix(".damaged").exists()


def test_no_flipped_bit_loads_as_other_weights(tmp_path):
    size, chance = FIXTURE.stat().st_size, random.Random(0)
    load_weights(expected := Regressor(), FIXTURE)
    refused = 0
    for position in [
        *chance.sample(range(size), 100),
        *chance.sample(range(size - 2500, size), 300),
    ]:
        flip(
            path := Path(shutil.copyfile(FIXTURE, tmp_path / "copy.ckpt")),
            position,
            1 << position % 8,
        )
        try:
            load_weights(model := Regressor(), path)
        except tb.ConfigurationError:
            refused += 1
        else:
            assert_same_weights(model, expected)
    assert refused > 200


def test_a_folder_of_only_damaged_files_is_not_taken_for_a_fresh_start(tmp_path):
    fit(tmp_path, epochs=1)
    DAMAGE["cut"](tmp_path / "step-00000002.ckpt")
    with pytest.raises(tb.ConfigurationError, match="Every checkpoint"):
        fit(tmp_path, resume=True)


def rewritten(change):
    def rewrite(path):
        contents = torch.load(path, weights_only=True)
        change(contents)
        torch.save(contents, path)

    return rewrite


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "no checkpoint at"),
        (rewritten(lambda c: c.update(version=99)), "format version 99.*Upgrade"),
        (lambda path: torch.save({"w": torch.ones(1)}, path), "not a trainbus checkpoint"),
        (lambda path: torch.save(nn.Identity(), path), "not a trainbus checkpoint.*pickled code"),
        (
            rewritten(lambda c: c["state"]["model"].update(w=torch.ones(2))),
            r"w has the shape \(2,\)",
        ),
        (rewritten(lambda c: c["state"]["model"].update(v=torch.ones(2))), "v is not in the model"),
        (
            rewritten(lambda c: c["state"]["optimizers"][0].update(type="Adam")),
            r"optimizers \['Adam'\]",
        ),
        (
            rewritten(lambda c: c["state"]["plugins"]["metrics"].update(version=2)),
            "'metrics' has version 2",
        ),
        (
            rewritten(lambda c: c["state"]["plugins"].update(precision={"optional": False})),
            "'precision', which is not active",
        ),
    ],
)
def test_what_cannot_be_resumed_says_why_before_anything_is_loaded(spoil, message, tmp_path):
    fit(tmp_path / "a", epochs=1)
    spoil(path := tmp_path / "a/step-00000002.ckpt")
    with pytest.raises(tb.ConfigurationError, match=message):
        fit(tmp_path / "b", model := Scored(), resume=path)
    assert (model.w.item(), model.trainer.progress.step) == (0, 0)


def test_a_plugins_older_state_is_migrated(tmp_path):
    class Old:
        name = "counter"
        state_dict = staticmethod(lambda: {"n": 3})

        def load_state_dict(self, state):
            self.state = state

    class New(Old):
        state_version = 2

        def migrate_state(self, state, version):
            return {"count": state["n"], "from": version}

    fit(tmp_path, plugins=[Old()])
    fit(tmp_path, plugins=[new := New()], resume=True)
    assert new.state == {"count": 3, "from": 1}


def test_load_weights_refuses_another_model_whole(tmp_path):
    model = Regressor()
    model.net[3] = nn.Linear(8, 2)
    before = model.net[0].weight.clone()
    with pytest.raises(tb.ConfigurationError, match=r"does not fit.*net\.3\.weight"):
        load_weights(model, FIXTURE)
    assert torch.equal(model.net[0].weight, before)


@pytest.mark.parametrize(
    "options",
    [{"every_steps": 0}, {"every_seconds": -1}, {"keep": 0}, {"mode": "best"}, {"resume": 3}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(tb.ConfigurationError, match="Give"):
        Checkpoint("run", **options)


class Released(Regressor):
    """The run that the fixture comes from, stopped after 8 steps. Never change or remake either."""

    def __init__(self):
        super().__init__(torch.optim.Adam, dropout=0.3)

    def training_step(self, batch):
        self.log("rows", len(batch[0]), reduce_fx="sum", on_step=False)
        return super().training_step(batch)

    def fit(self, checkpoint, steps, data=None):
        plugins = [checkpoint, WeightAverage(0.5), EarlyStopping("rows", "min", patience=9)]
        return tb.Trainer(plugins, max_steps=steps).fit(self, data or loader(shuffle=True))


def test_the_committed_format_1_file_resumes_to_the_plain_loops_result(tmp_path):
    model = Released()
    torch.manual_seed(5)
    assert model.fit(Checkpoint(tmp_path, resume=FIXTURE), 12) == {"rows": 24}
    net = network(0.3)
    plain_loop(net, torch.optim.Adam(net.parameters()), loader(shuffle=True), 2)
    assert_same_weights(model, net, 1e-6)  # its first steps ran on another processor


def whole_numbers():
    """The data of the format 2 fixture. Its digests must be the same on every processor."""
    x = (torch.arange(96.0).view(24, 4) % 7 - 3) / 4
    return DataLoader(TensorDataset(x, x[:, :1] / 2), 4, shuffle=True)


def test_the_committed_format_2_file_resumes_and_checks_itself(tmp_path):
    """The file is from `Released` on `whole_numbers()`, stopped after 8 steps. Never remake it."""

    def resume(folder, model, data):
        torch.manual_seed(5)
        checkpoint = Checkpoint(tmp_path / folder, resume=FIXTURE.with_name("format-2.ckpt"))
        return model.fit(checkpoint, 12, data)

    model = Released()
    assert resume("a", model, whole_numbers()) == {"rows": 24}
    net = network(0.3)
    plain_loop(net, torch.optim.Adam(net.parameters()), whole_numbers(), 2)
    assert_same_weights(model, net, 1e-6)
    with pytest.warns(UserWarning, match="not exact"):
        resume("b", Released(), loader(shuffle=True))


class Counted(Released):
    """The model of the format 3 fixture, whose count is a plain attribute. Never change it."""

    rows = 0

    def training_step(self, batch):
        self.rows += len(batch[0])
        return super().training_step(batch)


def test_the_committed_format_3_file_resumes_with_its_stages_attributes_and_rows(tmp_path):
    """It is from `Counted` on `whole_numbers()`, in fits to 6 and 8 steps. Never remake it."""

    def resume(folder, model, data):
        torch.manual_seed(5)
        checkpoint = Checkpoint(tmp_path / folder, resume=FIXTURE.with_name("format-3.ckpt"))
        return model.fit(checkpoint, 12, data)

    model = Counted()
    assert resume("a", model, whole_numbers()) == {"rows": 24}
    net = network(0.3)
    plain_loop(net, torch.optim.Adam(net.parameters()), whole_numbers(), 2)
    assert_same_weights(model, net, 1e-6)
    (stage,) = torch.load(tmp_path / "a/step-00000012.ckpt", weights_only=True)["stages"]
    assert (model.rows, stage["step"]) == (48, 6)
    with pytest.raises(tb.ConfigurationError, match="not the saved run's"):
        resume("b", Counted(), loader(shuffle=True))


def test_the_scalers_state_is_in_the_file(tmp_path):
    for epochs in (1, 2):
        plugin = Precision("fp16", init_scale=2, growth_interval=2)
        tb.Trainer([Checkpoint(tmp_path, resume=True), plugin], max_epochs=epochs).fit(
            Regressor(), batches(3)
        )
    assert plugin.state_dict()["scale"] == 16


def test_the_command_prints_what_a_file_holds(tmp_path):
    printed = run_python("-m", "trainbus", "inspect", FIXTURE, "--tensors", cwd=tmp_path).stdout
    for part in (
        "step 8, epoch 1, batch 2",
        "4 tensors, 49 values",
        "Adam",
        "weight-average",
        "(8, 4)",
    ):
        assert part in printed


def test_a_second_fit_does_not_take_spoilt_buffers_for_masks(tmp_path):
    model, trainer = Scalar(), tb.Trainer([Checkpoint(tmp_path, keep=1)])
    model.register_buffer("mean", torch.zeros(()))
    trainer.on("step_end", every=3)(lambda: model.mean.fill_(math.nan))
    for epochs in (2, 3):
        trainer.max_epochs = epochs
        with refused("mean is not finite"):
            trainer.fit(model, ONES)
    assert steps_in(tmp_path) == [2]


def test_load_weights_says_when_the_best_may_be_unreadable(tmp_path):
    fit(tmp_path, Scored([1, 2, 3]), monitor="error")
    DAMAGE["cut"](tmp_path / "step-00000002.ckpt")
    with pytest.warns(UserWarning, match="may have been the best"):
        assert load_weights(Scalar(), tmp_path).name == "step-00000004.ckpt"
