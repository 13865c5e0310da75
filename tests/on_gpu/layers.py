"""Models that reach cuDNN's and the fused attention kernels, and their plain loop."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F

import trainbus as tb

WIDTH, LENGTH = 64, 32


class Outputs(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Net(tb.Module):
    def __init__(self, kind, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, 1)
        self.body = {
            "linear": lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)),
            "convolution": lambda: nn.Sequential(
                nn.Conv1d(LENGTH, 64, 3, padding=1), nn.Dropout(dropout), nn.Conv1d(64, LENGTH, 1)
            ),
            "attention": lambda: nn.TransformerEncoderLayer(
                WIDTH, 2, 128, dropout, "gelu", batch_first=True
            ),
            "lstm": lambda: Outputs(WIDTH, WIDTH, 2, batch_first=True, dropout=dropout),
        }[kind]()

    def hidden(self, x):
        return self.body(x)

    def loss(self, batch):
        return F.mse_loss(self.head(self.hidden(batch[0]).tanh()).float(), batch[1])

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


def batches(count=6, size=16):
    x = torch.randn(count * size, LENGTH, WIDTH, generator=torch.Generator().manual_seed(1))
    return list(zip(x.split(size), x[..., :3].sum(2, True).sin().split(size), strict=True))


def weights(model):
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])


def plain(model, data, epochs=1, accumulate=1, dtype=None):
    """Return the weights, and each update's loss."""
    optimizer, losses = model.cuda().configure_optimizers(), []
    for at in [*range(0, len(data), accumulate)] * epochs:
        optimizer.zero_grad()
        losses.append(0)
        for batch in data[at : at + accumulate]:
            with torch.autocast("cuda", dtype) if dtype else contextlib.nullcontext():
                loss = model.loss([field.cuda() for field in batch]) / accumulate
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
    return weights(model), losses


def fitted(model, data, plugins=(), val=None, **limits):
    trainer, seen = tb.Trainer(plugins, device="cuda", **(limits or {"max_epochs": 1})), []
    trainer.on("metrics_ready", fork=False)(lambda rows: seen.extend(rows))
    trainer.fit(model, data, val)
    return weights(model), [row["values"]["loss_step"] for row in seen if row["scope"] == "step"]


def gap(found, expected, kind):
    """Return the distance between two results, over the distance that training moved."""
    return float((found - expected).norm() / (expected - weights(Net(kind))).norm())
