"""Train a CNN on Fashion-MNIST. Run it again after an interruption, and it carries on."""

import argparse
import gzip
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from trainbus_accumulate import Accumulate
from trainbus_checkpoint import Checkpoint
from trainbus_distributed import DDP
from trainbus_lrfind import AutoLR
from trainbus_report import TensorBoard

DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class Classifier(tb.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lr = 1e-3  # AutoLR replaces it
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.GroupNorm(4, 16), nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.GroupNorm(4, 32), nn.ReLU(),
            nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.2),
            nn.Linear(128, 10),
        )  # fmt: skip

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> object:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        steps = self.trainer.total_steps
        assert steps is not None
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": decay, "interval": "step"}


def read(split: str, count: int | None) -> TensorDataset:
    def values(name: str, header: int) -> Tensor:
        raw = bytearray(gzip.decompress((DATA / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(raw, dtype=torch.uint8, offset=header)

    images = values("images-idx3", 16).view(-1, 1, 28, 28)[:count]
    return TensorDataset(images / 255, values("labels-idx1", 8)[:count].long())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/fashion-mnist", help="for checkpoints and logs")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--images", type=int, help="take only so many from each split")
    parser.add_argument("--processes", type=int, default=1, choices=(1, 2, 4, 8))
    options = parser.parse_args(arguments)
    if not DATA.is_dir():
        parser.error(f"no {DATA}. Install Debian's dataset-fashion-mnist, or set FASHION_MNIST.")

    tb.seed_everything(0)
    plugins = [
        AutoLR(min_lr=1e-6, max_lr=0.3),
        Accumulate({2: 2, 4: 4}),  # an update takes 64 images, later 128, then 256
        Checkpoint(options.folder, resume=True),
        TensorBoard(options.folder, every=10),
        *([DDP(processes=options.processes)] if options.processes > 1 else []),
    ]
    trainer = tb.Trainer(plugins, max_epochs=options.epochs)
    metrics = trainer.fit(
        Classifier(),
        DataLoader(read("train", options.images), 64 // options.processes, shuffle=True),
        DataLoader(read("t10k", options.images), 256),
    )
    if trainer.rank == 0:
        print(f"test accuracy: {metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
