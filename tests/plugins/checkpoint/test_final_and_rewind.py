"""The weights that a finished fit gives, and the folder after a rewind."""

import contextlib
import os
import signal

import pytest
import torch

import trainbus as tb
from support import Killed, Regressor, Scalar, assert_same_weights, loader
from trainbus_checkpoint import Checkpoint, TimeLimit, load_weights
from trainbus_metrics import EarlyStopping
from trainbus_tools.command import main

DATA = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0]


class Scored(Scalar):
    def validation_step(self):
        self.log("w", self.w)


@contextlib.contextmanager
def changed(model, change):
    before = model.w.item()
    model.w.data.fill_(change(before))
    yield
    model.w.data.fill_(before)


class Final:
    def final_weights(self, model):
        torch.rand(())
        return changed(model, lambda w: w * 100)


def loaded(source, **options):
    load_weights(model := Scalar(), source, **options)
    return model.w.item()


def files(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("step-*.ckpt"))


@pytest.mark.parametrize("end", ["max_steps", "max_epochs", "stop", "early stopping"])
def test_a_finished_fit_gives_the_final_weights_and_goes_on_from_its_own(end, tmp_path):
    early = [EarlyStopping("w", mode="max", patience=1)] * (end == "early stopping")
    saving = Checkpoint(tmp_path, every_steps=1, background=end == "stop")
    limits = {"max_steps": 2} if end == "max_steps" else {"max_epochs": 1}
    trainer = tb.Trainer([Final(), saving, *early], validate_every=1, **limits)
    trainer.on("evaluation_weights")(lambda model: changed(model, lambda w: w - 0.5))
    if end == "stop":
        trainer.on("step_end", every=2)(lambda trainer: trainer.stop())
    before = torch.get_rng_state()
    trainer.fit(model := Scored(), DATA[:2] if end == "max_epochs" else DATA, [0.0])
    assert (model.w.item(), loaded(tmp_path)) == (-3, -350)
    assert loaded(tmp_path / "step-00000001.ckpt") == -1.5
    assert torch.equal(torch.get_rng_state(), before)
    main(["export", str(tmp_path), str(tmp_path / "w.pt")])
    assert torch.load(tmp_path / "w.pt")["w"] == -350
    if end in ("max_steps", "stop"):
        tb.Trainer([Final(), Checkpoint(tmp_path, resume=True)], max_epochs=1).fit(Scalar(), DATA)
        assert loaded(tmp_path) == -6300


@pytest.mark.parametrize("end", ["signal", "time limit"])
def test_a_fit_that_is_to_be_carried_on_gives_no_final_weights(end, tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    trainer = tb.Trainer([Final(), Checkpoint(tmp_path), TimeLimit(100)], max_epochs=1)

    @trainer.on("step_end")
    def cut():
        if end == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            now[0] = 99.0

    with pytest.raises(SystemExit) if end == "signal" else contextlib.nullcontext():
        trainer.fit(model := Scalar(), DATA)
    assert loaded(tmp_path) == model.w.item() == -1


class GoesBack:
    """Goes back to step 2, once, from step 5 or later."""

    before = ("checkpoint",)

    def __init__(self, hook, repeat):
        self.hook, self.repeat, self.kept, self.gone = hook, repeat, None, False
        setattr(self, hook, self._go)

    def step_done(self, trainer):
        if trainer.progress.step == 2 and not self.kept:
            self.kept = trainer.state_dict(copy=True)
            del self.kept["plugins"]["GoesBack"]

    def _go(self, trainer):
        if trainer.progress.step >= 5 and not self.gone:
            self.gone = True
            trainer.rewind(self.kept, repeat_data=self.repeat)

    def state_dict(self):
        return {"kept": self.kept, "gone": self.gone}

    def load_state_dict(self, state):
        self.kept, self.gone = state["kept"], state["gone"]


@pytest.mark.parametrize("background", [False, True])
def test_the_abandoned_steps_are_neither_the_latest_nor_the_best(background, tmp_path):
    saving = Checkpoint(
        tmp_path, every_steps=1, monitor="w", mode="min", keep=2, background=background
    )
    trainer = tb.Trainer([GoesBack("step_end", False), saving], max_epochs=1, validate_every=1)
    trainer.fit(Scored(), [*DATA[:5], 0.5], [0.0])
    assert (files(tmp_path), files(tmp_path / "set-aside-1")) == ([2, 3], [3, 4])
    assert loaded(tmp_path) == loaded(tmp_path, best=False) == -3.5


def test_a_rewind_from_the_last_save_point_is_followed_by_the_final_save(tmp_path):
    trainer = tb.Trainer(
        [Final(), GoesBack("save_point", False), Checkpoint(tmp_path)], max_epochs=1
    )
    trainer.on("step_end", every=5)(lambda trainer: trainer.stop())
    trainer.fit(Scalar(), DATA)
    assert (files(tmp_path), loaded(tmp_path)) == ([2], -300)


@pytest.mark.parametrize("repeat", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("hook", ["step_end", "save_point", "epoch_end", "epoch_start"])
def test_a_resume_right_after_a_rewind_is_exact(hook, repeat, tmp_path):
    def fit(folder, kill):
        saving = Checkpoint(tmp_path / folder, every_steps=4, keep=1, resume=True)
        trainer = tb.Trainer([going := GoesBack(hook, repeat), saving], max_epochs=4)

        @trainer.on("batch_start")
        def die():
            if kill and going.gone:
                raise Killed

        with contextlib.suppress(Killed):
            trainer.fit(model := Regressor(torch.optim.Adam, 0.3), loader(12, shuffle=True))
        return model

    fit("cut", kill=True)
    assert files(tmp_path / "cut") == [2]
    assert_same_weights(fit("cut", kill=False), fit("whole", kill=False))


def test_a_rewind_at_every_epochs_start_is_made_once_also_through_a_resume(tmp_path):
    kept, rewinds = [], []
    for steps in (1, None):
        trainer = tb.Trainer([Checkpoint(tmp_path, resume=True)], max_epochs=2, max_steps=steps)
        trainer.on("fit_start")(lambda trainer: kept.append(trainer.state_dict(copy=True)))
        trainer.on("epoch_start")(lambda trainer: trainer.rewind(kept[0], repeat_data=False))
        trainer.on("after_rewind")(lambda trainer: rewinds.append(trainer.progress.epoch))
        trainer.fit(model := Scalar(), DATA)
    assert (model.w.item(), trainer.progress.batches.completed, rewinds) == (-63, 12, [0, 1])


def test_a_fit_beyond_a_lowered_limit_is_finished_even_if_time_is_up(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    trainer = tb.Trainer([Final(), Checkpoint(tmp_path), timed := TimeLimit(100)], max_steps=5)

    @trainer.on("step_end", every=2)
    def lower():
        trainer.max_steps, now[0] = 1, 99.0

    trainer.fit(Scalar(), DATA)
    assert (loaded(tmp_path), timed.reached) == (-300, False)


def test_a_reserve_that_leaves_no_time_is_refused():
    with pytest.raises(tb.ConfigurationError, match="leaves no time to train"):
        TimeLimit(60, reserve="00:01:00")


def test_the_reserve_and_two_windows_are_left_of_the_time_limit(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    trainer = tb.Trainer([timed := TimeLimit("00:01:40", reserve=50)], max_epochs=1)
    trainer.on("step_end")(lambda: now.append(now.pop() + 10))
    trainer.fit(Scalar(), DATA)
    assert (trainer.progress.step, timed.reached) == ((100 - 50) // 10 - 2, True)
