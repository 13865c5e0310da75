"""`ranks_job.py DEVICE RANKS FOLDER` launches ranks, and compares each strategy with the CPU."""

import collections
import contextlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from device.subject import Measured, assert_alike, recording_waits, waits_in_fit
from support import Regressor, dataset
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP, FSDP, ZeRO
from trainbus_optim import ClipGradients, WeightAverage


class Weighted(Measured):
    def __init__(self):
        super().__init__(lambda parameters: torch.optim.Adagrad(parameters, 0.1, eps=0.1))

    def training_step(self, batch):
        return {"loss": super().training_step(batch), "loss_weight": batch[1].isfinite().sum()}


def train(device, ranks, epochs, *plugins):
    plugins = [*plugins, Accumulate(2), ClipGradients(norm=0.5), WeightAverage(0.5)]
    trainer = tb.Trainer(plugins, device=device, max_epochs=epochs, disable=["progress"])
    model, val = Weighted(), DataLoader(dataset(5), 2)
    metrics = trainer.fit(model, DataLoader(dataset(13), 4 // ranks), val)
    epoch_values = {name: value for name, value in metrics.items() if "_step" not in name}
    return trainer, (epoch_values, torch.cat(trainer.predict(model, val)))


class Contrasting(Measured):
    def training_step(self, batch):
        own = self(batch)
        return (own * torch.cat(self.trainer.all_gather(own)).T).logsumexp(1).mean()


def waits_of(device, strategy, model, updates):
    trainer = tb.Trainer([strategy.fork(), Accumulate(2)], device=device, max_epochs=1)
    trainer.barrier()
    data = DataLoader(dataset(4 * trainer.world_size * updates), 2)
    return waits_in_fit(trainer, model, data)


def check_waits(device, ranks):
    for strategy in (DDP(ranks), ZeRO(ranks), FSDP(ranks, wrap=nn.Linear)):
        for kind in (Regressor, Contrasting):
            few, many = (waits_of(device, strategy, kind(), updates) for updates in (4, 8))
            assert len(many) <= len(few), (strategy.name, kind, collections.Counter(many))


def check_different_modules(device, ranks):
    """The ranks must compare their calls before the host waits for a fetch that cannot end."""
    net = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    trainer = tb.Trainer([FSDP(ranks, wrap=nn.Linear)], device=device, max_epochs=1)
    trainer.provide("configure_optimizers")(lambda: torch.optim.SGD(net.parameters()))
    recording = contextlib.ExitStack()

    @trainer.provide("training_step")
    def step(batch):
        loss = net[trainer.rank](batch[0]).mean()
        waits.append(recording.enter_context(recording_waits(device)))
        return {"loss": loss, "loss_weight": batch[1].isfinite().sum()}

    waits = []
    with recording, pytest.raises(tb.ConfigurationError, match="different modules"):
        trainer.fit(net, DataLoader(dataset(4), 2))
    assert waits == [[]]


def main(device, ranks, folder):
    results = {}
    for strategy in (DDP(ranks), ZeRO(ranks), FSDP(ranks, wrap=nn.Linear)):
        for epochs in (1, 2):
            saving = Checkpoint(folder / strategy.name, resume=True)
            trainer, results[strategy.name] = train(device, ranks, epochs, strategy.fork(), saving)
        assert (trainer.device.type, trainer.world_size) == (device, ranks)
    # After a fit the ranks draw alike on the device, and a gathered tensor arrives on it.
    draws = trainer.all_gather(torch.rand(2, device=trainer.device))
    assert torch.equal(draws[0], draws[-1])
    assert draws[-1].device == trainer.device
    check_waits(device, ranks)
    if device == "sim":  # On NCCL the two fetches would stay queued for good.
        check_different_modules(device, ranks)
    expected = train("cpu", 1, 2)[1]
    for name, result in results.items():
        assert_alike(result, expected, 1e-4)
        print(f"{name} agrees on rank {trainer.rank}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
