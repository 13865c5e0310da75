"""What is not supported is an error that names it."""

import inspect
import operator
import pickle

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.plugins import environments
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader

import trainbus as tb
from plugins.lightning.subjects import GAN, Plain, Points, Stream, loader, scheduled, variant
from plugins.lightning.twins import QUIET, trainer
from trainbus_lightning import Trainer


def mine(base, **methods):
    """Return an object of a user's own class, with a method that is named like a trainbus hook."""
    return type("Mine", (base,), {"teardown": lambda *_, **__: None, **methods})()


def test_every_flag_of_lightning_is_taken_at_its_default():
    defaults = {n: p.default for n, p in inspect.signature(pl.Trainer).parameters.items()}
    theirs, ours = pl.Trainer(**defaults), Trainer(**defaults)
    for name in defaults.keys() & vars(ours).keys() - {"callbacks", "profiler"}:
        assert getattr(ours, name) == getattr(theirs, name), name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"overfit_batches": 2.5}, "overfit_batches=2.5"),
        ({"profiler": "xla"}, "profiler='xla'"),
        ({"barebones": True, "log_every_n_steps": 5}, "log_every_n_steps=5"),
        ({"model_registry": "mine"}, "model_registry"),
        ({"gpus": 1}, "`gpus`"),
        ({"strategy": "fsdp_cpu_offload"}, "strategy='fsdp_cpu_offload'"),
        ({"strategy": pl.strategies.FSDPStrategy(cpu_offload=True)}, "cpu_offload"),
        ({"strategy": pl.strategies.FSDPStrategy(auto_wrap_policy=print)}, "auto_wrap_policy"),
        ({"strategy": pl.strategies.FSDPStrategy(state_dict_type="sharded")}, "state_dict_type"),
        ({"strategy": pl.strategies.DDPStrategy(process_group_backend="mpi")}, "_backend"),
        ({"strategy": "fsdp", "sync_batchnorm": True}, "`sync_batchnorm` under"),
        ({"strategy": "deepspeed", "precision": "bf16-true"}, "'bf16-true' under DeepSpeed"),
        ({"strategy": "deepspeed", "gradient_clip_algorithm": "value"}, "under DeepSpeed"),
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
        ({"val_check_interval": "01:00"}, "val_check_interval"),
        ({"val_check_interval": 0.5, "check_val_every_n_epoch": None}, "whole number"),
        ({"gradient_clip_val": "1"}, "gradient_clip_val"),
        ({"gradient_clip_algorithm": "max"}, "gradient_clip_algorithm"),
        ({"callbacks": [object()]}, "goes in `plugins=`"),
        (
            {
                "callbacks": [pl.callbacks.TQDMProgressBar() for _ in "12"],
                "enable_progress_bar": True,
            },
            "2 progress bars",
        ),
        ({"callbacks": [ModelCheckpoint()]}, "enable_checkpointing=False"),
        ({"callbacks": [pl.callbacks.EarlyStopping("a") for _ in "12"]}, "state_key"),
        ({"logger": "csv"}, "no Lightning logger"),
        ({"plugins": [pl.plugins.TorchCheckpointIO() for _ in "12"]}, "the same job"),
        ({"plugins": [pl.plugins.TorchCheckpointIO]}, "The plugin TorchCheckpointIO"),
        ({"plugins": [mine(environments.LightningEnvironment)]}, "The plugin Mine"),
        ({"plugins": [mine(pl.plugins.Precision)]}, "The plugin Mine"),
        ({"plugins": [mine(pl.plugins.TorchSyncBatchNorm)]}, "The plugin Mine"),
        ({"plugins": [mine(pl.Callback)]}, "The plugin Mine"),
        ({"plugins": [mine(object, save_checkpoint=print)]}, "The plugin Mine"),
        (
            {
                "strategy": pl.strategies.DDPStrategy(
                    cluster_environment=mine(environments.LightningEnvironment)
                )
            },
            "Mine",
        ),
        ({"plugins": [pl.plugins.DoublePrecision()], "precision": 32}, "contradicts"),
        ({"plugins": ["zero"]}, "The plugin 'zero' in `plugins=` is not supported"),
        ({"plugins": ["absent"]}, "absent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flag_is_refused_when_the_trainer_is_built(flags, message):
    with pytest.raises(tb.ConfigurationError, match=message) as raised:
        trainer(**flags)
    assert isinstance(raised.value, MisconfigurationException)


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
        (variant(training_step=lambda _, batch: "loss"), {}, "returned a str"),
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
    with pytest.raises(tb.ConfigurationError, match=message) as raised:
        (fit := trainer(max_epochs=1, **flags)).fit(kind(), Points())
    assert fit.global_step == 0
    sent = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(raised.value, MisconfigurationException)
    assert (type(sent), sent.args) == (type(raised.value), raised.value.args)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (logging(1.0, on_step=False, on_epoch=False), MisconfigurationException),
        (torch.nn.Identity, TypeError),
        (variant(training_epoch_end=print), NotImplementedError),
        (variant(configure_optimizers=two_optimizers), RuntimeError),
    ],
)
def test_a_handler_that_catches_lightnings_error_catches_ours(kind, expected):
    for each in (pl.Trainer, Trainer):
        with pytest.raises(expected):
            each(max_epochs=1, **QUIET).fit(kind(), loader())


def test_a_subclass_that_replaces_a_part_of_lightnings_loop_is_refused():
    with pytest.raises(tb.ConfigurationError, match="`_run_stage` of Own"):
        type("Own", (Trainer,), {"_run_stage": print})()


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
    ["_signal_connector", "test_loop.run", "strategy.setup", "precision_plugin.foo"],
)
def test_an_attribute_that_is_missing_is_named(path):
    with pytest.raises(AttributeError, match=f"`trainer.{path}` is not supported"):
        operator.attrgetter(path)(trainer())


def test_an_assignment_that_would_have_no_effect_is_refused():
    with pytest.raises(AttributeError, match="global_step"):
        trainer().fit_loop.epoch_loop.global_step = 3
    with pytest.raises(AttributeError, match="training_step"):
        trainer().strategy.training_step = print
    with pytest.raises(AttributeError, match="fit_loop"):
        trainer().fit_loop = object()


def test_what_would_be_passed_over_gets_a_warning():
    with pytest.warns(UserWarning, match="`on_epoch_end` of Variant"):
        trainer(max_steps=1).fit(variant(on_epoch_end=print)(), loader())
    with pytest.warns(UserWarning, match="no `validation_step`"):
        trainer(max_steps=1).fit(GAN(), Points())
    with pytest.warns(UserWarning, match="bf16-mixed"):
        assert trainer(precision=16).precision == "bf16-mixed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.strategy.setup_optimizers(t), "in the middle of an epoch"),
        (lambda t: setattr(t.fit_loop.epoch_progress.current, "completed", 5), "while it runs"),
        (lambda t: setattr(t.fit_loop, "_skip_backward", True), "outside StochasticWeight"),
        (lambda t: setattr(t.fit_loop, "max_batches", 2), "Lowering"),
        (lambda t: t.callbacks[0].lr_find(t, t.lightning_module), "`lr_find` in the middle"),
    ],
)
def test_a_change_that_the_running_loop_could_not_follow_is_refused(change, message):
    finder = mine(pl.callbacks.LearningRateFinder, on_fit_start=lambda *_: None)
    kind = variant(on_train_batch_end=lambda m, *_: change(m.trainer))
    with pytest.raises(tb.ConfigurationError, match=message):
        trainer(max_epochs=1, callbacks=[finder]).fit(kind(), loader())
