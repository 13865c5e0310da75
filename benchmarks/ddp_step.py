"""A DDP step's time under trainbus, as a ratio to a hand-written DistributedDataParallel loop's.

Run it with `torchrun --nproc-per-node=2`. The two take turns within one job.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import trainbus as tb
from trainbus_distributed import DDP

Batches = list[tuple[Tensor, Tensor]]


def network() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    layers = [part for _ in range(6) for part in (nn.Linear(512, 512), nn.ReLU())]
    net = nn.Sequential(*layers, nn.Linear(512, 10))
    return net, torch.optim.SGD(net.parameters(), lr=0.01)


def by_hand(data: Batches) -> tuple[nn.Module, list[float]]:
    (net, optimizer), times = network(), []
    wrapped = DistributedDataParallel(net)
    for x, y in data:
        optimizer.zero_grad()
        F.cross_entropy(wrapped(x), y).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return net, times


def by_trainbus(data: Batches) -> tuple[nn.Module, list[float]]:
    (net, optimizer), times = network(), []
    trainer = tb.Trainer([DDP()], max_epochs=1, device="cpu", disable=["progress"])
    trainer.provide("training_step")(lambda batch: F.cross_entropy(net(batch[0]), batch[1]))
    trainer.on("step_end")(lambda: times.append(time.perf_counter()))
    trainer.fit(net, data, optimizers=optimizer)
    return net, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--batch-size", type=int, default=256)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank() + 1)
    size = options.batch_size
    data = [(torch.randn(size, 512), torch.randint(10, (size,))) for _ in range(15)]
    ratios, steps = [], []
    for number in range(options.rounds):
        runs = {loop: loop(data) for loop in (by_hand, by_trainbus)[:: 1 if number % 2 else -1]}
        (theirs, plain), (ours, bus) = runs[by_hand], runs[by_trainbus]
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        ratios.append((bus[-1] - bus[4]) / (plain[-1] - plain[4]))  # after five steps of warm-up
        steps.append((plain[-1] - plain[4]) / 10)
    if dist.get_rank() == 0:
        low, middle, high = statistics.quantiles(ratios, n=4)
        print(
            f"{dist.get_world_size()} ranks, {statistics.median(steps) * 1000:.0f} ms a step by "
            f"hand: trainbus takes {middle:.3f} times that (quartiles {low:.3f} and {high:.3f})"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
