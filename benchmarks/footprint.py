"""Memory and stalls: a million steps, the peak beside a plain loop's, and a checkpoint's wait."""

import argparse
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import trainbus as tb
from trainbus_checkpoint import Checkpoint


def trainer_for(net: nn.Module, *plugins: object, steps: int) -> tb.Trainer:
    """Return a trainer that logs ten values a step."""
    trainer = tb.Trainer(plugins, max_steps=steps, device="cpu", disable=["progress"])

    @trainer.provide("training_step")
    def step(batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = F.cross_entropy(net(batch[0]), batch[1])
        for number in range(10):
            trainer.log(f"value{number}", loss, on_step=True, on_epoch=True)
        return loss

    return trainer


def resident() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def long_run(steps: int) -> None:
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    data = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(100)]
    trainer, optimizer = trainer_for(net, steps=steps), torch.optim.SGD(net.parameters(), lr=1e-4)
    twin = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    plain, ratios, began = torch.optim.SGD(twin.parameters(), lr=1e-4), [], [time.process_time()]

    @trainer.on("step_end", every=1000)
    def compare() -> None:
        """The machine's speed drifts, so a plain loop takes a turn after each thousand steps."""
        middle = time.process_time()
        for x, y in data:
            plain.zero_grad()
            F.cross_entropy(twin(x), y).backward()
            plain.step()
        began.append(time.process_time())
        ratios.append((middle - began.pop(0)) / 10 / (began[0] - middle))
        if trainer.progress.step in (steps // 10, steps):
            ratio = statistics.median(ratios[-50:])
            print(f"step {trainer.progress.step:,}: {ratio:.2f} plain steps, {resident():.1f} MiB")

    trainer.fit(net, itertools.cycle(data), optimizers=optimizer)


def peak(engine: str) -> None:
    """Print how far one training, in which activations and batches dominate, raises the peak."""
    layers = (part for _ in range(8) for part in (nn.Linear(512, 512), nn.Tanh()))
    net, steps = nn.Sequential(*layers, nn.Linear(512, 10)), 6
    optimizer, before = torch.optim.AdamW(net.parameters()), resident()
    data = ((torch.randn(20_000, 512), torch.randint(10, (20_000,))) for _ in range(steps))
    if engine == "trainbus":
        trainer_for(net, steps=steps).fit(net, data, optimizers=optimizer)
    else:
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before)


def peaks() -> None:
    plain, ours = (
        float(subprocess.check_output([sys.executable, __file__, "--peak-of", engine]))
        for engine in ("plain", "trainbus")
    )
    print(f"peak memory: {ours:.0f} MiB, {ours / plain:.3f} times the plain loop's {plain:.0f} MiB")


def stall(*, background: bool) -> tuple[float, float]:
    """Return the median wait for a checkpoint, and for a bare `torch.save` of the same state."""
    net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    optimizer, waits, bare = torch.optim.AdamW(net.parameters()), [], []
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(
            net, Checkpoint(folder, every_steps=1, background=background), steps=7
        )

        @trainer.on("step_end")
        def before() -> None:
            time.sleep(2)  # as between real checkpoints, the last one is on disk by now
            began = time.perf_counter()
            torch.save([net.state_dict(), optimizer.state_dict()], Path(folder, "bare"))
            bare.append(time.perf_counter() - began)
            Path(folder, "bare").unlink()
            waits.append(-time.perf_counter())

        trainer.on("save_point")(lambda: waits.append(waits.pop() + time.perf_counter()))
        trainer.fit(
            net, [(torch.randn(4, 1024), torch.randint(10, (4,)))] * 9, optimizers=optimizer
        )
    return statistics.median(waits), statistics.median(bare)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.peak_of:
        peak(options.peak_of)
        return
    peaks()
    long_run(options.steps)
    for background in (False, True):
        wait, bare = stall(background=background)
        print(f"{background=}: a checkpoint stalls {wait:.2f} s, {wait / bare:.2f} of a torch.save")


if __name__ == "__main__":
    main()
