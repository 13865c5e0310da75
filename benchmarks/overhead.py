"""What the loop and logging cost, as ratios to a plain loop within one run.

The step is a 64-64-10 MLP on a batch of 32 with SGD, on one thread, with the batches in memory.
The variants take turns, and each must train to the plain loop's weights.
"""

import argparse
import contextlib
import io
import resource
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import trainbus as tb

Batch = tuple[Tensor, Tensor]
NAMES = [f"value{number}" for number in range(10)]


class Small(tb.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Logging(Small):
    def training_step(self, batch: Batch) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        for name in NAMES:
            self.log(name, loss, on_step=True, on_epoch=True)
        return loss


class Terminal(io.StringIO):
    """Has the progress bar drawn, as it is for a user."""

    def isatty(self) -> bool:
        return True


def plain(data: list[Batch]) -> tuple[float, nn.Module]:
    model = Small()
    net, optimizer, began = model.net, model.configure_optimizers(), time.process_time()
    for x, y in data:
        loss = F.cross_entropy(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return time.process_time() - began, model


def under_trainbus(kind: type[Small]) -> Callable[[list[Batch]], tuple[float, nn.Module]]:
    def run(data: list[Batch]) -> tuple[float, nn.Module]:
        model, trainer, times = kind(), tb.Trainer(max_epochs=1, device="cpu"), []
        for hook in ("epoch_start", "fit_end"):
            trainer.on(hook)(lambda: times.append(time.process_time()))
        with contextlib.redirect_stderr(Terminal()):
            trainer.fit(model, data)
        return times[1] - times[0], model

    return run


def compare(data: list[Batch], rounds: int) -> None:
    variants = {
        "default plugins": under_trainbus(Small),
        "ten values logged": under_trainbus(Logging),
    }
    ratios: dict[str, list[float]] = {name: [] for name in variants}
    steps = []
    for _ in range(rounds):
        for name, run in variants.items():
            (before, expected), (taken, model), (after, _) = plain(data), run(data), plain(data)
            torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
            ratios[name].append(2 * taken / (before + after))
            steps.append(before / len(data))
    print(f"plain loop: {statistics.median(steps) * 1e6:.0f} us a step")
    for name, values in ratios.items():
        low, middle, high = statistics.quantiles(values, n=4)
        print(f"{name}: {middle:.2f} (quartiles {low:.2f} and {high:.2f})")


def watch_memory(data: list[Batch], steps: int) -> None:
    """Log ten values on every step of one long epoch."""
    trainer = tb.Trainer(max_steps=steps, device="cpu", disable=["progress"])

    @trainer.on("step_end", every=steps // 10)
    def show() -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"step {trainer.progress.step:,}: peak resident memory {peak:.1f} MiB", flush=True)

    trainer.fit(Logging(), (data[step % len(data)] for step in range(steps)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--memory", type=int, metavar="STEPS", help="watch memory instead")
    options = parser.parse_args()
    torch.set_num_threads(1)
    data = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(100)] * 10
    if options.memory:
        watch_memory(data, options.memory)
    else:
        compare(data, options.rounds)


if __name__ == "__main__":
    main()
