"""What the jobs share. Each is a model with two scripts: one for a trainer, and a plain loop."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb
from trainbus_batching import MicroBatch, Regroup

BATCH, PASS, EPOCHS = 4, 2, 3
CUTS = frozenset({"micro-batch", "regroup"})


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


class Job(tb.Module):
    """A job with one loss and one optimizer, on rows of four numbers and a target."""

    # What trainbus may refuse for this job. Whatever it accepts must still be exact.
    unsuited = frozenset({"regroup"})
    # The step draws noise, so a cut is compared with a plain loop that makes the same passes.
    noisy = False
    # Batches have different weights even if they have the same number of rows.
    weighted = False
    limits = {"max_epochs": EPOCHS}
    checkpoint_options = {}

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def count(self, batch):
        """Return the number of things that the loss is a mean of."""
        return len(batch[0])

    def held_out_loss(self, batch):
        return self.loss(batch)

    def rows(self, count):
        x = torch.randn(count, 4, dtype=self.dtype)
        return TensorDataset(x, x.sum(1, keepdim=True).sin())

    def data(self, rows, batch_size, **order):
        return DataLoader(self.rows(rows), batch_size, **order), DataLoader(self.rows(6), BATCH)

    @property
    def dtype(self):
        return next(self.parameters()).dtype

    @property
    def like(self):
        """The options that put a new tensor beside the weights."""
        return {"dtype": self.dtype, "device": next(self.parameters()).device}

    # With a trainer.

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.held_out_loss(batch))

    def configure_optimizers(self):
        return self.optimizer()

    def optimizer(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.05)

    def own_plugins(self, train):
        return []

    def micro_batch(self):
        return MicroBatch(PASS)

    def regroup(self):
        return Regroup(pass_cost=1)

    def fits(self, trainer, train, val):
        """Run the script, and pause after each fit so that a stopped script can end."""
        yield trainer.fit(self, train, val)

    # Without one.

    def plain(self, loop, train):
        optimizer = self.optimizer()
        for _ in range(EPOCHS):
            self.plain_epoch(loop, train, optimizer)

    def plain_epoch(self, loop, train, optimizer):
        for window in loop.windows(train):
            loop.backward(window, self.loss, optimizer)
            optimizer.step()
            loop.end_step()
        return loop.end_epoch()
