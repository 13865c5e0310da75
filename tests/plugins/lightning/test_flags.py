"""Flags and attributes that change how the loop runs, beside Lightning's."""

import copy
import datetime
import operator
import pickle
import time
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.profilers import SimpleProfiler

from plugins.lightning.subjects import GAN, Plain, Points, halving, loader, scheduled, variant
from plugins.lightning.twins import both, compare, trainer
from support import assert_same_weights


@pytest.mark.parametrize("batches", [2, 0.5])
def test_overfit_batches_repeats_the_first_batches_in_order(batches):
    def script(run):
        fit = run.trainer(overfit_batches=batches)
        fit.fit(run.model(Plain), loader(shuffle=True), loader(16, shuffle=True))
        return fit.num_training_batches, fit.num_val_batches

    with pytest.warns(UserWarning, match="reads its samples in order"):
        theirs, ours = compare(script)
    assert ours.result == theirs.result == ((2, [2]) if batches == 2 else (3, [2]))


def test_barebones_trains_alike_and_writes_nothing():
    def script(run):
        fit = run.kind(barebones=True, max_epochs=1)
        fit.fit(model := Plain(), loader(), loader(4))
        return model, fit.callbacks, fit.loggers, fit.callback_metrics

    with pytest.warns(UserWarning, match="barebones"):
        theirs, ours = both(script)
    assert_same_weights(ours.result[0], theirs.result[0])
    assert ours.result[1:] == theirs.result[1:] == ([], [], {})
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("interval", "every", "steps"),
    [
        ("00:00:00:04", 1, [4, 8, 12]),
        ({"seconds": 5}, None, [5, 10]),
        (datetime.timedelta(seconds=2), 2, [7, 9, 11]),
    ],
)
def test_an_interval_that_is_a_time_validates_when_it_has_passed(
    monkeypatch, interval, every, steps
):
    def script(run):
        seen, saver = [], pl.callbacks.ModelCheckpoint(run.folder)
        flags = {"val_check_interval": interval, "check_val_every_n_epoch": every}
        fit = run.trainer([saver], num_sanity_val_steps=0, **flags)
        kind = variant(on_validation_end=lambda m: seen.append(m.global_step))
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: fit.global_step)  # A step takes a second.
            fit.fit(run.model(kind), loader(), loader(4))
        return seen, Path(saver.best_model_path).name

    theirs, ours = compare(script)
    assert ours.result == theirs.result
    assert ours.result[0] == steps


def test_a_profiler_counts_each_action_as_under_lightning():
    def script(run):
        profiler = SimpleProfiler(run.folder, "report")
        run.trainer(profiler=profiler).fit(run.model(Plain), Points())
        counts = {name: len(times) for name, times in profiler.recorded_durations.items()}
        assert "training_step" in (run.folder / "fit-report.txt").read_text()
        return {name: count for name, count in counts.items() if not name.endswith("_next")}

    theirs, ours = compare(script, spy=False)
    assert ours.result == {name: theirs.result[name] for name in ours.result}
    wanted = {"run_training_epoch", "run_training_batch", "[LightningDataModule]Points.setup"}
    steps = ("training_step", "validation_step", "backward", "batch_to_device")
    wanted |= {f"[Strategy]SingleDeviceStrategy.{step}" for step in steps}
    assert wanted | {"[LightningModule]Plain.optimizer_step"} <= ours.result.keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [pl.profilers.AdvancedProfiler, pl.profilers.PyTorchProfiler])
def test_the_detailed_profilers_report_on_the_training_step(kind):
    trainer(profiler=kind(".", "report"), max_epochs=1).fit(Plain(), loader())
    report = Path("fit-report.txt").read_text()
    assert "ProfilerStep" in report or "SingleDeviceStrategy.training_step" in report
    assert "linear" in report


def test_a_variable_in_the_environment_stands_in_for_a_flag(monkeypatch):
    monkeypatch.setenv("PL_TRAINER_MAX_STEPS", "7")
    assert (trainer().max_steps, trainer(max_steps=2).max_steps) == (7, 2)


def test_a_precision_plugin_sets_the_precision():
    def script(run):
        fit = run.trainer(plugins=[pl.plugins.DoublePrecision()], max_epochs=1)
        fit.fit(run.model(Plain), loader())
        return fit.precision, isinstance(fit.precision_plugin, pl.plugins.DoublePrecision)

    theirs, ours = compare(script)
    assert ours.result == theirs.result == ("64-true", True)


COUNTS = [
    f"fit_loop.{progress}.{side}.{phase}"
    for progress in (
        "epoch_progress",
        "epoch_loop.batch_progress",
        "epoch_loop.val_loop.batch_progress",
    )
    for side in ("total", "current")
    for phase in ("ready", "started", "processed", "completed")
]


def test_the_progress_objects_count_as_lightnings():
    def script(run):
        seen = []
        hooks = (
            "train_batch_start",
            "train_batch_end",
            "validation_batch_end",
            "train_epoch_end",
            "fit_end",
        )
        note = lambda t, *_: seen.append(operator.attrgetter(*COUNTS)(t))  # noqa: E731
        reader = pl.callbacks.LambdaCallback(**{f"on_{hook}": note for hook in hooks})
        run.trainer([reader], val_check_interval=3).fit(run.model(Plain), loader(), loader(8))
        return seen

    theirs, ours = both(script, spy=False)
    assert ours.result == theirs.result


def test_counters_that_are_assigned_before_a_fit_say_where_it_begins():
    def script(run):
        fit = run.trainer(max_epochs=4, num_sanity_val_steps=0)
        epochs, loop = fit.fit_loop.epoch_progress.current, fit.fit_loop.epoch_loop
        epochs.completed = epochs.processed = 3
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = 18
        loop._batches_that_stepped = 18  # noqa: SLF001
        fit.fit(run.model(Plain), loader())
        return fit.global_step

    theirs, ours = compare(script)
    assert ours.result == theirs.result == 24


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_epoch_start", "on_train_epoch_end"])
@pytest.mark.parametrize("base", [scheduled(halving), GAN], ids=["automatic", "manual"])
def test_setup_optimizers_replaces_them_between_epochs(base, hook):
    def replace(self):
        self.log("epochs", float(self.current_epoch))
        if self.current_epoch != 1:
            self.trainer.strategy.setup_optimizers(self.trainer)

    def script(run):
        run.trainer(max_epochs=3).fit(
            run.model(variant(base, **{hook: replace})), loader(shuffle=True)
        )

    compare(script, spy=False)


def test_a_connected_module_can_be_measured_and_saved_without_a_run():
    def script(run):
        fit, model = run.trainer(max_epochs=3, accumulate_grad_batches=4), run.model(Plain)
        fit._data_connector.attach_data(model, loader())  # noqa: SLF001
        fit.strategy.connect(model)
        fit.strategy.setup_optimizers(fit)
        steps = fit.estimated_stepping_batches
        fit.save_checkpoint(path := run.folder / "early.ckpt")
        assert_same_weights(Plain.load_from_checkpoint(path), model)
        return steps, torch.load(path)["optimizer_states"]

    theirs, ours = both(script, spy=False)
    assert ours.result == theirs.result


def test_the_strategy_is_an_instance_of_the_class_that_lightning_would_use():
    kinds = pl.strategies
    for flag, kind in (
        ("auto", kinds.SingleDeviceStrategy),
        ("ddp", kinds.DDPStrategy),
        ("fsdp", kinds.FSDPStrategy),
    ):
        assert isinstance(trainer(strategy=flag).strategy, kind)
    assert not isinstance(trainer().strategy, kinds.ParallelStrategy)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_of_an_idle_trainer_carries_on_as_the_original(clone):
    (original := trainer(max_epochs=1)).fit(Plain(dropout=0), loader())
    trainers = original, clone(original)
    for each in trainers:
        each.fit_loop.max_epochs += 1
        each.fit(each.lightning_module, loader())
        assert (each.global_step, each.lightning_module.trainer) == (12, each)
    assert trainers[0].lightning_module is not trainers[1].lightning_module
    assert_same_weights(*(each.lightning_module for each in trainers))
