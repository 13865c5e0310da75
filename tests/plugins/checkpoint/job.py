"""A training with every source of randomness, for tests to import or to run and kill.

Usage: job.py FOLDER [JSON options]. It prints a digest of the final weights and the metrics.
"""

import hashlib
import importlib
import json
import os
import random
import signal
import sys
import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import trainbus as tb
from support import Regressor, dataset, loader, mse
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_optim import WeightAverage


class Augmented(Dataset):
    def __init__(self, rows=22):
        self.items, self.reads = dataset(rows), 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads += 1
        x, y = self.items[index]
        return x + torch.randn(4) / 10 + random.random() / 10 + np.random.rand() / 10, y  # noqa: NPY002


class Stream(IterableDataset):
    def __iter__(self):
        items = Augmented()
        for index in torch.randperm(22).tolist():
            yield items.items[index]


class Model(Regressor):
    """Without `metric`, a process starts in half the time."""

    def __init__(self, metric=True):
        super().__init__(dropout=0.3)
        self.error = importlib.import_module("torchmetrics").MeanAbsoluteError() if metric else None
        self.seen = 0

    def training_step(self, batch):
        self.seen += len(batch[0])
        if self.error is not None:
            self.error.update(self(batch), batch[1])
            self.log("error", self.error, on_step=False)
        self.log("loss", loss := mse(self.net, batch), on_epoch=True)
        return {"loss": loss, "loss_weight": len(batch[0])}

    def validation_step(self, batch):
        self.log("val_loss", mse(self.net, batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        milestones = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
        return [optimizer], [milestones]

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def build(folder, data=None, epochs=3, plugins=(), seed=0, metric=True, **options):
    """Return a trainer, and a function that fits it and returns the outcome."""
    model = Model(metric)
    tb.seed_everything(seed)
    train = data() if data else DataLoader(Augmented(), batch_size=4, shuffle=True)
    saving = [Checkpoint(folder, **{"every_steps": 1, "resume": True, **options})] if folder else []
    trainer = tb.Trainer(
        [*saving, Accumulate({1: 2, 2: 4}), WeightAverage(0.5), *plugins], max_epochs=epochs
    )

    def fit():
        metrics = trainer.fit(model, train, loader(6))
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
        return {"weights": hashlib.sha256(weights).hexdigest(), "seen": model.seen, **metrics}

    return trainer, fit


def die_in_write(count):
    """Have the `count`-th write of a checkpoint killed half way."""
    real, calls = torch.save, iter(range(1, sys.maxsize))

    def save(contents, file):
        real(contents, file)
        if next(calls) == count:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save


def main(folder, send=(), at=None, torn=None, workers=0, **options):
    def data():
        return DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=workers)

    trainer, fit = build(folder, data, **options)
    if torn:
        die_in_write(torn)

    @trainer.on("after_backward")
    def interrupt():
        for name in send if trainer.progress.batches.ready == at else ():
            os.killpg(0, signal.SIGINT) if name == "Ctrl-C" else os.kill(
                os.getpid(), getattr(signal, name)
            )
            time.sleep(0.05)

    print(json.dumps(fit()))


if __name__ == "__main__":
    os.setpgid(0, 0)  # a group of its own, as a shell would give it
    main(sys.argv[1], **json.loads(sys.argv[2]))
