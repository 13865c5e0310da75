"""What the speed benchmark trains, described apart from any engine."""

import functools
import time
from collections.abc import Callable, Iterator

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tasks import CONTEXT, Transformer

Batch = tuple[Tensor, Tensor]
NAMES = [f"value{number}" for number in range(10)]


class Timed:
    """Batches in memory. It takes the time itself, so no engine's set-up is counted."""

    def __init__(self, batches: list[Batch], warm_up: int) -> None:
        self._batches, self._warm_up = batches, warm_up
        self.seconds_a_batch = 0.0

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        first, last = self._warm_up, len(self) - self._warm_up
        yield from self._batches[:first]
        began = self._now()
        yield from self._batches[first:last]
        self.seconds_a_batch = (self._now() - began) / (last - first)
        yield from self._batches[last:]

    def _now(self) -> float:
        """Return the CPU time, or on an accelerator the wall time once its queue is empty."""
        if (device := self._batches[0][0].device).type == "cpu":
            return time.process_time()
        torch.get_device_module(device).synchronize()
        return time.perf_counter()


@attrs.frozen
class Work:
    """`logged` gives the ten values of a step. Every loop computes them, the plain one too."""

    layers: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    batch: Callable[[], Batch]
    batches: int
    logged: Callable[[Tensor, Tensor], list[Tensor]] | None = None
    listeners: int = 0
    accumulate: int = 1
    clip: float | None = None
    csv: bool = False
    device: str = "cpu"

    def network(self) -> nn.Module:
        torch.manual_seed(0)
        return self.layers().to(self.device)

    @functools.cached_property
    def _data(self) -> list[Batch]:
        torch.manual_seed(1)
        drawn = [self.batch() for _ in range(min(100, self.batches))]
        distinct = [(x.to(self.device), y.to(self.device)) for x, y in drawn]
        return [distinct[at % len(distinct)] for at in range(self.batches + 8)]

    def data(self) -> Timed:
        return Timed(self._data, warm_up=4)

    def forward(self, net: nn.Module, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        logits = net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        return loss, [] if self.logged is None else self.logged(logits, loss)


def mlp(*widths: int) -> nn.Module:
    layers = (nn.Linear(a, b) for a, b in zip(widths, widths[1:], strict=False))  # noqa: RUF007
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def rows(count: int, width: int) -> Batch:
    return torch.randn(count, width), torch.randint(10, (count,))


def text() -> Batch:
    return torch.randint(128, (4, CONTEXT)), torch.randint(128, (4, CONTEXT))


def statistics_of(logits: Tensor, loss: Tensor) -> list[Tensor]:
    """The loss, and nine different numbers that two operations make."""
    return [loss, *logits.detach().mean(0).unbind()[:9]]


SMALL = Work(
    lambda: mlp(64, 64, 10), functools.partial(torch.optim.SGD, lr=0.01), lambda: rows(32, 64), 600
)
WIDE = Work(lambda: mlp(784, 256, 256, 10), torch.optim.AdamW, lambda: rows(32, 784), 100)
TRANSFORMER = Work(lambda: Transformer(128, 4), torch.optim.AdamW, text, 24)
