"""A small LightningModule's step with ten logged values, under Lightning's trainer and under ours.

    python benchmarks/lightning_step.py [--rounds 7] [--batches 500] [--width 64]

The trainers take turns, and each round gives one ratio of their CPU times. A step is timed from
`on_train_epoch_start` to `on_train_epoch_end`, so that starting a fit does not count.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

import trainbus_lightning

NAMES = [f"value_{number}" for number in range(10)]


class Batches:
    """Ready batches, so that no DataLoader's cost is counted on either side."""

    def __init__(self, count, width):
        self.items = [(torch.randn(32, width), torch.randint(10, (32,))) for _ in range(count)]

    def __len__(self):
        return len(self.items)

    def __iter__(self):
        return iter(self.items)


class Small(pl.LightningModule):
    def __init__(self, width, options):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
        self.options = options

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        for name in NAMES:
            self.log(name, loss, **self.options)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_epoch_start(self):
        self.seconds = -time.process_time()

    def on_train_epoch_end(self):
        self.seconds += time.process_time()


def under(kind, data, width, options, defaults):
    model = Small(width, options)
    with tempfile.TemporaryDirectory() as folder:
        kind(
            accelerator="cpu",
            max_epochs=1,
            logger=defaults and pl.loggers.CSVLogger(folder),
            enable_checkpointing=defaults,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
        ).fit(model, data)
    return model.seconds / len(data)


def plain(data, width):
    model = Small(width, {})
    optimizer, start = model.configure_optimizers(), time.process_time()
    for x, y in data:
        loss = F.cross_entropy(model.net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return (time.process_time() - start) / len(data)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batches", type=int, default=500)
    parser.add_argument("--width", type=int, default=64)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    data, width = Batches(arguments.batches, arguments.width), arguments.width
    cases = {
        "on steps": ({}, False),
        "on steps and epochs": ({"on_epoch": True}, False),
        "on steps, CSVLogger and ModelCheckpoint": ({}, True),
    }
    print(f"torch {torch.__version__}, lightning {pl.__version__}; medians, µs a step")
    print(f"{'ten values logged':<42}{'plain':>7}{'Lightning':>11}{'ours':>7}  ratio (range)")
    for title, case in cases.items():
        rounds = [
            [plain(data, width)]
            + [under(kind, data, width, *case) for kind in (pl.Trainer, trainbus_lightning.Trainer)]
            for _ in range(arguments.rounds)
        ]
        bare, theirs, ours = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratios = [times[2] / times[1] for times in rounds]
        print(
            f"{title:<42}{bare:>7.0f}{theirs:>11.0f}{ours:>7.0f}  {statistics.median(ratios):.3f} "
            f"({min(ratios):.3f} to {max(ratios):.3f})"
        )


if __name__ == "__main__":
    main()
