"""Lightning's callbacks that reach into its loops."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from plugins.lightning import twins
from plugins.lightning.subjects import Plain, Points, halving, loader, points, scheduled, variant
from plugins.lightning.twins import both, compare, trainer
from support import assert_same_weights
from trainbus_lightning import Tuner

pytestmark = [
    pytest.mark.filterwarnings("ignore:Checkpoint directory"),
    pytest.mark.filterwarnings("ignore:The loss (was still falling|fell by no more)"),
]


class Normed(scheduled(halving)):
    def __init__(self):
        super().__init__(dropout=0)
        self.net[2] = nn.BatchNorm1d(8)


def averaging():
    return callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2)


@pytest.mark.parametrize(
    ("kind", "validates", "factor"), [(Plain, True, 1), (Normed, True, 2), (Normed, False, 1)]
)
def test_stochastic_weight_averaging_goes_as_under_lightning(kind, validates, factor):
    def script(run):
        fit = run.trainer([averaging()], max_epochs=3, accumulate_grad_batches=factor)
        fit.fit(run.model(kind), loader(shuffle=True), loader(8) if validates else None)
        return fit.global_step, fit.current_epoch, fit.max_epochs, fit.accumulate_grad_batches

    theirs, ours = compare(script, spy=False)
    assert ours.result == theirs.result


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Frozen(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, 0.9)


@pytest.mark.parametrize("epoch", [0, 2])
@pytest.mark.parametrize(("make", "kind"), [(averaging, Normed), (Unfreezing, Frozen)])
@pytest.mark.slow
def test_a_callback_that_changes_the_optimizer_resumes_as_under_lightning(make, kind, epoch):
    def script(run):
        for path in (None, run.folder / f"epoch={epoch}.ckpt"):
            saver = callbacks.ModelCheckpoint(run.folder, "{epoch}", save_top_k=-1)
            fit = run.trainer([make(), saver], max_epochs=4)
            fit.fit(run.model(kind), loader(), loader(4), ckpt_path=path)
        return [group["lr"] for group in fit.optimizers[0].param_groups]

    theirs, ours = compare(script, spy=False)
    assert ours.result == theirs.result


def test_the_two_monitors_log_the_same_names_at_the_same_steps():
    def script(run):
        monitors = [
            callbacks.DeviceStatsMonitor(),
            callbacks.ThroughputMonitor(lambda b: len(b[0]), window_size=2),
        ]
        fit, model = (
            run.trainer(monitors, accumulate_grad_batches=2),
            run.model(variant(flops_per_batch=9)),
        )
        fit.fit(model, data := Points())
        fit.test(model, data, verbose=False)
        fit.predict(model, data)
        counted = ("samples", "batches", "at step")
        return [{k: k.endswith(counted) and v for k, v in row.items()} for row in run.rows]

    theirs, ours = both(script, spy=False)
    assert ours.result == theirs.result
    assert {"train/samples", "predict/batches"} <= {name for row in ours.result for name in row}


class Limited(Plain):
    """Runs out of memory on a batch of more than `room` samples."""

    def __init__(self, room, rows=200, size=3):
        super().__init__()
        self.room, self.rows, self.batch_size, self.sizes = room, rows, size, []

    def forward(self, x):
        self.sizes.append(len(x))
        if len(x) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)

    def train_dataloader(self):
        return DataLoader(points(self.rows), batch_size=self.batch_size)

    test_dataloader = predict_dataloader = train_dataloader
    validation_step = None


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    """Both finders collect garbage after each trial, which would take most of these tests' time."""
    monkeypatch.setattr("gc.collect", lambda: 0)


@pytest.mark.parametrize(
    ("room", "options"),
    [
        (20, {}),
        (21, {"mode": "binsearch"}),
        (999, {}),
        (999, {"max_trials": 3}),
        (999, {"max_val": 16}),
        (5, {"init_val": 32}),
        (20, {"method": "test"}),
        (21, {"method": "predict", "mode": "binsearch", "margin": 0.0}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_scale_batch_size_finds_lightnings_size_and_leaves_the_weights(room, options):
    def script(run):
        model, before = run.model(Limited, room), Plain()
        before.load_state_dict(model.state_dict())
        size = pl.tuner.Tuner(fit := run.trainer()).scale_batch_size(model, **options)
        assert_same_weights(model, before)
        return size, model.batch_size, fit.global_step, len(fit.callbacks)

    theirs, ours = both(script, spy=False)
    # Lightning's first trial runs on the loader of the earlier size, and so does not fail.
    assert ours.result == ((4, 4, 0, 1) if room == 5 else theirs.result)


def test_a_fit_that_searches_first_trains_as_one_that_was_given_the_size():
    models = []
    for finders, size in (([callbacks.BatchSizeFinder()], 3), ([], 16)):
        torch.manual_seed(0)
        models.append(model := Limited(20, rows=64, size=size))
        trainer(max_epochs=2, callbacks=finders).fit(model)
    assert_same_weights(*models)


def test_a_subclass_may_search_for_a_batch_size_in_a_later_epoch():
    class Later(callbacks.BatchSizeFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.scale_batch_size(trainer, module)
                module.sizes.clear()

    (fit := trainer(max_epochs=2, callbacks=[Later()])).fit(model := Limited(20, 48, 8))
    assert (model.sizes, fit.global_step, type(fit.callbacks[0])) == ([16] * 3, 9, Later)


def test_if_no_size_fits_the_error_says_so_and_the_size_stays():
    with pytest.raises(tb.ConfigurationError, match="No batch size"):
        Tuner(trainer(max_epochs=1)).scale_batch_size(model := Limited(0))
    assert model.batch_size == 3


def test_a_subclass_may_sweep_the_rate_in_a_later_epoch():
    class Later(callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def lr_find(self, trainer, pl_module):
            super().lr_find(trainer, pl_module)
            self.rate = self.optimal_lr.suggestion()

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    finder = Later(min_lr=1e-4, num_training_steps=30)

    def set_rate(trainer, _):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].param_groups[0]["lr"] = finder.rate

    def script(run):
        by_hand = callbacks.LambdaCallback(on_train_epoch_start=set_rate)
        fit = run.trainer([by_hand if run.kind is pl.Trainer else finder], max_epochs=3)
        fit.fit(run.model(Plain), loader(shuffle=True), loader(8))

    runs = [twins.Run(kind, spy=False) for kind in (type(trainer()), pl.Trainer)]
    for run in runs:
        torch.manual_seed(0)
        with twins.quiet(run):
            script(run)
    assert finder.rate != 0.1
    twins.assert_same_weights(*runs)
    twins.assert_same_calls(*runs)
    twins.assert_close(runs[0].rows, runs[1].rows)


def test_a_sweep_before_the_fit_does_not_bring_a_validation_forward():
    seen = []
    kind = variant(on_validation_end=lambda m: seen.append(m.global_step))
    finder = callbacks.LearningRateFinder(min_lr=1e-4, num_training_steps=30)
    trainer(max_epochs=1, callbacks=finder, num_sanity_val_steps=0).fit(kind(), loader(), loader(4))
    assert seen == [6]
