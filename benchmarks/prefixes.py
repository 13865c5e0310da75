"""SharePrefixes and the labelled head, as ratios to a plain loop within one run.

The engines take turns on the same rows and weights, and each turn ends with a step of fused AdamW
whose rate is 0. The first turn has the set-up and the checks, the second gives the peak memory,
and the others give the time.
"""

import argparse
import ctypes
import functools
import gc
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import prefix_peers
import trainbus as tb
from prefix_jobs import SHAPES, Job, from_all_logits
from trainbus_accumulate import Accumulate
from trainbus_batching import Regroup, SharePrefixes
from trainbus_huggingface import HuggingFace, log_probs
from trainbus_precision import Precision
from turns import Turns, in_turns

Engine = Callable[[Job, Any], None]
_TRIM_THRESHOLD, _MOST_MAPPED = -1, -4


def looping(make: Callable[..., prefix_peers.Backward], *given: Any, **options: Any) -> Engine:
    def engine(job: Job, optimizer: Any) -> None:
        backward = make(job, *given, **options)
        for at in range(len(job.windows)):
            backward(at)
            optimizer.step()

    return engine


def plain(job: Job) -> prefix_peers.Backward:
    model, reference = job.twin(), job.twin()

    def backward(at: int) -> None:
        batches = job.batches(job.windows[at])
        weights = [float(job.weight(batch)) for batch in batches]
        for batch, weight in zip(batches, weights, strict=True):
            moved = {key: value.to(job.device, non_blocking=True) for key, value in batch.items()}
            with torch.autocast(job.device.type, torch.bfloat16, job.shape.bf16):
                loss = job.loss(model, reference, moved, from_all_logits)
            (loss * (weight / sum(weights))).backward()

    return backward


def trainbus(job: Job, optimizer: Any, *, shares: bool) -> None:
    model, reference = job.twin(), job.twin()
    plugins: list[object] = [Accumulate(len(job.batches(job.windows[0])))]
    if job.shape.loss != "masked":
        plugins += [SharePrefixes(reference)] if shares else [Regroup()]
    plugins += [Precision("bf16")] if job.shape.bf16 else []
    own_step = job.shape.loss in ("dpo", "grpo")
    plugins += [] if own_step else [HuggingFace()]
    trainer = tb.Trainer(plugins, max_epochs=1, device=job.device, disable=["progress"])

    def step(batch: Any) -> dict[str, Any]:
        loss = job.loss(model, reference, batch, log_probs)
        return {"loss": loss, "loss_weight": job.weight(batch)}

    if own_step:
        trainer.provide("training_step")(step)
    data = [batch for rows in job.windows for batch in job.batches(rows)]
    trainer.fit(model, data, optimizers=optimizer)


ANY, TOKENS = ("tokens", "grpo", "dpo", "masked"), ("tokens",)
REBALANCE = {"train_sampling_strategy": "batch_rebalance"}
ENGINES: dict[str, tuple[Sequence[str], Engine]] = {
    "plain": (ANY, looping(plain)),
    "trainbus": (ANY, functools.partial(trainbus, shares=True)),
    "regroup": (ANY[:2], functools.partial(trainbus, shares=False)),
    "trl-1": (ANY[:3], looping(prefix_peers.trl, 1)),
    "trl-2": (ANY[1:3], looping(prefix_peers.trl, 2)),
    "trl-4": (ANY[:3], looping(prefix_peers.trl, 4)),
    "trl-8": (ANY[:2], looping(prefix_peers.trl, 8)),
    "trl-padding-free": (TOKENS, looping(prefix_peers.trl, 2, padding_free=True)),
    "trl-padding-free-4": (TOKENS, looping(prefix_peers.trl, 4, padding_free=True)),
    "trl-rebalance": (TOKENS, looping(prefix_peers.trl, 2, **REBALANCE)),
    "trl-rebalance-8": (TOKENS, looping(prefix_peers.trl, 8, **REBALANCE)),
    "trainer-rebalance": (TOKENS, looping(prefix_peers.transformers, 2, "batch_rebalance")),
}


class Noting(TorchDispatchMode):
    """It notes the memory after each of torch's operations."""

    turns: Turns

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.turns.note_memory()
        return result


def compare(name: str, job: Job, engines: Sequence[str]) -> dict[str, float]:
    parameters, gaps = list(job.model.parameters()), dict.fromkeys(engines, 0.0)
    expected = [torch.zeros_like(p) for p in parameters]
    adamw = torch.optim.AdamW(parameters, 0, fused=True)
    for parameter, zeros in zip(parameters, expected, strict=True):
        parameter.grad = zeros
    adamw.step()  # All engines share its state, which is made in no one's turn.
    adamw.zero_grad()
    on_cpu = job.device.type != "cuda"  # CUDA's allocator keeps its own peak.

    def loop(label: str, turns: Turns) -> None:
        noting, optimizer = Noting(), torch.optim.AdamW(parameters, 0, fused=True)  # type: ignore[no-untyped-call]
        noting.turns, optimizer.state = turns, adamw.state

        def end_turn(*_: object) -> None:
            if len(turns.seconds) == 1 and on_cpu:
                noting.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            with turns.stopped():
                pairs = [(p.grad, own) for p, own in zip(parameters, expected, strict=True)]
                if label == "plain":
                    torch._foreach_copy_(expected, [found for found, _ in pairs])  # type: ignore[misc]
                wrong = sum((found - own).square().sum() for found, own in pairs)  # type: ignore[operator]
                size = sum(own.square().sum() for own in expected)
                gaps[label] = max(gaps[label], float(wrong / size) ** 0.5)
                del pairs
            optimizer.zero_grad()
            turns.give_way()
            if len(turns.seconds) == 1:
                turns.begin_peak()
            if len(turns.seconds) == 1 and on_cpu:
                noting.__enter__()  # type: ignore[no-untyped-call]

        optimizer.register_step_post_hook(end_turn)
        ENGINES[label][1](job, optimizer)

    clocks = in_turns({label: functools.partial(loop, label) for label in engines}, job.device)
    first, _, *usual = clocks["plain"].seconds
    limit = job.limit(job.windows[2:])
    print(f"{name}: the plain loop takes {sum(usual) / len(usual):.2f} s; the limit is {limit:.2f}")
    ratios = {label: sum(clock.seconds[2:]) / sum(usual) for label, clock in clocks.items()}
    for label, clock in clocks.items():
        print(
            f"  {label:<20}{ratios[label]:.3f}, first turn "
            f"{clock.seconds[0] / first:.2f}, {clock.peak_bytes / 2**20:,.0f} MiB, "
            f"gap {gaps[label]:.0e}",
            flush=True,
        )
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(SHAPES), default=list(SHAPES)[:9])
    usual = [name for name in ENGINES if name[-1] not in "48"]  # Large passes pay only on a GPU.
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=usual)
    parser.add_argument("--turns", type=int, default=3, help="the updates that are timed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=["tiny", "random"], help="one that needs no download")
    parser.add_argument("--times", type=int, default=1, help="a factor for all numbers of rows")
    parser.add_argument("--bf16", action="store_true", help="run every engine under autocast")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--picture", type=Path, help="draw the rows to this PNG")
    options = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="trl")
    # Freed memory is kept, as on a GPU, so that page faults do not count against large tensors.
    for setting, value in (_MOST_MAPPED, 0), (_TRIM_THRESHOLD, -1):
        ctypes.CDLL("libc.so.6").mallopt(setting, value)
    found = {}
    for name in options.rows:
        model = options.model or SHAPES[name].model
        shape = attrs.evolve(SHAPES[name], model=model, times=options.times, bf16=options.bf16)
        labels = [
            e for e in dict.fromkeys(["plain", *options.engines]) if shape.loss in ENGINES[e][0]
        ]
        job = Job(shape, options.turns + 2, options.device, options.seed)
        found[name] = compare(name, job, labels)
        del job
        gc.collect()  # The peers' trainers hold their models in cycles.
    if options.picture is not None:
        from picture import draw_jobs  # noqa: PLC0415 (the table needs no matplotlib)

        draw_jobs(found, options.picture)


if __name__ == "__main__":
    main()
