"""How often trainbus makes the host wait for the device."""

import csv
import itertools
import math

import pytest
import torch

import trainbus as tb
from device.subject import Measured, assert_alike, recording_waits, waits_in_fit, weights_of
from device.test_batching import Quiet
from plugins.batching.text import data
from support import Regressor, batches, mse, network
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch, Regroup
from trainbus_optim import ClipGradients, LossWeight, WeightAverage
from trainbus_precision import Precision
from trainbus_report import CSVLog, Progress

pytestmark = pytest.mark.device


def test_reads_are_counted_and_devices_do_not_mix(device):
    x = torch.ones(2, device=device)
    with recording_waits(device) as waits:
        y = (x * 2 + torch.tensor(1.0)).sum()
        assert (y.item(), bool(y), x.tolist()) == (6, True, [1, 1])
    assert len(waits) == 3
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)


@pytest.mark.filterwarnings("ignore:This GPU only emulates")
def test_a_hundred_updates_wait_at_most_six_times(device, tmp_path, monkeypatch):
    class Logging(Measured):
        def training_step(self, batch):
            loss = super().training_step(batch)
            for number in range(9):
                self.log(f"value{number}", loss, on_step=True, on_epoch=True)
            return loss

    plugins = [Accumulate(2), ClipGradients(norm=1), WeightAverage(), Precision("bf16")]
    plugins += [CSVLog(tmp_path), Progress(line_seconds=1)]
    trainer = tb.Trainer(plugins, device=device, max_epochs=1)
    # Each step seems to take a second, so that a report is due after every one.
    monkeypatch.setattr("time.monotonic", lambda: float(trainer.progress.step))
    waits = waits_in_fit(trainer, Logging(lambda p: torch.optim.SGD(p, 0.1)), batches(200))
    print(*waits, sep="\n")
    with (tmp_path / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["scope"] == "step"]
    assert [int(row["step"]) for row in rows if row["lr"] and row["value8_step"]] == [
        *range(1, 101)
    ]
    assert len(waits) <= 6


def test_values_that_are_under_way_are_reported_once_and_in_order(device, monkeypatch):
    arrivals = itertools.cycle([False, False, True])

    class Slow:
        def __init__(self, device, real=torch.Event):
            self.event = real(device)
            self.record = self.event.record

        def query(self):
            return next(arrivals) and self.event.query()

    class Counting(Regressor):
        def training_step(self, batch, batch_idx):
            self.log_dict({"host": batch_idx, "device": torch.full((), batch_idx, device=device)})
            return super().training_step(batch)

    trainer, seen = tb.Trainer(device=device, max_epochs=1), []
    trainer.on("metrics_ready")(lambda rows: seen.append([row["values"] for row in rows]))
    trainer.on("step_end", every=8)(lambda: trainer.metrics and None)
    monkeypatch.setattr(torch, "Event", Slow)
    monkeypatch.setattr("time.monotonic", lambda: float(trainer.progress.step))
    trainer.fit(Counting(), batches(14))
    assert list(itertools.chain(*seen)) == [{"host": n, "device": n} for n in range(14)]
    assert 2 < len(seen) < 14


class Tokens(Regressor):
    """The loss is a mean over the rows whose target is kept, and is NaN if none is."""

    def __init__(self, weigh=lambda count, batch_idx: count):
        super().__init__()
        self.weigh = weigh

    def training_step(self, batch, batch_idx):
        x, y, kept = batch
        loss = ((self.net(x) - y).square().flatten() * kept).sum() / kept.sum()
        weight = self.weigh and self.weigh(kept.sum(), batch_idx)
        return loss if weight is None else {"loss": loss, "loss_weight": weight}


COUNTS = [1, 4, 2, 0, 3, 1, 2, 0, 0, 0, 0, 0, 4, 4]
TOKENS = [(*b, torch.arange(4) < n) for b, n in zip(batches(len(COUNTS)), COUNTS, strict=True)]


def large_batch_weights():
    net = network()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for at in range(0, len(TOKENS), 3):
        x, y, kept = map(torch.cat, zip(*TOKENS[at : at + 3], strict=True))
        if kept.any():
            optimizer.zero_grad()
            mse(net, (x[kept], y[kept])).backward()
            optimizer.step()
    return weights_of(net)


def weighted_waits(device, model, *plugins):
    trainer = tb.Trainer([Accumulate(3), *plugins], device=device, max_epochs=1)
    waits = waits_in_fit(trainer, model, TOKENS)
    assert trainer.progress.optimizer_step.skipped == 1
    assert_alike(weights_of(model), large_batch_weights())
    return len(waits)


def test_weights_on_the_device_are_read_once_a_window_and_those_on_the_host_never(device):
    on_host = weighted_waits(device, Tokens(None), LossWeight(lambda batch: batch[2].sum()))
    assert on_host == 2  # These are the checks of the losses and the weights, at the epoch's end.
    assert weighted_waits(device, Tokens()) == on_host + 5


def test_a_window_may_mix_numbers_and_tensors_or_reuse_one_weight_buffer(device):
    buffer = torch.zeros((), device=device)
    weighted_waits(device, Tokens(lambda count, _: buffer.copy_(count)))
    for remainder in (0, 1):
        weighted_waits(device, Tokens(lambda n, at, r=remainder: n if at % 2 == r else COUNTS[at]))


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_a_bad_weight_on_the_device_is_refused_before_the_update(bad, device):
    model = Tokens(lambda count, batch_idx: count * (1 if batch_idx else bad))
    with pytest.raises(tb.ConfigurationError, match="one finite number"):
        tb.Trainer([Accumulate(3)], device=device, max_epochs=1).fit(model, TOKENS)
    assert_alike(weights_of(model), weights_of(network()), 0)


def test_a_batch_with_its_own_to_method_moves_without_a_wait(device):
    class Encoding:
        def to(self, device):
            return torch.ones(2).to(device, torch.float64)

    trainer = tb.Trainer(device=device)
    with recording_waits(device) as waits:
        moved = trainer.hook.transfer_batch(batch=Encoding(), batch_idx=0)
    assert (moved.device.type, moved.dtype, waits) == (device, torch.float64, [])


def test_a_processors_batch_moves_without_a_wait(device):
    features = pytest.importorskip("transformers").BatchFeature
    batch, trainer = (
        features({"x": torch.ones(2), "y": torch.ones(2).long()}),
        tb.Trainer(device=device),
    )
    with recording_waits(device) as waits:
        moved = trainer.hook.transfer_batch(batch=batch, batch_idx=0)
    assert ({value.device.type for value in moved.values()}, waits) == ({device}, [])


@pytest.mark.parametrize("plugin", [MicroBatch(2), MicroBatch("auto"), Regroup()])
def test_with_cut_windows_more_updates_make_no_more_waits(plugin, device):
    def waits(updates):
        trainer = tb.Trainer([plugin.fork(), Accumulate(2)], device=device, max_epochs=1)
        trainer.on("batch_end")(lambda output: None)
        return waits_in_fit(trainer, Quiet().float(), data(sizes=[6] * 2 * updates))

    assert len(waits(24)) == len(waits(12))
