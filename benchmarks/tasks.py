"""Small models on real data: digits, Fashion-MNIST, and the fortunes as text."""

import functools
import gzip
import os
from collections.abc import Callable
from pathlib import Path

import attrs
import torch
from torch import Tensor, nn

Split = tuple[Tensor, Tensor]
CONTEXT = 32


def _debian(variable: str, default: str, package: str) -> Path:
    folder = Path(os.environ.get(variable, default))
    if not folder.is_dir():
        raise SystemExit(f"{folder} is missing. Install Debian's {package}, or set {variable}.")
    return folder


@functools.cache
def digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits  # noqa: PLC0415 (the step benchmarks do without it)

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = (images[order] / 16).float().view(-1, 1, 8, 8), labels[order]
    return (x[:1300], y[:1300]), (x[1300:], y[1300:])


@functools.cache
def fashion() -> tuple[Split, Split]:
    folder = _debian("FASHION_MNIST", "/usr/share/datasets/fashion-mnist", "dataset-fashion-mnist")

    def read(name: str, header: int) -> Tensor:
        raw = bytearray(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(raw, dtype=torch.uint8, offset=header)

    def split(prefix: str, count: int) -> Split:
        images = read(f"{prefix}-images-idx3", 16).view(-1, 1, 28, 28)[:count] / 255
        return images, read(f"{prefix}-labels-idx1", 8)[:count].long()

    return split("train", 20_000), split("t10k", 4000)


@functools.cache
def fortunes() -> tuple[Split, Split]:
    folder = _debian("FORTUNES", "/usr/share/games/fortunes", "fortunes")
    raw = b"".join((folder / name).read_bytes() for name in ("people", "science", "wisdom", "work"))
    text = torch.frombuffer(bytearray(raw), dtype=torch.uint8).long().clamp(max=127)
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return (rows[500:, :-1], rows[500:, 1:]), (rows[:500, :-1], rows[:500, 1:])


def mlp(side: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(side * side, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn(side: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, 1 if side == 8 else 2, 1), nn.ReLU(),
        nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(),
        nn.Flatten(), nn.Linear(16 * (16 if side == 8 else 49), 10),
    )  # fmt: skip


class Transformer(nn.Module):
    """A causal model of bytes. It returns logits as (batch, class, position)."""

    def __init__(self, width: int = 48, layers: int = 2) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, width), nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.places.weight
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits.transpose(1, 2)


@attrs.frozen
class Task:
    data: Callable[[], tuple[Split, Split]]
    network: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    batch_size: int = 64

    @property
    def is_text(self) -> bool:
        return self.data is fortunes


_MOMENTUM = functools.partial(torch.optim.SGD, momentum=0.9)

TASKS = {
    "digits MLP, Adam": Task(digits, lambda: mlp(8), torch.optim.Adam),
    "digits CNN, SGD with momentum": Task(digits, lambda: cnn(8), _MOMENTUM),
    "Fashion MLP, SGD with momentum": Task(fashion, lambda: mlp(28), _MOMENTUM),
    "Fashion MLP, Adam": Task(fashion, lambda: mlp(28), torch.optim.Adam),
    "Fashion CNN, AdamW": Task(fashion, lambda: cnn(28), torch.optim.AdamW),
    "text transformer, AdamW": Task(fortunes, Transformer, torch.optim.AdamW, 16),
}
