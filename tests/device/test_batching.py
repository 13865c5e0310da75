"""The batching plugins on the device: their results, and that cutting waits for nothing."""

from collections import UserDict
from contextlib import ExitStack

import pytest
import torch
from torch.nn import functional as F

import trainbus as tb
from device.subject import assert_alike, recording_waits, weights_of
from plugins.batching.text import Text, Watch, data
from support import Regressor, loader
from trainbus_accumulate import Accumulate
from trainbus_batching import FastLoader, MicroBatch, Regroup

pytestmark = pytest.mark.device


class Encoding(UserDict):
    """It moves in place, as transformers' BatchEncoding does."""

    def to(self, device, non_blocking=False):
        self.data = {
            key: value.to(device, non_blocking=non_blocking) for key, value in self.items()
        }
        return self


class Quiet(Text):
    def training_step(self, batch):
        return F.cross_entropy(self(batch), batch["labels"])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))


@pytest.mark.parametrize("plugin", [lambda: Regroup(pass_cost=2), lambda: MicroBatch(2)])
def test_cut_windows_give_the_cpus_result_and_add_no_wait_after_the_check(plugin, device):
    def run(where, plugins):
        listed = [*plugins, Accumulate(2), watch := Watch()]
        trainer, model = tb.Trainer(listed, device=where, max_epochs=2), Quiet().float()
        batches, recording, waits = list(map(Encoding, data(sizes=[6] * 6))), ExitStack(), []

        trainer.on("batch_end")(lambda output: None)

        @trainer.on("step_end")
        def record_the_second_epoch():
            if trainer.progress.step == 4:  # Its first update has had a check.
                waits.append(recording.enter_context(recording_waits(device)))

        with recording:
            metrics = trainer.fit(model, batches, batches)
        predictions = trainer.predict(model, batches)
        return (weights_of(model), metrics, predictions), len(watch.shapes), len(waits[0])

    (result, passes, waits), (_, batches, usual) = run(device, [plugin()]), run(device, [])
    assert_alike(result, run("cpu", [])[0])
    assert passes > batches
    assert waits <= usual


def test_a_fast_loader_keeps_its_data_on_the_device(device):
    def run(where, plugins):
        trainer, model, seen = tb.Trainer(plugins, device=where, max_epochs=2), Regressor(), set()
        trainer.on("transfer_batch")(lambda batch: seen.add(batch[0].device.type))
        trainer.fit(model, loader(shuffle=True, generator=torch.Generator().manual_seed(0)))
        return weights_of(model), seen

    weights, seen = run(device, [FastLoader(on_device=True)])
    assert seen == {device}
    assert_alike(weights, run("cpu", [])[0])
