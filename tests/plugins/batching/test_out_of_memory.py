"""`MicroBatch("auto")`, with raised errors and under a real cap on memory."""

import resource
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import trainbus as tb
from plugins.batching.text import Counting, Text, Watch, data, plain
from support import assert_same_weights, mse
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch, Regroup
from trainbus_checkpoint import Checkpoint


class Memory:
    """Runs out in `hook`, from the given step on, in the second or a later pass of many rows."""

    def __init__(self, hook, rows, step=0):
        def fail(trainer):
            window = trainer.window
            large = any(len(batch["input_ids"]) > rows for batch in window.batches)
            if large and window.position and trainer.progress.step >= step:
                raise torch.OutOfMemoryError("no room")

        setattr(self, hook, fail)


@pytest.mark.parametrize(
    ("hook", "regroup"),
    [("training_step", False), ("after_backward", True), ("before_optimizer_step", False)],
)
def test_a_run_that_ran_out_is_the_run_that_had_the_size_from_the_start(hook, regroup):
    class Popping(Counting):
        def training_step(self, batch):
            return super().training_step({"labels": batch.pop("labels"), **batch})

    def fit(*plugins):
        plugins += (Regroup(pass_cost=9),) * regroup
        trainer = tb.Trainer([*plugins, Accumulate(2)], max_epochs=2)
        model = Popping("tokens", configure=torch.optim.Adam, dropout=0.3)
        metrics = trainer.fit(model, data("tokens", [6] * 4))
        return model, (metrics, trainer.progress, torch.rand(1).item())

    model, outcome = fit(auto := MicroBatch("auto"), Memory(hook, rows=2))
    expected, whole = fit(MicroBatch(2))
    assert auto.size == 2
    assert outcome == whole
    assert_same_weights(model, expected)


def test_the_size_that_was_found_in_mid_run_is_saved_and_announced(tmp_path):
    for steps, memory in ((2, [Memory("after_backward", rows=3, step=1)]), (3, [])):
        plugins = [auto := MicroBatch(), Checkpoint(tmp_path, resume=True), Accumulate(2)]
        trainer = tb.Trainer([*plugins, *memory, watch := Watch()], max_steps=steps)
        trainer.fit(model := Text(), data(sizes=[6] * 6))
        assert not memory or any("at step 1" in n and "most 3 rows" in n for n in watch.notices)
    assert [rows for rows, _ in watch.shapes] == [3] * 4
    plain(expected := Text(), data(sizes=[6] * 6), 2)
    assert_same_weights(model, expected, 1e-9)
    tb.Trainer([auto], max_steps=1).hook.start_over()
    assert auto.size is None


def test_a_try_that_fails_in_the_backward_pass_frees_its_activations():
    held, alive = [], []

    class Failing(Text):
        def pool(self, hidden, mask):
            alive.append(sum(reference() is not None for reference in held))
            pooled = super().pool(hidden * (large := torch.ones_like(hidden)), mask)
            held.append(weakref.ref(large.untyped_storage()))
            if len(hidden) > 3:
                pooled.register_hook(lambda _: bytearray(2**62))
            return pooled

    plugins = [MicroBatch(check=False), Accumulate(2)]
    tb.Trainer(plugins, max_steps=1).fit(Failing(), data())
    assert alive == [0] * 5


def test_the_error_says_so_if_one_row_does_not_fit_and_other_errors_are_not_retried():
    trainer = tb.Trainer([MicroBatch(), Accumulate(2), Memory("after_backward", 0)], max_epochs=1)
    with pytest.raises(torch.OutOfMemoryError, match="one row does not fit"):
        trainer.fit(Text(), data())
    trainer = tb.Trainer([auto := MicroBatch()], max_epochs=1)
    trainer.on("after_backward")(lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        trainer.fit(Text(), data())
    assert auto.size is None


def wide():
    torch.manual_seed(0)
    layers = nn.Linear(2, 2), nn.Unflatten(1, (1, 2)), nn.Upsample(2**18), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveMaxPool1d(1), nn.Flatten())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_under_a_real_cap_the_plain_step_fails_and_auto_gives_its_update(pair):
    def fit(rank):
        if rank:
            return None
        batch, results = (torch.randn(128, 2), torch.randn(128, 1)), []
        before = resource.getrlimit(resource.RLIMIT_AS)
        for plugins in ([], [auto := MicroBatch()]):
            trainer, net = tb.Trainer(plugins, max_epochs=1), wide()
            trainer.provide("training_step")(lambda model, batch: mse(model, batch))
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 200 * 2**20, before[1]))
            try:
                trainer.fit(net, [batch], optimizers=optimizer)
                results.append(net[0].weight.detach())
            except RuntimeError as error:
                results.append(str(error))
            finally:
                resource.setrlimit(resource.RLIMIT_AS, before)
        return batch, auto.size, *results

    (x, y), size, error, weight = pair(fit)[0]
    layer = wide()[0]  # Stretching changes no maximum, so it is left out.
    (layer(x).relu().max(1, keepdim=True).values - y).square().mean().backward()
    assert "allocate memory" in error
    assert size < 128
    torch.testing.assert_close(weight, layer.weight - 0.1 * layer.weight.grad)


@pytest.mark.cuda
def test_auto_fits_a_batch_under_a_cap_on_the_gpus_memory():
    net = torch.nn.Sequential(torch.nn.Linear(4, 2**18), torch.nn.Tanh(), torch.nn.Linear(2**18, 1))
    trainer = tb.Trainer([auto := MicroBatch()], device="cuda", max_epochs=1)
    trainer.provide("training_step")(lambda batch: net(batch).square().mean())
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:  # The whole batch's hidden layer alone takes 1 GiB.
        trainer.fit(net, [torch.randn(1024, 4)], optimizers=torch.optim.SGD(net.parameters(), 1e-6))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.progress.step == 1
    assert auto.size <= 256
