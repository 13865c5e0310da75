"""The rows of `scale.py` that train or evaluate. Each returns our work, and the same by hand."""

import collections
import copy
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torchmetrics
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset

import trainbus as tb
from trainbus_accumulate import Accumulate
from trainbus_batching import MicroBatch
from trainbus_lrfind import lr_find
from trainbus_optim import ClipGradients, WeightAverage
from trainbus_precision import Precision
from workloads import Batch, mlp, rows

Pair = tuple[Callable[[], object], Callable[[], object]]
Case = Callable[[int, Path], Pair]
CASES: dict[str, tuple[Case, int, str]] = {}


def case(usual: int, unit: str, into: dict[str, Any] = CASES) -> Callable[[Case], Case]:
    def add(function: Case) -> Case:
        into[function.__name__.replace("_", "-")] = function, usual, unit
        return function

    return add


class Model(tb.Module):
    """`also` is given the model, the logits and the targets in each training step."""

    def __init__(self, net: nn.Module, also: Callable[..., object] | None = None) -> None:
        super().__init__()
        self.net, self.also = net, also

    def forward(self, batch: Batch) -> Tensor:
        return self.net(batch[0])

    def training_step(self, batch: Batch) -> Tensor:
        logits = self.net(batch[0])
        if self.also:
            self.also(self, logits, batch[1])
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 1e-3)


def batches(count: int, size: int = 32, width: int = 64) -> list[Batch]:
    distinct = [rows(size, width) for _ in range(min(count, 20))]
    return [distinct[at % len(distinct)] for at in range(count)]


def fit(model: Model, data: Any, *plugins: object, val: Any = None, epochs: int = 1) -> None:
    tb.Trainer(plugins, max_epochs=epochs, device="cpu").fit(model, data, val)


def loop(
    model: Model,
    data: Iterable[Batch],
    before: Callable[[], object] = bool,
    after: Callable[[], object] = bool,
) -> None:
    optimizer = model.configure_optimizers()
    for batch in data:
        optimizer.zero_grad()
        model.training_step(batch).backward()
        before()
        optimizer.step()
        after()


@torch.no_grad()
def mean_loss(net: nn.Module, data: Sequence[Batch]) -> float:
    net.eval()
    total = sum(F.cross_entropy(net(x), y).item() * len(y) for x, y in data)
    net.train()
    return total / sum(len(y) for _, y in data)


def deep(layers: int, width: int = 64) -> nn.Module:
    return mlp(*[width] * layers, 10)


@case(300, "steps")
def steps(size: int, _: Path) -> Pair:
    model, data = Model(deep(2)), batches(size)
    return lambda: fit(model, data), lambda: loop(model, data)


@case(3, "layers")
def epochs(size: int, _: Path) -> Pair:
    """Five epochs of 40 steps, each with a validation of ten batches."""
    model, data = Model(deep(size)), batches(40)

    def by_hand() -> None:
        for _ in range(5):
            loop(model, data)
            mean_loss(model.net, data[:10])

    return lambda: fit(model, data, val=data[:10], epochs=5), by_hand


@case(500, "batches")
def validate(size: int, _: Path) -> Pair:
    model, data, trainer = Model(deep(2)), batches(size), tb.Trainer(device="cpu")
    return lambda: trainer.validate(model, data), lambda: mean_loss(model.net, data)


@case(500, "batches")
def predict(size: int, _: Path) -> Pair:
    model, data, trainer = Model(deep(2)), batches(size), tb.Trainer(device="cpu")
    by_hand = torch.no_grad()(lambda: [model(batch) for batch in data])
    return lambda: trainer.predict(model, data), by_hand


@case(10, "names")
def names(size: int, _: Path) -> Pair:
    keys, data = [f"value{number}" for number in range(size)], batches(300)
    totals: dict[str, float] = collections.defaultdict(float)

    def log(model: Model, *_: Tensor) -> None:
        for key, value in zip(keys, torch.rand(size), strict=True):
            model.log(key, value, on_step=False, on_epoch=True)

    def add(_: Model, __: Tensor, targets: Tensor) -> None:
        for key, value in zip(keys, torch.rand(size), strict=True):
            totals[key] += value.item() * len(targets)

    return lambda: fit(Model(deep(2), log), data), lambda: loop(Model(deep(2), add), data)


@case(10, "elements")
def vector(size: int, _: Path) -> Pair:
    data, total = batches(300), torch.zeros(size, dtype=torch.float64)
    ours = Model(deep(2), lambda m, *_: m.log("v", torch.rand(size), on_step=False, on_epoch=True))
    plain = Model(deep(2), lambda _, __, y: total.add_(torch.rand(size), alpha=len(y)))
    return lambda: fit(ours, data), lambda: loop(plain, data)


@case(100, "steps")
def torchmetrics_object(size: int, _: Path) -> Pair:
    data, metric = batches(size), torchmetrics.Accuracy("multiclass", num_classes=10)

    def log(model: Model, logits: Tensor, targets: Tensor) -> None:
        metric(logits, targets)
        model.log("accuracy", metric, on_step=True, on_epoch=True)

    plain = Model(deep(2), lambda _, logits, targets: metric(logits, targets).item())
    return lambda: fit(Model(deep(2), log), data), lambda: loop(plain, data)


@case(4, "batches a window")
def accumulate(size: int, _: Path) -> Pair:
    model, data = Model(deep(2)), batches(1200)

    def by_hand() -> None:
        optimizer = model.configure_optimizers()
        for number, batch in enumerate(data, 1):
            (model.training_step(batch) / size).backward()
            if number % size == 0:
                optimizer.step()
                optimizer.zero_grad()

    return lambda: fit(model, data, Accumulate(size)), by_hand


@case(3, "layers")
def clip(size: int, _: Path) -> Pair:
    model, data = Model(deep(size)), batches(100)
    by_hand = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 1.0)
    return lambda: fit(model, data, ClipGradients(norm=1.0)), lambda: loop(model, data, by_hand)


@case(3, "layers")
def bf16(size: int, _: Path) -> Pair:
    model, data = Model(deep(size)), batches(100)
    plain = Model(model.net)
    plain.training_step = torch.autocast("cpu", torch.bfloat16)(plain.training_step)
    return lambda: fit(model, data, Precision("bf16")), lambda: loop(plain, data)


@case(2, "layers of 256")
def average(size: int, _: Path) -> Pair:
    """Five epochs of ten steps. Each validation swaps the average in."""
    model, data = Model(deep(size, 256)), batches(10, width=256)

    def by_hand() -> None:
        mean = AveragedModel(model.net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        for _ in range(5):
            loop(model, data, after=lambda: mean.update_parameters(model.net))
            mean_loss(mean, data[:1])

    return lambda: fit(model, data, WeightAverage(0.9), val=data[:1], epochs=5), by_hand


def wide() -> tuple[nn.Module, Callable[[int], list[Batch]]]:
    return mlp(784, 256, 256, 10), lambda count: batches(count, 64, 784)


@case(100_000, "numbers in a buffer")
def auto_buffer(size: int, _: Path) -> Pair:
    net, data = wide()
    net.register_buffer("table", torch.ones(size))
    model, some = Model(net), data(300)
    return lambda: fit(model, some, MicroBatch("auto")), lambda: loop(model, some)


@case(100, "steps")
def auto_list_metric(size: int, _: Path) -> Pair:
    net, data = wide()
    model, some = Model(net, lambda m, _, y: m.seen.update(y)), data(size)
    model.seen = torchmetrics.CatMetric(nan_strategy="disable")

    def fresh(work: Callable[[], None]) -> Callable[[], object]:
        return lambda: (model.seen.reset(), work())

    return fresh(lambda: fit(model, some, MicroBatch("auto"))), fresh(lambda: loop(model, some))


class Corpus(Dataset[Batch]):
    def __init__(self, objects: int) -> None:
        side = range(round(objects ** (1 / 3)))
        self.documents = [
            [[types.SimpleNamespace(word=k) for k in side] for _ in side] for _ in side
        ]
        self.rows = rows(32, 64)

    def __len__(self) -> int:
        return 32 * 1000

    def __getitem__(self, index: int) -> Batch:
        return self.rows[0][index % 32], self.rows[1][index % 32]


@case(2500, "objects")
def nested_dataset(size: int, _: Path) -> Pair:
    model, loader = Model(deep(2)), DataLoader(Corpus(size), 32)
    return lambda: fit(model, loader), lambda: loop(model, loader)


@case(2, "frozen layers of 512")
def rate_finder(size: int, _: Path) -> Pair:
    base = deep(size, 512)[:-1].requires_grad_(False)
    model, data = Model(nn.Sequential(base, nn.Linear(512, 10))), batches(100, width=512)

    def ours() -> None:
        trainer = tb.Trainer(device="cpu")
        lr_find(trainer, model, data, max_lr=1e-6, early_stop_threshold=None)

    def by_hand() -> None:
        before = copy.deepcopy(model.net[1].state_dict())
        loop(model, data)
        model.net[1].load_state_dict(before)

    return ours, by_hand
