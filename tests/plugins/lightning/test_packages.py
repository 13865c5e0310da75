"""Lightning's two import names, and its absence."""

import sys

import pytest
import pytorch_lightning as legacy
import torch

import trainbus as tb
from plugins.lightning.subjects import Plain, loader
from plugins.lightning.twins import QUIET
from support import assert_same_weights, run_python
from trainbus_lightning import Trainer


class Legacy(legacy.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Plain().net

    forward, loss = Plain.forward, Plain.loss
    training_step, validation_step = Plain.training_step, Plain.validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore::UserWarning:pytorch_lightning")
def test_a_module_of_pytorch_lightning_trains_as_under_its_own_trainer():
    def fit(kind):
        torch.manual_seed(0)
        fit = kind(max_epochs=2, enable_progress_bar=False, gradient_clip_val=0.1)
        fit.fit(model := Legacy(), loader(shuffle=True), loader(8))
        return model

    theirs, ours = fit(legacy.Trainer), fit(Trainer)
    assert_same_weights(ours, theirs)
    assert isinstance(ours.logger, legacy.loggers.TensorBoardLogger)
    saver = ours.trainer.checkpoint_callback
    assert isinstance(saver, legacy.callbacks.ModelCheckpoint)
    assert_same_weights(Legacy.load_from_checkpoint(saver.best_model_path), theirs)


def test_pytorch_lightning_alone_is_enough(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    assert isinstance(Trainer().logger, legacy.loggers.TensorBoardLogger)


def test_without_lightning_the_error_names_the_extra(monkeypatch):
    for name in ("lightning.pytorch", "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(tb.ConfigurationError, match="`lightning` extra"):
        Trainer(**QUIET)


def test_loading_the_plugin_imports_no_lightning():
    code = (
        "import sys, trainbus; trainbus.load_plugin('lightning');"
        "print([m for m in sys.modules if m.startswith(('lightning', 'pytorch_lightning'))])"
    )
    assert run_python("-c", code).stdout.strip() == "[]"
