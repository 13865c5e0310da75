"""Each part of trainbus gives on the device what it gives on the CPU."""

import pytest
import torch
from torch import nn

import trainbus as tb
from device.subject import Measured, adamw, assert_alike, trained, weights_of
from integration.test_pairs import PLUGINS
from support import Manual, Regressor, batches, loader, mse, network, plain_loop
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_lrfind import lr_find
from trainbus_optim import WeightAverage
from trainbus_precision import Precision

pytestmark = pytest.mark.device


def test_auto_takes_the_device_and_one_that_is_not_there_is_refused(device):
    assert tb.Trainer().device == torch.device(device)
    with pytest.raises(tb.ConfigurationError, match="not available"):
        tb.Trainer(device=f"{device}:99")


@pytest.mark.filterwarnings("ignore:The (curve|loss|sweep)|This GPU only emulates")
@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_gives_the_cpus_result(name, device, tmp_path):
    if name in ("mlflow", "tensorboard", "wandb"):
        pytest.importorskip(name)

    def run(where):
        torch.compiler.reset()
        return trained(where, [PLUGINS[name](tb.load_plugin(name), tmp_path / where)])

    actual, expected = run(device), run("cpu")
    if name == "precision":  # Backends differ in which operations they run in bf16.
        assert_alike(actual[:2], expected[:2], 0.02)
    else:
        assert_alike(actual, expected)


def test_fp16_skips_the_overflows_that_the_cpu_skips(device):
    def run(where):
        plugin = Precision("fp16", init_scale=2**19)
        return trained(where, [plugin], Regressor())[0], plugin.state_dict()["scale"]

    actual = run(device)
    assert actual[1] < 2**19
    assert_alike(actual, run("cpu"), 0.01)


def test_manual_optimization_gives_the_cpus_result(device):
    assert_alike(trained(device, model=Manual()), trained("cpu", model=Manual()))


OPTIMIZERS = {
    "Adagrad": torch.optim.Adagrad,
    "AdamW": adamw,
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2),
}


@pytest.mark.parametrize("same_trainer", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_state_follows_the_model_to_the_device(name, same_trainer, device):
    def run(where):
        model = Regressor()
        optimizer = OPTIMIZERS[name](model.parameters())
        trainer = tb.Trainer(device="cpu", max_steps=2)
        trainer.fit(model, batches(2), optimizers=optimizer)
        if same_trainer:
            trainer.device, trainer.max_steps = torch.device(where), 4
            trainer.fit(model, batches(2))
        else:
            tb.Trainer(device=where, max_steps=2).fit(model, batches(2), optimizers=optimizer)
        return weights_of(model)

    assert_alike(run(device), run("cpu"), 1e-4)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["to the device", "to the CPU"])
def test_a_run_resumes_on_the_other_device(order, background, device, tmp_path):
    def run(where, folder, steps):
        saving = Checkpoint(tmp_path / folder, resume=True, background=background)
        return trained(where, [saving, WeightAverage(0.5)], max_steps=steps)

    first, second = ("cpu", device)[::order]
    run(first, "cut", 4)
    assert_alike(run(second, "cut", 6), run("cpu", "whole", 6))


def test_dropout_on_the_device_resumes_bit_for_bit(device, tmp_path):
    def run(folder, steps):
        saving = Checkpoint(tmp_path / folder, resume=True)
        return trained(device, [saving], Measured(dropout=0.3), max_steps=steps)

    run("cut", 2)
    assert_alike(run("cut", 5), run("whole", 5), 0)


def test_a_float8_buffer_is_saved_and_averaged(device, tmp_path):
    def model(value):
        made = Regressor()
        made.register_buffer("scale", torch.full((2,), value).to(torch.float8_e4m3fn))
        return made

    trained(device, [Checkpoint(tmp_path), WeightAverage(buffers=True)], model(0.5))
    load_weights(other := model(0.0), tmp_path)
    assert other.scale.float().tolist() == [0.5, 0.5]


def test_an_average_outlives_a_move_to_the_host_but_not_other_weights(device):
    model, trainer = Regressor(), tb.Trainer([WeightAverage(0.5)], device=device, max_epochs=1)
    trainer.fit(model, batches(3))
    averaged = trainer.predict(model, batches(1))
    assert_alike(trainer.predict(model.cpu(), batches(1)), averaged, 0)
    model.net.load_state_dict(network().state_dict())
    assert_alike(trainer.predict(model, batches(1))[0], network()(batches(1)[0][0]))


def test_spectral_norm_is_averaged_as_on_the_cpu(device):
    def run(where):
        nn.utils.parametrizations.spectral_norm((model := Regressor()).net[0])
        return trained(where, [WeightAverage(0.5)], model, max_epochs=1)

    assert_alike(run(device), run("cpu"))


@pytest.mark.filterwarnings("ignore:The (curve|loss|sweep)")
def test_the_finder_gives_the_cpus_curve_and_leaves_no_trace(device):
    def run(where):
        model = Measured(torch.optim.Adagrad)
        sweep = lr_find(tb.Trainer(device=where), model, batches(3), min_lr=1e-3, steps=14)
        return sweep.losses, weights_of(model)

    losses, weights = run(device)
    assert_alike(list(losses), list(run("cpu")[0]), 1e-4)
    assert_alike(weights, weights_of(network()), 0)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_the_lightning_trainer_gives_the_plain_loops_result(device, tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    from trainbus_lightning import Trainer  # noqa: PLC0415 (it needs Lightning)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            assert batch[0].device.type == self.device.type == device
            self.log("loss", loss := mse(self.net, batch), on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", mse(self.net, batch))

        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters())

    def fit(epochs, path=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = Trainer(devices=1, max_epochs=epochs, default_root_dir=tmp_path, **quiet)
        trainer.fit(model := Model(), loader(12), loader(4), ckpt_path=path)
        return model, trainer

    model, trainer = fit(2, fit(1)[1].checkpoint_callback.best_model_path)
    net = network()
    plain_loop(net, torch.optim.Adagrad(net.parameters()), loader(12), 2)
    assert_alike(weights_of(model), weights_of(net))
    expected = mse(net, next(iter(loader(4)))).item()
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(expected, rel=1e-4)
