"""When a value is read from the device. On the host, reading one is cheaper than keeping it."""

import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

import trainbus as tb
from support import Regressor, batches, mse
from trainbus_accumulate import Accumulate
from trainbus_optim import ClipGradients

pytestmark = pytest.mark.device


@pytest.fixture(autouse=True)
def _still_clock(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)


class Logging(Regressor):
    def training_step(self, batch):
        loss = mse(self.net, batch)
        for number in range(10):
            self.log(f"value{number}", loss * number, on_step=True, on_epoch=True, prog_bar=True)
        return loss


class Reads(TorchFunctionMode):
    """Notes the step of each read, and how many copies are alive at most."""

    NAMES = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "data_ptr"}
    NAMES |= {"__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__"}

    def __init__(self, trainer):
        super().__init__()
        self.trainer, self.steps = trainer, []
        self.copies, self.most_copies = weakref.WeakValueDictionary(), 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function.__name__ in self.NAMES and not arguments[0].is_cpu:
            self.steps.append(self.trainer.progress.step)
        if function.__name__ in ("clone", "detach", "stack"):
            self.copies[id(result)] = result
            self.most_copies = max(self.most_copies, len(self.copies))
        return result


@pytest.mark.parametrize("plugins", [[], [Accumulate(2), ClipGradients(norm=1)]])
def test_between_reports_no_step_reads_a_tensors_value(device, plugins):
    trainer, counts = tb.Trainer(plugins, max_epochs=1, device=device), []
    with Reads(trainer) as reads:
        trainer.on("batch_start")(lambda: counts.append(len(reads.steps)))
        trainer.fit(Logging(), batches(40))
    assert counts[2] == counts[-1] < len(reads.steps)


def test_values_are_read_in_bulk_and_buffers_stay_small(device):
    trainer = tb.Trainer(max_epochs=1, device=device)
    with Reads(trainer) as reads:
        trainer.fit(Logging(), batches(1) * 300)
    assert 6 <= len(set(reads.steps)) <= 14
    assert reads.most_copies <= 110


def test_the_check_of_the_loss_reads_no_tensor_on_an_ordinary_step(device):
    trainer, data = tb.Trainer(max_steps=120, device=device), batches(1) * 200
    with Reads(trainer) as reads:
        trainer.fit(Regressor(), data)
    assert sorted(set(reads.steps)) == [50, 100, 120]


@pytest.mark.parametrize("on_step", [False, True])
def test_a_vector_is_logged_with_no_read_of_its_own(device, on_step):
    trainer, counts = tb.Trainer(max_epochs=1, device=device), []

    @trainer.on("batch_end")
    def log(batch_idx):
        counts.append(len(reads.steps))
        vector = torch.arange(3.0, device=device) + batch_idx
        trainer.log("v", vector, on_step=on_step, on_epoch=True, batch_size=1)
        vector.zero_()

    with Reads(trainer) as reads:
        metrics = trainer.fit(Regressor(), batches(40))
    assert counts[2] == counts[-1]
    assert [metrics[f"v/{at}" + "_epoch" * on_step] for at in range(3)] == [19.5, 20.5, 21.5]
