"""What each rank holds under each strategy, for one model trained with AdamW."""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import trainbus as tb

STRATEGIES = {
    "DDP": ("ddp", {}),
    "ZeRO": ("zero", {}),
    "FSDP": ("fsdp", {}),
    **{f"DeepSpeed, stage {n}": ("deepspeed", {"stage": n}) for n in (1, 2, 3)},
}
# DeepSpeed's default buffers are sized for models a hundred times as large.
BUCKETS = {"reduce_bucket_size": 2_000_000, "allgather_bucket_size": 2_000_000}
BUCKETS |= {"stage3_prefetch_bucket_size": 2_000_000, "stage3_max_live_parameters": 4_000_000}
MARK = "figures: "


def mebibytes(tensors: Iterable[Any]) -> float:
    parts = (getattr(tensor, "ds_tensor", tensor) for tensor in tensors)
    local = (part.to_local() if hasattr(part, "to_local") else part for part in parts)
    return sum(part.numel() * part.element_size() for part in local) / 2**20


def measure(label: str, processes: int) -> None:
    name, options = STRATEGIES[label]
    if name == "deepspeed":
        options = {**options, "config": {"zero_optimization": BUCKETS}}
    with torch.device("meta" if name == "fsdp" else "cpu"):
        net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))
    strategy = tb.load_plugin(name)(processes, **options)
    trainer = tb.Trainer([strategy], max_steps=3, device="cpu", disable=["progress"])
    trainer.provide("training_step")(lambda batch: net(batch).square().mean())
    trainer.provide("configure_optimizers")(lambda: torch.optim.AdamW(net.parameters()))
    trainer.fit(net, [torch.randn(8, 1024)])
    states = (value for state in trainer.optimizers[0].state.values() for value in state.values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    ranks = trainer.all_gather((mebibytes(net.parameters()), mebibytes(states), peak))
    if trainer.rank == 0:
        print(MARK + json.dumps(list(map(max, zip(*ranks, strict=True)))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--strategy", choices=STRATEGIES, help="measure only this one")
    options = parser.parse_args()
    if options.strategy:
        measure(options.strategy, options.processes)
        return
    print("| Strategy | Parameters | Optimizer state | Peak resident |\n|---|---|---|---|")
    baseline = None
    for label in STRATEGIES:
        command = [sys.executable, *sys.argv, "--strategy", label]
        # Else glibc keeps the blocks that a rank has freed, and the peak shows its habits.
        env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
        output = subprocess.run(command, capture_output=True, text=True, check=True, env=env).stdout
        figures = json.loads(output.partition(MARK)[2].splitlines()[0])
        baseline = baseline or figures
        cells = (f"{x:.0f} MiB ({x / base:.2f})" for x, base in zip(figures, baseline, strict=True))
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
