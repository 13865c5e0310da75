"""The huggingface plugin counts and logs without waiting for the device."""

import pytest
import torch

import trainbus as tb
from device.subject import assert_alike, recording_waits, weights_of
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights

pytestmark = pytest.mark.device
pytest.importorskip("peft")


def test_it_adds_no_wait_for_a_batch_and_gives_the_cpus_weights(device, tmp_path):
    from plugins.huggingface import tiny  # noqa: PLC0415 (it needs transformers)

    model, data = tiny.build("lora").to(device), tiny.batches("lora", 2)
    saving = Checkpoint(tmp_path, frozen=False)
    trainer = tb.Trainer(["huggingface", Accumulate(3), saving], device=device, max_epochs=1)
    with recording_waits(device) as waits:
        trainer.fit(model, data, data, optimizers=tiny.sgd(model))
    assert not [wait for wait in waits if "trainbus_huggingface" in wait or "torchmetrics" in wait]
    assert_alike(weights_of(model), weights_of(tiny.plain_loop("lora", 6)[0]))
    load_weights(on_cpu := tiny.build("lora"), tmp_path)  # The fingerprints are the same there.
    assert all(map(torch.equal, weights_of(on_cpu), weights_of(model)))
