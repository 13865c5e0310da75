"""Fits that go exactly as they do under Lightning."""

import pickle
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateMonitor,
)
from lightning.pytorch.utilities import CombinedLoader
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import trainbus_lightning
from plugins.lightning.subjects import (
    GAN,
    Autoencoder,
    Classifier,
    Plain,
    Points,
    Stream,
    halving,
    loader,
    scheduled,
    variant,
)
from plugins.lightning.twins import QUIET, assert_close, compare, trainer
from support import assert_same_weights

spying = pytest.mark.parametrize("spy", [True, False], ids=["all hooks overridden", "as written"])


def fitting(kind=Plain, train=None, callbacks=list, **flags):
    def script(run):
        data = loader(shuffle=True) if train is None else train()
        val = loader(10, seed=2) if hasattr(kind, "loss") or kind is Autoencoder else None
        run.trainer(callbacks(), **flags).fit(run.model(kind), data, val)

    return script


@spying
def test_a_classifier_with_torchmetrics_and_a_data_module(spy):
    def script(run):
        fit = run.trainer([LearningRateMonitor("step", log_momentum=True)], gradient_clip_val=0.5)
        model, data = run.model(Classifier), run.data(Points())
        fit.fit(model, data)
        views = fit.callback_metrics, fit.logged_metrics, fit.progress_bar_metrics
        found = [{name: float(value) for name, value in view.items()} for view in views]
        found += fit.validate(model, datamodule=data) + fit.test(model, datamodule=data)
        return found, fit.predict(model, datamodule=data)

    theirs, ours = compare(script, spy)
    assert_close(ours.result[0], theirs.result[0])
    torch.testing.assert_close(ours.result[1], theirs.result[1], rtol=0, atol=0)


@spying
def test_an_autoencoder_whose_validation_draws_from_the_training_stream(spy):
    _, ours = compare(fitting(Autoencoder, max_epochs=4, enable_model_summary=True), spy)
    assert ours.models[0].trainer.optimizers[0].param_groups[0]["lr"] < 0.3


@spying
@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_epochs": -1, "max_steps": 11}], ids=str)
def test_a_manual_gan(spy, limit):
    _, ours = compare(fitting(GAN, **limit), spy)
    rates = [o.param_groups[0]["lr"] for o in ours.models[0].trainer.optimizers]
    assert rates == [0.01 / 4, 0.01]


@spying
def test_lbfgs(spy):
    kind = variant(configure_optimizers=lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 3))
    compare(fitting(kind, gradient_clip_val=1.0), spy)


def test_manual_lbfgs():
    class Manual(Plain):
        def setup(self, stage):
            self.automatic_optimization = False

        def training_step(self, batch):
            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.optimizers().step(closure=closure)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, 3)

    compare(fitting(Manual))


@spying
def test_accumulation_with_a_step_scheduler(spy):
    kind = scheduled(halving, interval="step")
    compare(fitting(kind, accumulate_grad_batches=3, log_every_n_steps=1), spy)


def test_an_accumulation_schedule():
    compare(
        fitting(callbacks=lambda: [GradientAccumulationScheduler({1: 3, 2: 2})], max_epochs=3),
        spy=False,
    )


def test_a_short_last_window_is_divided_by_its_own_length():
    class Scalar(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return self.w * batch.mean()

        def configure_optimizers(self):
            return torch.optim.SGD([self.w], lr=1.0)

    trainer(max_epochs=1, accumulate_grad_batches=4).fit(model := Scalar(), DataLoader([1.0] * 5))
    assert model.w.item() == -2.0


@pytest.mark.parametrize(
    "flags",
    [
        {"max_steps": 8},
        {"max_steps": 6},
        {"max_steps": 0},
        {"max_epochs": None, "max_steps": 14, "val_check_interval": 2},
        {"max_epochs": 0},
        {"limit_train_batches": 0.5, "limit_val_batches": 1},
        {"limit_train_batches": 4, "limit_val_batches": 0.7},
        {"limit_train_batches": 0},
        {"limit_val_batches": 0},
        {"val_check_interval": 4},
        {"val_check_interval": 0.5},
        {"val_check_interval": 2, "accumulate_grad_batches": 2},
        {"val_check_interval": 8, "check_val_every_n_epoch": None, "max_epochs": 3},
        {"check_val_every_n_epoch": 2, "max_epochs": 3},
        {"num_sanity_val_steps": 0, "log_every_n_steps": 5},
        {"num_sanity_val_steps": -1},
        {"fast_dev_run": True},
        {"fast_dev_run": 2},
        {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
        {"precision": "bf16-mixed", "max_epochs": 1},
        {"precision": "bf16-true", "max_epochs": 1},
        {"precision": 64},
        {"detect_anomaly": True, "max_steps": 1},
    ],
    ids=str,
)
def test_a_flag_has_lightnings_meaning(flags):
    compare(fitting(scheduled(halving), **flags))


@pytest.mark.parametrize(
    "flags", [{}, {"val_check_interval": 4}, {"limit_train_batches": 3}], ids=str
)
def test_data_without_a_length(flags):
    compare(fitting(scheduled(halving), lambda: DataLoader(Stream(), batch_size=4), **flags))


@pytest.mark.parametrize("combine", [lambda x: x, lambda x: CombinedLoader(x, "min_size")])
def test_several_training_loaders(combine):
    kind = variant(training_step=lambda m, batch: m.loss(batch["a"]) + m.loss(batch["b"]))
    compare(
        fitting(kind, lambda: combine({"a": loader(shuffle=True), "b": loader(8, shuffle=True)}))
    )


@pytest.mark.parametrize("every", [1, 2])
def test_reloading_the_loaders(every):
    class Growing(Points):
        def train_dataloader(self):
            return loader(8 + 4 * self.trainer.current_epoch, shuffle=True)

    def script(run):
        fit = run.trainer(reload_dataloaders_every_n_epochs=every, max_epochs=3)
        fit.fit(run.model(Plain), run.data(Growing()))

    compare(script)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)


@pytest.mark.parametrize(
    "form",
    [
        lambda o: [o],
        lambda o: {"optimizer": o},
        lambda o: ([o], []),
        lambda o: ([o], halving(o)),
        lambda o: [[o], [halving(o), lr_scheduler.ExponentialLR(o, 0.9)]],
        lambda o: ({"optimizer": o, "lr_scheduler": halving(o)},),
        lambda o: ([o], [{"scheduler": halving(o), "frequency": 2, "name": "half"}]),
        lambda o: ([o], [{"scheduler": halving(o), "interval": "step", "frequency": 4}]),
        lambda o: ([o], [{"scheduler": plateau(o), "monitor": "val_loss"}]),
        lambda o: ([o], [{"scheduler": plateau(o), "monitor": "loss", "interval": "step"}]),
    ],
)
def test_each_form_of_configure_optimizers(form):
    kind = variant(configure_optimizers=lambda m: form(Plain.configure_optimizers(m)))
    compare(
        fitting(
            kind, max_epochs=3, limit_train_batches=5, callbacks=lambda: [LearningRateMonitor()]
        )
    )


def test_a_module_without_an_optimizer_runs_its_steps():
    model = variant(configure_optimizers=lambda _: None)()
    with pytest.warns(UserWarning, match="the model will not change"):
        (fit := trainer(max_epochs=1, limit_val_batches=0)).fit(model, loader())
    assert fit.global_step == 6


def test_a_scheduler_of_the_users_own():
    class Decay:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, epoch):
            self.optimizer.param_groups[0]["lr"] = 0.1 / (2 + epoch)

        state_dict = load_state_dict = dict

    own = variant(scheduled(Decay), lr_scheduler_step=lambda m, s, _: s.step(m.current_epoch))
    compare(fitting(own))


def test_hooks_that_take_over_an_update_under_other_argument_names():
    class Own(Plain):
        def optimizer_step(self, e, i, opt, run):
            run()
            for parameter in self.parameters():
                parameter.grad *= 3  # which must come before the clipping
            if i % 2:
                opt.step()
            opt.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)

        def optimizer_zero_grad(self, e, i, opt):
            if i % 2 == 0:
                opt.zero_grad(set_to_none=False)

        def backward(self, value):
            (value * 2).backward()

        def on_before_optimizer_step(self, opt):
            self.log_dict(pl.utilities.grad_norm(self.net[0], 2))

    compare(fitting(Own, gradient_clip_val=0.5))


@spying
@pytest.mark.filterwarnings("ignore:`training_step` returned None")
def test_a_step_that_returns_none_still_counts(spy):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 1 else Plain.training_step(self, batch, batch_idx)

    compare(fitting(variant(scheduled(halving, interval="step"), training_step=training_step)), spy)


@pytest.mark.filterwarnings("ignore:`training_step` returned None")
def test_a_batch_that_is_none_is_passed_over():
    def holed():
        return DataLoader([None if at == 2 else b for at, b in enumerate(loader())], None)

    compare(fitting(Plain, holed))


@spying
def test_minus_one_from_on_train_batch_start_ends_the_epoch(spy):
    ends = variant(scheduled(halving), on_train_batch_start=lambda m, b, i: -1 if i == 3 else None)
    compare(fitting(ends), spy)


@pytest.mark.parametrize(
    ("hook", "flags"),
    [
        ("on_train_batch_end", {}),
        ("on_train_batch_end", {"min_steps": 9}),
        ("on_train_batch_end", {"min_epochs": 2}),
        ("on_train_epoch_end", {"max_epochs": -1}),
        ("on_validation_end", {"val_check_interval": 2}),
        ("on_train_epoch_start", {}),
    ],
)
def test_should_stop(hook, flags):
    def stop(trainer, *_):
        trainer.should_stop |= trainer.global_step >= 2

    def callbacks():
        return [pl.callbacks.LambdaCallback(**{hook: stop})]

    compare(fitting(scheduled(halving), callbacks=callbacks, **{"max_epochs": 4} | flags))


@pytest.mark.parametrize("monitor", ["val_loss", "norm", "double"])
def test_early_stopping(monitor):
    def callbacks():
        return [EarlyStopping(monitor, min_delta=10.0, patience=1)]

    _, ours = compare(fitting(Classifier, callbacks=callbacks, max_epochs=5))
    assert ours.models[0].current_epoch == 2


def test_a_second_fit_carries_on_with_new_optimizers():
    def script(run):
        fit, model = run.trainer(max_epochs=1), run.model(Plain)
        for limit in (1, 1, 3):
            fit.fit_loop.max_epochs = limit
            fit.fit(model, loader(shuffle=True), loader(8))

    compare(script)


@pytest.mark.filterwarnings("ignore:Dropout is off in `Plain`")
def test_modes_are_left_as_the_module_sets_them():
    class Sampling(Plain):
        def on_validation_model_eval(self):
            self.net[2].train()

        def on_validation_model_train(self):
            self.net[0].train()

    def script(run):
        for model in (run.model(Plain).eval(), run.model(Sampling)):
            run.trainer().fit(model, loader(8), loader(8))
        return [module.training for model in run.models for module in model.modules()]

    theirs, ours = compare(script, spy=False)
    assert ours.result == theirs.result


def test_lightnings_finetuning_and_averaging_callbacks():
    class Thaw(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, model):
            self.freeze(model.net[0])

        def finetune_function(self, model, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(model.net[0], optimizer)

    head = variant(configure_optimizers=lambda m: torch.optim.Adam(m.net[3].parameters(), 0.1))
    compare(fitting(head, callbacks=lambda: [Thaw()]))
    compare(fitting(callbacks=lambda: [pl.callbacks.WeightAveraging()]), spy=False)


def test_callbacks_from_the_module_replace_those_of_their_class():
    kind = variant(configure_callbacks=lambda _: EarlyStopping("val_loss", 10.0, patience=1))
    _, ours = compare(fitting(kind, callbacks=lambda: [EarlyStopping("absent")], max_epochs=5))
    assert ours.models[0].current_epoch == 2


def test_an_exception_reaches_on_exception_and_the_trainer_runs_again():
    def script(run):
        fit = run.trainer()
        with pytest.raises(ZeroDivisionError):
            fit.fit(run.model(variant(on_after_backward=lambda _: 1 / 0)), loader(), loader(8))
        assert fit.interrupted
        return fit.test(run.model(Plain), loader(8))

    theirs, ours = compare(script)
    assert_close(ours.result, theirs.result)


def test_the_trainers_attributes():
    names = """max_epochs max_steps global_step current_epoch estimated_stepping_batches
        is_last_batch num_training_batches num_val_batches num_sanity_val_batches val_check_batch
        is_global_zero global_rank local_rank node_rank world_size num_nodes num_devices device_ids
        precision training validating sanity_checking evaluating testing predicting should_stop
        accumulate_grad_batches gradient_clip_val fast_dev_run enable_validation ckpt_path"""

    def script(run):
        seen = []

        def look(fit, model, *_):
            loop = fit.fit_loop
            seen.append({name: getattr(fit, name) for name in names.split()})
            seen.append((loop.batch_idx, loop.total_batch_idx, fit.state.fn, model.device))
            seen.append((len(fit.train_dataloader), len(fit.val_dataloaders)))
            assert fit.datamodule is data
            assert fit.lightning_module is model
            assert model.logger is fit.loggers[0]

        looker = pl.callbacks.LambdaCallback(on_train_batch_end=look, on_train_epoch_end=look)
        data = Points()
        run.trainer([looker], accumulate_grad_batches=2).fit(run.model(Plain), data)
        return seen

    theirs, ours = compare(script)
    assert ours.result == theirs.result


def test_a_limit_can_be_lowered_or_raised_during_a_fit():
    def setting(limit):
        def on_train_epoch_end(self):
            self.trainer.fit_loop.max_epochs = limit

        return variant(on_train_epoch_end=on_train_epoch_end)

    _, ours = compare(fitting(setting(2), max_epochs=5))
    assert ours.models[0].current_epoch == 2
    _, ours = compare(fitting(setting(3), max_epochs=1))
    assert ours.models[0].current_epoch == 3
    late = variant(on_train_epoch_end=raise_max_steps)
    with pytest.raises(ValueError, match="Raising `max_steps`"):
        trainer(max_steps=6).fit(late(), loader())


def raise_max_steps(model):
    model.trainer.fit_loop.epoch_loop.max_steps += 1


def test_sigterm_ends_the_fit_after_the_update_and_reaches_on_exception():
    def on_after_backward(self):
        assert callable(signal.getsignal(signal.SIGTERM))  # or the signal would end the tests
        signal.raise_signal(signal.SIGTERM)

    saver = pl.callbacks.ModelCheckpoint("saved", save_on_exception=True)
    fit = trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True)
    with pytest.raises(SystemExit, match="143"):
        fit.fit(variant(on_after_backward=on_after_backward)(), loader())
    assert torch.load("saved/epoch=0-step=1.ckpt")["global_step"] == 1
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, at a graph break
def test_a_compiled_module_trains_as_the_original_does():
    models = []
    for prepare in (lambda model: model, lambda model: torch.compile(model, backend="eager")):
        torch.manual_seed(0)
        models.append(Plain())
        (fit := trainer(max_steps=3)).fit(prepare(models[-1]), loader())
        assert fit.callback_metrics.keys() == {"loss", "loss_step", "loss_epoch"}
    assert_same_weights(*models)


def test_validation_that_falls_inside_a_window_waits_for_its_end():
    seen = []
    kind = variant(on_validation_end=lambda m: seen.append(m.trainer.fit_loop.batch_idx))
    flags = {"val_check_interval": 3, "accumulate_grad_batches": 2, "num_sanity_val_steps": 0}
    trainer(max_epochs=1, **flags).fit(kind(), loader(), loader(4))
    assert seen == [3, 5]


def test_a_data_module_can_be_pickled_during_a_fit_as_spawned_workers_need():
    seen = []

    def send(fit, _):
        sent = pickle.loads(pickle.dumps(fit.datamodule)).trainer
        seen.append((sent.current_epoch, sent.global_step, sent.training, sent.world_size))

    sender = pl.callbacks.LambdaCallback(on_train_epoch_start=send)
    trainer(max_epochs=2, callbacks=sender).fit(Plain(), Points())
    assert seen == [(0, 0, True, 1), (1, 6, True, 1)]


def test_a_subclass_that_overrides_enable_validation_steers_the_loop():
    def script(run):
        class Unvalidated(run.kind):
            @property
            def enable_validation(self):
                return False

        run.kind = Unvalidated
        fitting()(run)

    _, usual = compare(fitting())
    _, overridden = compare(script)
    assert "module.validation_step" in {call[0] for call in usual.calls}
    assert "module.validation_step" not in {call[0] for call in overridden.calls}


@pytest.mark.parametrize(("rank", "calls"), [(0, 1), (1, 0)])
def test_a_subclass_that_overrides_local_rank_decides_who_prepares_data(rank, calls):
    class Placed(trainbus_lightning.Trainer):
        local_rank = property(lambda _: rank)

    model, prepared = Plain(), []
    model.prepare_data = lambda: prepared.append(True)
    Placed(max_steps=1, **QUIET).fit(model, loader())
    assert len(prepared) == calls
