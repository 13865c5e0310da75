"""The model that these tests train, and how they count waits."""

import contextlib
import warnings

import torch
import torchmetrics
from torch.nn import functional as F

import trainbus as tb
from support import Regressor, batches


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.05, eps=0.1)


class Measured(Regressor):
    def __init__(self, configure=adamw, dropout=0.0):
        super().__init__(configure, dropout)
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch):
        output = self(batch)
        self.error(output.detach(), batch[1])
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.log("loss", loss := F.mse_loss(output, batch[1]), on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self(batch), batch[1]))


def trained(device, plugins=(), model=None, **limits):
    """Return the weights, the metrics and the predictions after a fit."""
    model = model or Measured()
    trainer = tb.Trainer(plugins, device=device, **(limits or {"max_epochs": 2}))
    metrics = trainer.fit(model, batches(3), batches(1))
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    return weights_of(model), metrics, trainer.predict(model, batches(1))


def weights_of(model):
    return [parameter.detach().cpu() for parameter in model.parameters()]


def assert_alike(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def recording_waits(device):
    """Yield a list that gains each place where the host waits for the device."""
    if device == "sim":
        import simulator  # noqa: PLC0415 (importing it changes the process)

        with simulator.recording() as waits:
            yield waits
        return
    waits = []

    def note(message, _category, filename, lineno, *_):
        if "called a synchronizing CUDA operation" in str(message):
            waits.append(f"{filename}:{lineno}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


def waits_in_fit(trainer, model, data):
    """Return the waits of a fit that starts with its model on the device."""
    model.to(trainer.device)
    with recording_waits(trainer.device.type) as waits:
        trainer.fit(model, data)
    return waits
