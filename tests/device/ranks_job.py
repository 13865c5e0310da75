"""`ranks_job.py DEVICE RANKS FOLDER` launches ranks, and compares each strategy with the CPU."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from device.subject import Measured, assert_alike
from support import dataset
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
    expected = train("cpu", 1, 2)[1]
    for name, result in results.items():
        assert_alike(result, expected, 1e-4)
        print(f"{name} agrees on rank {trainer.rank}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
