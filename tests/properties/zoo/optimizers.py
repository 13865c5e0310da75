"""Jobs that differ in their optimizers, schedules and stages."""

import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from properties.zoo.job import EPOCHS, Job, mlp


class Plateau(Job):
    def __init__(self):
        super().__init__()
        self.net = mlp(4, 1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}

    def plain(self, loop, train):
        made = self.configure_optimizers()
        for _ in range(EPOCHS):
            made["lr_scheduler"].step(self.plain_epoch(loop, train, made["optimizer"]))


class QuasiNewton(Job):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def optimizer(self):
        return torch.optim.LBFGS(self.parameters(), 0.2, max_iter=2, history_size=3)

    def plain(self, loop, train):
        optimizer = self.optimizer()

        def closure(window, first):
            return loop.backward(window, self.loss, optimizer, logged=next(first, False))

        for _ in range(EPOCHS):
            for window in loop.windows(train):
                optimizer.step(functools.partial(closure, window, iter([True])))
                loop.end_step()
            loop.end_epoch()


class SparseEmbeddings(Job):
    """Two optimizers share the loss."""

    unsuited = Job.unsuited | {"sweep"}

    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(30, 4, sparse=True), mlp(4, 1)

    def rows(self, count):
        return TensorDataset(torch.randint(30, (count, 2)), torch.randn(count, 1, dtype=self.dtype))

    def loss(self, batch):
        return F.mse_loss(self.head(self.items(batch[0]).prod(1)), batch[1])

    def configure_optimizers(self):
        sparse = torch.optim.SparseAdam(self.items.parameters(), 0.05)
        return [sparse, torch.optim.Adam(self.head.parameters(), 0.05)]

    def plain(self, loop, train):
        sparse, dense = self.configure_optimizers()
        for _ in range(EPOCHS):
            for window in loop.windows(train):
                loop.backward(window, self.loss, sparse, dense)
                sparse.step()
                dense.step()
                loop.end_step()
            loop.end_epoch()


class TwoStages(Job):
    """The head trains alone for an epoch. Then a second fit trains all, with a new optimizer."""

    limits = {"max_epochs": 1}

    def __init__(self):
        super().__init__()
        self.net = mlp(4, 1)
        self.net[0].requires_grad_(False)

    def unfreeze(self):
        self.net.requires_grad_(True)
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters()}]
        optimizer = torch.optim.SGD(groups, 0.1, momentum=0.5)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def fits(self, trainer, train, val):
        yield trainer.fit(self, train, val)
        trainer.max_epochs = EPOCHS
        yield trainer.fit(self, train, val, optimizers=self.unfreeze())

    def plain(self, loop, train):
        self.plain_epoch(loop, train, self.optimizer())
        optimizer, schedule = self.unfreeze()
        for _ in range(1, EPOCHS):
            self.plain_epoch(loop, train, optimizer)
            schedule.step()


JOBS = [Plateau, QuasiNewton, SparseEmbeddings, TwoStages]
