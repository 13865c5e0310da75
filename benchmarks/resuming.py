"""How long a late resume takes to find its place, and what a `Mix` costs for each batch."""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import trainbus as tb
from trainbus_batching import Mix
from trainbus_checkpoint import Checkpoint


class Images(Dataset[Tensor]):
    """Each row is resized as it is read, and with `augment` flipped at random."""

    def __init__(self, rows: int, *, augment: bool) -> None:
        self.small, self.augment = torch.arange(rows * 192.0).view(rows, 3, 8, 8).sin(), augment

    def __len__(self) -> int:
        return len(self.small)

    def __getitem__(self, index: int) -> Tensor:
        image = torch.nn.functional.interpolate(self.small[index][None], 48, mode="bicubic")[0]
        return image.flip(2) if self.augment and torch.rand(()) < 0.5 else image


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def fit(folder: str, data: Iterable[Any], steps: int) -> None:
    net = torch.nn.Linear(48, 1)
    plugins = [Checkpoint(folder, resume=True)]
    trainer = tb.Trainer(plugins, max_steps=steps, device="cpu", disable=["progress"])
    trainer.provide("training_step")(lambda batch: net(batch[-1][0]).square().mean())
    trainer.fit(net, data, optimizers=torch.optim.SGD(net.parameters(), 0.01))


def read(data: Iterable[Any], count: int) -> None:
    for _ in itertools.islice(data, count):
        pass


def late_resume(rows: int, workers: int, rounds: int, *, augment: bool) -> None:
    data = DataLoader(Images(rows, augment=augment), 32, shuffle=True, num_workers=workers)
    done, ratios = int(0.9 * len(data)), []
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, data, done)
        for steps in range(done + 1, done + 1 + rounds):
            replay = seconds(functools.partial(read, data, done))
            ratios.append(seconds(functools.partial(fit, folder, data, steps)) / replay)
    print(f"{rows=}, {workers=}, {augment=}: {statistics.median(ratios):.3f} of {replay:.2f} s")


def mix(rounds: int) -> None:
    loaders = {name: DataLoader(Images(3200, augment=True), 32, shuffle=True) for name in "ab"}
    ratios = [
        seconds(functools.partial(read, Mix(loaders), 200))
        / seconds(functools.partial(read, itertools.chain(*loaders.values()), 200))
        for _ in range(rounds)
    ]
    print(f"a batch from a mix: {statistics.median(ratios):.3f} of one from its loaders")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for rows in (2_000, 50_000):
        for workers, augment in ((0, True), (1, False), (1, True)):
            late_resume(rows, workers, options.rounds, augment=augment)
    mix(options.rounds)


if __name__ == "__main__":
    main()
