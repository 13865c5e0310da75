"""The huggingface plugin counts and logs without waiting for the device."""

import pytest
import torch

import trainbus as tb
from device.subject import assert_alike, recording_waits, weights_of
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint, load_weights
from trainbus_precision import Precision

pytestmark = pytest.mark.device
pytest.importorskip("peft")


def own(waits):
    parts = ("trainbus_huggingface", "trainbus_batching", "host_copies", "steady", "torchmetrics")
    parts += ("_device_weights",)
    return [wait for wait in waits if any(part in wait for part in parts)]


def test_it_adds_no_wait_for_a_batch_and_gives_the_cpus_weights(device, tmp_path):
    from plugins.huggingface import tiny  # noqa: PLC0415 (it needs transformers)

    def run(repeats):
        model, data = tiny.build("lora").to(device), tiny.batches("lora", 2) * repeats
        model.config.use_cache = False  # The simulator cannot make one in the head's check.
        saving = Checkpoint(tmp_path / str(repeats), frozen=False)
        trainer = tb.Trainer(["huggingface", Accumulate(3), saving], device=device, max_epochs=1)
        with recording_waits(device) as waits:
            trainer.fit(model, data, data, optimizers=tiny.sgd(model))
        return model, [wait for wait in own(waits) if "_origin.py" not in wait]  # It marks weights.

    model, waits = run(1)
    assert waits  # These are from the check of the labelled head.
    assert run(3)[1] == waits
    assert_alike(weights_of(model), weights_of(tiny.plain_loop("lora", 6)[0]))
    load_weights(on_cpu := tiny.build("lora"), tmp_path / "1")  # Its fingerprints are the same.
    assert all(map(torch.equal, weights_of(on_cpu), weights_of(model)))


@pytest.mark.parametrize("precision", [[], ["bf16"]], ids=["float32", "bf16"])
def test_shared_prefixes_wait_only_in_their_checks(device, precision):
    from plugins.batching import tries  # noqa: PLC0415 (it needs transformers)

    start = tries.model_of(head_dim=16, initializer_range=0.05)
    data, counts = tries.batches_of(tries.rows_of(36, 1, 100), 3), []

    class Count:
        def step_end(self):
            counts.append(len(own(waits)))

    plugins = ["huggingface", "share-prefixes", Accumulate(2), Count(), *map(Precision, precision)]
    with recording_waits(device) as waits:
        found, sizes = tries.fit(start, data, plugins, None, device=device)
    assert own(waits)[counts[1] :] == []
    assert sum(sizes[-2:]) < 0.7 * sum(batch["input_ids"].numel() for batch in data[-2:])
    assert tries.gap(found, tries.plain(start, data, 2), start) < (0.05 if precision else 5e-3)


def test_a_row_may_add_a_single_token_to_a_shared_prefix(device):
    from plugins.batching import tries  # noqa: PLC0415 (it needs transformers)

    start, prefix = tries.model_of(initializer_range=0.05), list(range(2, 15))
    data = tries.batches_of([([*prefix, 20 + at], 5) for at in range(6)], 6)
    found, sizes = tries.fit(start, data, ["share-prefixes"], device=device)
    assert sizes == [13 + 6]
    assert tries.gap(found, tries.plain(start, data, 1), start) < 1e-4
