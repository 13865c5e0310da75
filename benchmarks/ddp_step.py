"""A step's time under each strategy, as a ratio to that of a hand-written loop on the same engine.

Run it with `torchrun --nproc-per-node=2`. The two loops take turns every few steps within one job,
so that a change in the machine's load reaches both. One pair of models can be a few percent off for
all its rounds, so each row is repeated with new ones.
"""

import argparse
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import trainbus as tb
from trainbus_deepspeed import DeepSpeed
from trainbus_distributed import DDP, FSDP

Batch = tuple[Tensor, Tensor, int]
"""Inputs, targets, and how many of the targets count."""
Step = Callable[[Batch], None]

TURN, WARM_UP = 3, 2  # So many steps make a turn, and so many rounds are not timed.


def network() -> nn.Module:
    torch.manual_seed(0)
    layers = [part for _ in range(6) for part in (nn.Linear(512, 512), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(512, 10))


def optimizer_for(net: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(net.parameters(), lr=0.01)


def plain_step(net: nn.Module, share: Callable[[int], Tensor] | None = None) -> Step:
    optimizer = optimizer_for(net)

    def step(batch: Batch) -> None:
        factor = None if share is None else share(batch[2])
        optimizer.zero_grad()
        loss = F.cross_entropy(net(batch[0]), batch[1])
        (loss if factor is None else loss * factor).backward()
        optimizer.step()

    return step


def ddp(net: nn.Module, _device: torch.device) -> Step:
    return plain_step(DistributedDataParallel(net))


def ddp_with_tokens(net: nn.Module, device: torch.device) -> Step:
    def share(tokens: int) -> Tensor:
        total = torch.full((), tokens, device=device)
        dist.all_reduce(total)
        return tokens * dist.get_world_size() / total

    return plain_step(DistributedDataParallel(net), share)


def fsdp(net: nn.Module, device: torch.device) -> Step:
    from torch.distributed.device_mesh import init_device_mesh  # noqa: PLC0415 (it is slow)
    from torch.distributed.fsdp import fully_shard  # noqa: PLC0415

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in list(net.children())[:-1:2]:  # FSDP() chooses the same layers.
        fully_shard(layer, mesh=mesh)
    return plain_step(fully_shard(net, mesh=mesh))


def deepspeed(net: nn.Module, device: torch.device, stage: int) -> Step:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    from deepspeed import initialize  # noqa: PLC0415 (it is optional)

    config = deepspeed_config(stage) | {"train_micro_batch_size_per_gpu": 1}
    engine = initialize(model=net, optimizer=optimizer_for(net), config=config)[0]

    def step(batch: Batch) -> None:
        engine.backward(F.cross_entropy(engine(batch[0]), batch[1]))
        engine.step()

    return step


def deepspeed_config(stage: int) -> dict[str, object]:
    buckets = {"reduce_bucket_size": 2_000_000, "allgather_bucket_size": 2_000_000}
    zero = {"stage": stage, **buckets}
    return {
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }


ROWS: dict[str, tuple[Callable[..., Step], Callable[[], object]]] = {
    "ddp": (ddp, DDP),
    "ddp-tokens": (ddp_with_tokens, DDP),
    "fsdp": (fsdp, FSDP),
    **{
        f"deepspeed-{stage}": (
            functools.partial(deepspeed, stage=stage),
            functools.partial(DeepSpeed, config=deepspeed_config(stage)),
        )
        for stage in (1, 2, 3)
    },
}


class Turns:
    """A plugin that gives the hand-written loop its turn after each of the trainer's."""

    def __init__(self, data: list[Batch], by_hand: Step, device: torch.device) -> None:
        self._data, self._by_hand, self._device = data, by_hand, device
        self._began = 0.0
        self.seconds: list[tuple[float, float]] = []

    def step_end(self, trainer: tb.Trainer) -> None:
        if (step := trainer.progress.step) % TURN == 0:
            between = self._now()
            for batch in self._data[step - TURN : step]:
                self._by_hand(batch)
            ended = self._now()
            self.seconds.append((ended - between, between - self._began))
            self._began = ended

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter()


def batches(size: int, device: torch.device, *, uneven: bool) -> list[Batch]:
    torch.manual_seed(dist.get_rank() + 1)
    data = []
    for _ in range(16):
        targets = torch.randint(10, (size,))
        tokens = int(torch.randint(size // 2, size, ())) if uneven else size
        targets[tokens:] = -100
        data.append((torch.randn(size, 512).to(device), targets.to(device), tokens))
    return data


def measure(
    row: str, options: argparse.Namespace, device: torch.device
) -> list[tuple[float, float]]:
    """Return the seconds of each round: the hand-written loop's, and the trainer's."""
    by_hand, strategy = ROWS[row]
    weighted = row == "ddp-tokens"
    distinct = itertools.cycle(batches(options.batch_size, device, uneven=weighted))
    data = list(itertools.islice(distinct, (options.rounds + WARM_UP) * TURN))
    theirs, ours = network().to(device), network()
    turns = Turns(data, by_hand(theirs, device), device)
    trainer = tb.Trainer([strategy(), turns], max_epochs=1, device=device, disable=["progress"])
    trainer.provide("configure_optimizers")(lambda: optimizer_for(ours))
    trainer.provide("predict_step")(lambda batch: ours(batch[0]))

    @trainer.provide("training_step")
    def step(batch: Batch) -> object:
        loss = F.cross_entropy(ours(batch[0]), batch[1])
        return {"loss": loss, "loss_weight": batch[2]} if weighted else loss

    trainer.fit(ours, data)
    with torch.no_grad():
        expected = theirs(data[0][0]).cpu()
    torch.testing.assert_close(trainer.predict(ours, data[:1])[dist.get_rank()], expected)
    return turns.seconds[WARM_UP:]


def compare(row: str, options: argparse.Namespace, device: torch.device) -> None:
    repeats = [measure(row, options, device) for _ in range(options.repeats)]
    ratios = [[bus / plain for plain, bus in rounds] for rounds in repeats]
    middle = statistics.median(itertools.chain(*ratios))
    medians = [statistics.median(repeat) for repeat in ratios]
    low, high = min(medians), max(medians)
    milliseconds = statistics.median(plain for plain, _ in itertools.chain(*repeats)) / TURN * 1000
    if dist.get_rank() == 0:
        print(
            f"{row}, {dist.get_world_size()} ranks on {device.type}: {milliseconds:.1f} ms a step "
            f"by hand; trainbus takes {middle:.3f} times that (repeats {low:.3f} to {high:.3f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--device", default="cpu", help='a type of device, such as "cuda"')
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.device(options.device)
    if device.type != "cpu":
        device = torch.device(
            device.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
        )
        torch.accelerator.set_device_index(device.index)
    backends = {kind: dist.get_default_backend_for_device(kind) for kind in ("cpu", device.type)}
    dist.init_process_group(",".join(f"{kind}:{name}" for kind, name in backends.items()))
    for row in options.rows:
        compare(row, options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
