"""A small model of padded text, its data, and the plain loop, all in float64."""

import random

import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

import trainbus as tb

VOCABULARY, PAD = 12, 3
TASKS = ("sequences", "tokens", "pairs")


def padded(rows, value, width=None):
    width = width or max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows])


def batch_of(task, lengths, seed=0, width=None):
    draw = random.Random(seed)

    def words(count):
        return [draw.randrange(PAD + 1, VOCABULARY) for _ in range(count)]

    rows = [words(length) for length in lengths]
    batch = {
        "input_ids": padded(rows, PAD, width),
        "attention_mask": padded([[1] * n for n in lengths], 0, width),
    }
    if task == "sequences":
        return batch | {"labels": torch.tensor(words(len(rows)))}
    if task == "pairs":
        return batch | {"labels": padded([words(draw.randint(1, 7)) for _ in rows], -100)}
    return batch | {"labels": padded([words(length) for length in lengths], -100, width)}


def data(task="sequences", sizes=(6, 6, 6, 6, 3), seed=0):
    draw = random.Random(seed)
    lengths = ([draw.choice([1, 2, 3, 5, 9, 14]) for _ in range(size)] for size in sizes)
    return [batch_of(task, each, seed + at) for at, each in enumerate(lengths)]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.5)


class Text(tb.Module):
    """It classifies sequences, tags tokens, or writes a second sequence. It finds PAD by value."""

    def __init__(self, task="sequences", weighted=None, configure=sgd, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(VOCABULARY, 4), nn.Embedding(32, 4)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(4, VOCABULARY)
        self.task, self._configure = task, configure
        self.weighted = task != "sequences" if weighted is None else weighted
        self.double()

    def forward(self, batch):
        tokens = batch["input_ids"]
        hidden = self.dropout(self.words(tokens) + self.places.weight[: tokens.shape[1]])
        summary = self.pool(hidden.tanh(), batch["attention_mask"].bool() | (tokens != PAD))
        if self.task == "sequences":
            return self.head(summary)
        if self.task == "pairs":
            hidden = self.places.weight[: batch["labels"].shape[1]]
        return self.head(hidden * summary[:, None])

    def pool(self, hidden, mask):
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def loss(self, batch):
        logits, labels = self(batch).flatten(0, -2), batch["labels"].flatten()
        return F.cross_entropy(logits, labels), (labels >= 0).sum().item()

    def training_step(self, batch):
        loss, count = self.loss(batch)
        self.log("loss", loss, on_step=False, batch_size=count)
        return {"loss": loss, "loss_weight": count} if self.weighted else loss

    def validation_step(self, batch):
        loss, count = self.loss(batch)
        self.log("val_loss", loss, batch_size=count)
        self.log("length", batch["attention_mask"].sum(1).double().mean())
        return {"loss": loss, "loss_weight": count}

    def configure_optimizers(self):
        return self._configure(self.parameters())


class Counting(Text):
    """It also keeps a buffer and a torchmetrics object."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.register_buffer("rows", torch.zeros(()))
        self.tokens = torchmetrics.SumMetric()

    def training_step(self, batch):
        self.rows += len(batch["input_ids"])
        self.tokens.update(batch["attention_mask"].sum())
        self.log("tokens", self.tokens, on_step=False)
        return super().training_step(batch)


def plain(model, batches, window=1, epochs=1):
    """Train `model` on the batches as they are, and return the last epoch's mean loss."""
    optimizer = model.configure_optimizers()
    for _ in range(epochs):
        seen = []
        for start in range(0, len(batches), window):
            tries = []

            def closure(own=batches[start : start + window], tries=tries):
                optimizer.zero_grad()
                with torch.enable_grad():
                    tries.append(losses := [model.loss(batch) for batch in own])
                    weighted = [(loss, count if model.weighted else 1) for loss, count in losses]
                    mean = sum(loss * n for loss, n in weighted) / sum(n for _, n in weighted)
                    mean.backward()
                return mean

            optimizer.step(closure)
            seen += tries[0]
    return sum(loss.item() * count for loss, count in seen) / sum(count for _, count in seen)


class Watch:
    """Notes the notices, and the shapes of the training passes that count."""

    traits = tb.Traits(order_free=True)

    def __init__(self):
        self.shapes, self.notices = [], []

    def training_step(self, trainer, batch):
        if not trainer.updates.replaying:
            self.shapes.append(tuple(batch["input_ids"].shape))

    def notice(self, message):
        self.notices.append(message)


def shapes_in(model):
    """Return a list that gains the shape of the tokens of each forward pass."""
    shapes = []
    model.words.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes
