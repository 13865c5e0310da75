"""Scripts that call `fit` several times, or change their optimizers in a fit."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules

import trainbus as tb
from curves import read_curves
from plugins.resume.scripts import assert_equal, killed_at, rates_of, trainer_of
from support import (
    Regressor,
    Scalar,
    assert_same_weights,
    batches,
    dataset,
    loader,
    mse,
    network,
    plain_loop,
)
from trainbus_checkpoint import TimeLimit
from trainbus_distributed import DDP, FSDP, ZeRO
from trainbus_metrics import EarlyStopping
from trainbus_report import CSVLog


class Logging(Regressor):
    def training_step(self, batch):
        self.log("loss", loss := mse(self.net, batch))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", [3, 1, 2, 2, 2, 2][self.trainer.progress.epoch])


def between(net):
    """A script draws and changes weights between its fits, and keeps a copy of the model."""
    net[0].requires_grad_(True)
    with torch.no_grad():
        net[3].bias += torch.rand(())
    return copy.deepcopy(net)


def three_stages(folder, die_at, *, own_trainers=False, plugins=()):
    tb.seed_everything(0)
    model, teachers, trainer = Logging(dropout=0.3), [], None
    model.net[0].requires_grad_(False)
    kinds = torch.optim.Adam, functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.RMSprop
    for stage, kind in enumerate(kinds):
        if own_trainers or trainer is None:
            trainer = trainer_of(folder, CSVLog(folder), *plugins, die_at=die_at)
        trainer.max_epochs = stage + 1
        trainable = [p for p in model.parameters() if p.requires_grad]
        metrics = trainer.fit(model, loader(12, shuffle=True), optimizers=kind(trainable, 0.01))
        teachers.append((between(model.net).state_dict(), metrics["loss"]))
    return teachers


def plainly():
    tb.seed_everything(0)
    net, teachers = network(0.3), []
    net[0].requires_grad_(False)
    for kind in (
        torch.optim.Adam,
        functools.partial(torch.optim.SGD, momentum=0.9),
        torch.optim.RMSprop,
    ):
        optimizer = kind([p for p in net.parameters() if p.requires_grad], 0.01)
        plain_loop(net, optimizer, loader(12, shuffle=True))
        teachers.append(between(net).state_dict())
    return teachers


@pytest.mark.parametrize("own_trainers", [False, True])
@pytest.mark.parametrize("kills", [[], [2], [3], [4], [6, 8], [9], [1, 5, 7]], ids=str)
def test_a_script_of_three_stages_resumes_to_the_plain_loop(kills, own_trainers, tmp_path):
    script = functools.partial(three_stages, own_trainers=own_trainers)
    for _ in range(2):  # The second time, every stage has finished.
        found = killed_at(kills, script, tmp_path / "killed")
        assert_equal([weights for weights, _ in found], plainly())
        kills = []
    whole = script(tmp_path / "whole", None)
    assert [loss for _, loss in found] == [loss for _, loss in whole]
    assert read_curves(tmp_path / "killed")["loss"] == read_curves(tmp_path / "whole")["loss"]


def test_a_runs_own_folder_may_be_named_stages(tmp_path):
    found = killed_at([2, 6], three_stages, tmp_path / "stages")
    assert_equal([weights for weights, _ in found], plainly())


@pytest.mark.parametrize("strategy", [DDP, ZeRO])
def test_stages_resume_on_two_ranks(strategy, pair, tmp_path):
    def run(_rank):
        def script(folder, die_at):
            return three_stages(folder, die_at, plugins=[strategy()])

        return killed_at([1, 3, 5], script, tmp_path / "a"), script(tmp_path / "b", None)

    for found, expected in pair(run):
        assert_equal(found, expected)


def test_stages_by_steps_and_with_the_best_weights(tmp_path):
    def script(folder, die_at):
        model, seen = Logging(dropout=0.3), []
        saving = {"monitor": "val_loss", "load_best": True, "keep": 1}
        trainer, data = trainer_of(folder, die_at=die_at, saving=saving), loader(8, shuffle=True)
        for trainer.max_steps in (7, 11):
            trainer.fit(model, data, [0])
            seen.append(copy.deepcopy(model.state_dict()))
        return seen

    assert_equal(killed_at([9, 10], script, tmp_path / "a"), script(tmp_path / "b", None))


def test_a_stage_that_a_hook_has_stopped_does_not_train_on(tmp_path):
    def script(folder, fail_at):
        trainer, model = trainer_of(folder, max_epochs=2), Scalar()
        trainer.on("step_end")(lambda: trainer.stop() if trainer.progress.step == 2 else None)
        trainer.fit(model, [1.0] * 4)
        trainer.on("batch_start")(lambda: 1 / (trainer.progress.step != fail_at) and None)
        trainer.fit(model, [1.0] * 4, optimizers=torch.optim.SGD([model.w], 10.0))
        return model.w.item()

    with pytest.raises(ZeroDivisionError):
        script(tmp_path, 2)
    assert script(tmp_path, None) == -2 - 6 * 10


def loop_of_fits(folder, die_at, rounds=12, **saving):
    trainer, model = trainer_of(folder, die_at=die_at, saving=saving), Regressor(dropout=0.3)
    data = batches(2)
    for trainer.max_epochs in range(1, rounds + 1):
        trainer.fit(model, data)
        torch.rand(())
    return model.state_dict()


def test_a_loop_of_fits_keeps_the_ends_of_only_the_last_eight(tmp_path):
    with pytest.warns(UserWarning, match="first fits ended are not kept.*keep=None"):
        found = killed_at([23], loop_of_fits, tmp_path / "a")
    assert_equal(found, loop_of_fits(tmp_path / "b", None, keep=None))
    assert [len(list((tmp_path / name / "stages").iterdir())) for name in "ab"] == [8, 11]


def test_one_longer_fit_carries_a_staged_run_on_and_a_shorter_one_is_refused(tmp_path):
    loop_of_fits(tmp_path, None, rounds=3)
    with pytest.raises(tb.ConfigurationError, match=r"had max_epochs=1, and this fit has max_ep"):
        trainer_of(tmp_path, max_epochs=2).fit(Regressor(), batches(2))
    (trainer := trainer_of(tmp_path, max_epochs=5)).fit(Regressor(), batches(2))
    assert trainer.progress.step == 10


def test_a_finished_stage_with_another_rate_is_refused(tmp_path):
    def script(rate):
        trainer, model = trainer_of(tmp_path), Scalar()
        for trainer.max_epochs in (1, 2):
            trainer.fit(model, [1.0], optimizers=torch.optim.SGD([model.w], rate))

    script(1.0)
    with pytest.raises(tb.ConfigurationError, match=r"is finished.*lr changed from 1\.0 to 2\.0"):
        script(2.0)


def test_no_stage_begins_after_the_time_has_run_out_in_the_one_before(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def job():
        trainer, model = trainer_of(tmp_path, TimeLimit(6, reserve=0)), Scalar()
        trainer.on("batch_end")(lambda: now.append(now.pop() + 1))
        for trainer.max_steps, rate in ((6, 1.0), (10, 100.0)):
            trainer.fit(model, [1.0], optimizers=torch.optim.SGD([model.w], rate))
        return trainer.progress.step, model.w.item()

    assert job() == (4, -4)
    assert [job() for _ in range(3)][-1] == (10, -6 - 400)


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, 0.1, max_iter=3)


class TwoPhases(Regressor):
    def __init__(self, asks):
        super().__init__()
        self.asks = asks

    def configure_optimizers(self):
        second = self.trainer.progress.epoch == 1
        optimizer = (lbfgs if second else torch.optim.Adam)(self.parameters())
        return [optimizer], [schedules.StepLR(optimizer, 1, 0.5)]

    def epoch_end(self):
        if self.trainer.progress.epoch == 1:
            self.trainer.configure_optimizers(None if self.asks else self.configure_optimizers())


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("kills", [[], [2, 6, 7, 10]], ids=str)
def test_optimizers_that_are_replaced_in_a_fit_train_and_resume(asks, kills, tmp_path):
    def script(folder, die_at):
        (trainer := trainer_of(folder, die_at=die_at, max_epochs=4)).fit(
            TwoPhases(asks), batches(3)
        )
        assert trainer.progress.step == 12
        return trainer.model

    net = network()
    for kind in (torch.optim.Adam, lbfgs):
        scheduler = schedules.StepLR(optimizer := kind(net.parameters()), 1, 0.5)
        for batch_idx, batch in enumerate(batches(3) * 2, 1):

            def closure(batch=batch, optimizer=optimizer):
                optimizer.zero_grad()
                (loss := mse(net, batch)).backward()
                return loss

            optimizer.step(closure)
            if batch_idx == 3:
                scheduler.step()
    assert_same_weights(killed_at(kills, script, tmp_path), net)


@pytest.mark.parametrize("strategy", [DDP, ZeRO, FSDP])
def test_optimizers_are_replaced_on_two_ranks(strategy, pair, tmp_path):
    class Switching(Regressor):
        def configure_optimizers(self):
            kind = torch.optim.RMSprop if self.trainer.progress.step else torch.optim.Adam
            return kind(self.parameters(), 0.01)

        def step_end(self):
            if self.trainer.progress.step == 2:
                self.trainer.configure_optimizers()

    def run(_rank):
        def script(folder, die_at):
            trainer = trainer_of(folder, strategy(), die_at=die_at, max_steps=6)
            trainer.fit(model := Switching(), loader(24, 2))
            return [getattr(p, "full_tensor", p.clone)().detach() for p in model.parameters()]

        return killed_at([4], script, tmp_path)

    net, data = network(), batches(6)
    plain_loop(net, torch.optim.Adam(net.parameters(), 0.01), data[:2])
    plain_loop(net, torch.optim.RMSprop(net.parameters(), 0.01), data[2:])
    for found in pair(run):
        torch.testing.assert_close(found, [p.detach() for p in net.parameters()])


def test_what_could_not_be_resumed_or_would_not_be_used_is_refused(tmp_path):
    def fit(hook, change):
        (trainer := trainer_of(tmp_path, max_epochs=1)).on(hook)(lambda: change(trainer))
        trainer.fit(Scalar(), [1.0])

    def with_a_function(trainer):
        optimizer = trainer.model.configure_optimizers()
        trainer.configure_optimizers((optimizer, schedules.LambdaLR(optimizer, lambda _: 1)))

    with pytest.raises(tb.ConfigurationError, match="between windows"):
        fit("batch_end", tb.Trainer.configure_optimizers)
    with pytest.raises(tb.ConfigurationError, match=r"call `trainer\.configure_optimizers`"):
        fit("step_end", lambda trainer: setattr(trainer, "optimizers", trainer.optimizers))
    with pytest.raises(tb.ConfigurationError, match="could not build this LambdaLR again"):
        fit("step_end", with_a_function)


SCHEDULES = {
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 10),
    "function": lambda o: schedules.LambdaLR(o, functools.partial(pow, 0.8)),
    "cycle": lambda o: schedules.OneCycleLR(o, 1.0, total_steps=10),
    "warm-up": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, 0.1, total_iters=4), schedules.CosineAnnealingLR(o, 9)], [4]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_scheduler_follows_a_group_that_is_added(kind, tmp_path):
    rates = []

    def script(folder, die_at):
        model, trainer = Scalar(), trainer_of(folder, die_at=die_at, max_steps=8)
        model.v, optimizer = nn.Parameter(torch.zeros(())), torch.optim.SGD([model.w], 1.0)
        rates.append(rates_of(trainer))

        @trainer.on("step_end")
        def add():
            if trainer.progress.step == 2:
                rate = optimizer.param_groups[0]["lr"] / 4
                optimizer.add_param_group({"params": [model.v], "lr": rate})

        given = {"optimizer": optimizer, "lr_scheduler": SCHEDULES[kind](optimizer)}
        trainer.fit(model, [1.0], optimizers=given | {"interval": "step"})

    killed_at([2, 5], script, tmp_path)
    scheduler = SCHEDULES[kind](optimizer := torch.optim.SGD([Scalar().w], 1.0))
    for step, found in enumerate(sum(rates, [])):  # noqa: RUF017
        rate = optimizer.param_groups[0]["lr"]
        assert found == pytest.approx([rate, rate / 4][: 1 + (step >= 2)])
        optimizer.step()
        scheduler.step()
    assert step == 7


def test_another_optimizer_of_the_same_kind_starts_afresh_in_a_trainer_of_its_own(tmp_path):
    model, net = Regressor(), network()
    for epochs, rate in ((1, 0.1), (2, 0.01)):
        trainer = trainer_of(tmp_path, max_epochs=epochs)
        trainer.fit(model, batches(), optimizers=torch.optim.Adam(model.parameters(), rate))
        plain_loop(net, torch.optim.Adam(net.parameters(), rate), batches())
    assert_same_weights(model, net)


def test_many_rounds_whose_data_the_model_chooses_resume_under_another_jobs_name(tmp_path):
    def script(folder, die_at):
        trainer, model = trainer_of(folder, die_at=die_at), Scalar()
        model.hparams = {"job": f"job-{die_at}"}
        for trainer.max_epochs in range(1, 13):
            trainer.fit(model, [1 - model.w.item() / 2])
        return model.w.item()

    assert killed_at([11], script, tmp_path) == 2 - 2 * 1.5**12


class Stuck(Scalar):
    def validation_step(self):
        self.log("val_loss", 1.0, batch_size=1)


@pytest.mark.parametrize("kills", [[], [2, 4], [5]])
@pytest.mark.parametrize("news", ["optimizer", "data", "trainer"])
def test_the_stage_after_an_early_stop_has_its_own_patience(news, kills, tmp_path):
    def script(folder, die_at):
        def build():
            stop = EarlyStopping("val_loss", patience=2)
            return trainer_of(folder, stop, die_at=die_at, max_epochs=20)

        def sgd(rate):
            return torch.optim.SGD(model.parameters(), rate)

        model, trainer, data = Stuck(), build(), [1]
        trainer.fit(model, data, [0], optimizers=sgd(1))
        trainer = build() if news == "trainer" else trainer
        if news == "data":
            trainer.fit(model, [0.5], [0])
        else:
            trainer.fit(model, data, [0], optimizers=sgd(0.5))
        return model.w.item()

    # A stage has its best value after one update, and waits for two more.
    assert killed_at(kills, script, tmp_path) == -3 - 3 * 0.5
    assert script(tmp_path, None) == -3 - 3 * 0.5


def test_the_same_fit_again_stays_stopped():
    trainer = tb.Trainer([EarlyStopping("val_loss", patience=2)], max_epochs=20)
    model, data = Stuck(), [1]
    for _ in range(2):
        trainer.fit(model, data, [0])
    assert trainer.progress.step == 3
    trainer.fit(model, [2], [0])
    assert trainer.progress.step == 6


@pytest.mark.filterwarnings("error")
def test_a_stage_may_have_another_batch_size_without_a_warning(tmp_path):
    model, net = Regressor(), network()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for epochs, size in (1, 6), (2, 4):
        data = torch.utils.data.DataLoader(dataset(12), size)
        own = torch.optim.SGD(model.parameters(), 0.1)
        trainer_of(tmp_path, max_epochs=epochs).fit(model, data, optimizers=own)
        plain_loop(net, optimizer, data)
    assert_same_weights(model, net)
