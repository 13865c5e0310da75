"""What is not supported is an error that names it."""

import inspect
import operator

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import DataLoader

import trainbus as tb
from plugins.lightning.subjects import GAN, Plain, Points, Stream, loader, scheduled, variant
from plugins.lightning.twins import trainer
from trainbus_lightning import Trainer, Tuner


def test_every_flag_of_lightning_is_taken_at_its_default():
    defaults = {n: p.default for n, p in inspect.signature(pl.Trainer).parameters.items()}
    theirs, ours = pl.Trainer(**defaults), Trainer(**defaults)
    for name in defaults.keys() & vars(ours).keys() - {"callbacks", "profiler"}:
        assert getattr(ours, name) == getattr(theirs, name), name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"overfit_batches": 2}, "overfit_batches=2 is not supported"),
        ({"profiler": "simple"}, "profiler='simple' is not supported"),
        ({"barebones": True}, "barebones"),
        ({"gpus": 1}, "`gpus`"),
        ({"strategy": "fsdp"}, "strategy='fsdp'"),
        ({"strategy": "ddp_spawn"}, "ddp_spawn"),
        ({"strategy": pl.strategies.DDPStrategy(ddp_comm_hook=print)}, "ddp_comm_hook"),
        ({"accelerator": "tpu"}, "accelerator='tpu'"),
        ({"accelerator": "gpu"}, "not available"),
        ({"devices": 0}, "devices=0"),
        ({"devices": [0, 1]}, "devices="),
        ({"precision": "transformer-engine"}, "precision="),
        ({"precision": "bf16", "plugins": [tb.load_plugin("precision")("bf16")]}, "and so does"),
        ({"max_epochs": -2}, "max_epochs"),
        ({"max_steps": 1.5}, "max_steps"),
        ({"fast_dev_run": -1}, "fast_dev_run"),
        ({"accumulate_grad_batches": {0: 2}}, "accumulate_grad_batches"),
        ({"limit_val_batches": 1.5}, "limit_val_batches"),
        ({"val_check_interval": "00:00:01:00"}, "val_check_interval"),
        ({"val_check_interval": 0.5, "check_val_every_n_epoch": None}, "whole number"),
        ({"gradient_clip_val": "1"}, "gradient_clip_val"),
        ({"gradient_clip_algorithm": "max"}, "gradient_clip_algorithm"),
        ({"callbacks": [object()]}, "goes in `plugins=`"),
        ({"callbacks": [pl.callbacks.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
        ({"callbacks": [ModelCheckpoint()]}, "enable_checkpointing=False"),
        ({"callbacks": [pl.callbacks.EarlyStopping("a") for _ in "12"]}, "state_key"),
        ({"logger": "csv"}, "no Lightning logger"),
        ({"plugins": [pl.plugins.TorchCheckpointIO()]}, "TorchCheckpointIO"),
        ({"plugins": ["zero"]}, "The plugin 'zero' is not supported"),
        ({"plugins": ["absent"]}, "absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flag_is_refused_when_the_trainer_is_built(flags, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        trainer(**flags)


def logging(*arguments, **options):
    return variant(on_train_batch_start=lambda m, *_: m.log("a", *arguments, **options))


def two_optimizers(model):
    return [Plain.configure_optimizers(model) for _ in "12"]


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        (torch.nn.Identity, {}, "needs a LightningModule"),
        (pl.LightningModule, {}, "no `training_step`"),
        (variant(training_epoch_end=print), {}, "`training_epoch_end`"),
        (variant(configure_sharded_model=print), {}, "`configure_sharded_model`"),
        (variant(training_step=lambda _, dataloader_iter: 0), {}, "`dataloader_iter`"),
        (variant(training_step=lambda _, b, i, optimizer_idx: 0), {}, "`optimizer_idx`"),
        (variant(validation_step=lambda _, b, i, dataloader_idx: 0), {}, "there is one loader"),
        (variant(configure_optimizers=two_optimizers), {}, "automatic_optimization = False"),
        (variant(configure_optimizers=lambda _: "adam"), {}, "returned 'adam'"),
        (scheduled(torch.optim.lr_scheduler.ReduceLROnPlateau), {}, "needs a metric"),
        (scheduled(torch.optim.lr_scheduler.ConstantLR, interval="batch"), {}, "'batch'"),
        (GAN, {"accumulate_grad_batches": 2}, "accumulate_grad_batches=2 needs automatic"),
        (GAN, {"gradient_clip_val": 1}, "gradient_clip_val=1 needs automatic"),
        (Plain, {"val_check_interval": 7}, "an epoch has 6 batches"),
        (Plain, {"limit_train_batches": 0.1}, "only 6 batches"),
        (logging(1.0, enable_graph=True), {}, "enable_graph"),
        (logging(1.0, reduce_fx=torch.median), {}, "reduce_fx"),
        (logging(1.0, on_step=False, on_epoch=False), {}, "would be dropped"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fit_is_refused_before_its_first_update(kind, flags, message):
    with pytest.raises(tb.ConfigurationError, match=message):
        (fit := trainer(max_epochs=1, **flags)).fit(kind(), Points())
    assert fit.global_step == 0


def test_the_accumulation_schedulers_own_errors():
    schedule = {"callbacks": GradientAccumulationScheduler({0: 2}), "max_epochs": 1}
    with pytest.raises(RuntimeError, match="manual optimization"):
        trainer(**schedule).fit(GAN(), loader())
    with pytest.raises(ValueError, match="accumulate_grad_batches"):
        trainer(accumulate_grad_batches=2, **schedule).fit(Plain(), loader())


def test_data_that_is_missing_or_wrong():
    stream = DataLoader(Stream())
    two = variant(test_step=lambda _, batch, batch_idx: 0)
    faults = {
        "define `test_dataloader`": lambda: trainer().test(Plain()),
        "both loaders and": lambda: trainer().test(Plain(), loader(), datamodule=Points()),
        "no iterable": lambda: trainer().test(Plain(), 3),
        "has no length": lambda: trainer(limit_test_batches=0.5).test(Plain(), stream),
        "there are 2 loaders": lambda: trainer().test(two(), [loader(), loader()]),
    }
    for message, fault in faults.items():
        with pytest.raises(tb.ConfigurationError, match=message):
            fault()


def test_a_monitor_of_a_scheduler_must_be_logged_unless_it_is_not_strict():
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
    with pytest.raises(tb.ConfigurationError, match=r"monitors 'typo'.*val_loss"):
        trainer(max_epochs=1).fit(scheduled(plateau, monitor="typo")(), Points())
    with pytest.warns(RuntimeWarning, match="not stepped"):
        trainer(max_epochs=1).fit(scheduled(plateau, monitor="typo", strict=False)(), Points())


def test_what_lightning_cannot_log_is_refused_after_a_good_value_too():
    def training_step(self, batch, batch_idx):
        self.log("a", torch.ones(1 + batch_idx))
        return self.loss(batch)

    with pytest.raises(ValueError, match="single element"):
        trainer(max_epochs=1).fit(variant(training_step=training_step)(), loader())


@pytest.mark.parametrize(
    "path",
    ["scaler", "test_loop", "strategy.launcher", "fit_loop.epoch_progress", "precision_plugin.foo"],
)
def test_an_attribute_that_is_missing_is_named(path):
    with pytest.raises(AttributeError, match=f"`trainer.{path}` is not supported"):
        operator.attrgetter(path)(trainer())


def test_an_assignment_that_would_have_no_effect_is_refused():
    with pytest.raises(AttributeError, match="global_step"):
        trainer().fit_loop.epoch_loop.global_step = 3
    with pytest.raises(AttributeError, match="optimizers"):
        trainer().strategy.optimizers = []


def test_what_would_be_passed_over_gets_a_warning():
    with pytest.warns(UserWarning, match="`on_epoch_end` of Variant"):
        trainer(max_steps=1).fit(variant(on_epoch_end=print)(), loader())
    with pytest.warns(UserWarning, match="no `validation_step`"):
        trainer(max_steps=1).fit(GAN(), Points())
    with pytest.warns(UserWarning, match="bf16-mixed"):
        assert trainer(precision=16).precision == "bf16-mixed"


def test_the_batch_size_finder_is_refused():
    with pytest.raises(tb.ConfigurationError, match="scale_batch_size"):
        Tuner(trainer()).scale_batch_size(Plain())
    with pytest.raises(tb.ConfigurationError, match="BatchSizeFinder"):
        pl.tuner.Tuner(trainer()).scale_batch_size(Plain(), Points())
