"""A plain-PyTorch model of what each generated run should do."""

import math

import torch
from torch import nn

from support import counting
from trainbus.testing import runs
from trainbus_tools.testing._model import configure, samples

__all__ = ["Expected", "runs", "windows"]


def weights():
    return nn.ParameterList(torch.full((1, 3), n / 4, dtype=torch.float64) for n in (1, 2, 3))


def row_losses(w, x, y):
    first, second, third = (x @ p[0] for p in w)
    return (first + second.tanh() + third / 2 - y).square() / 8 + sum(p[0] @ p[0] for p in w) / 2


def windows(run):
    """Yield the batch indices of each window, going by arithmetic alone."""
    length = min(len(run.batches), run.limit or math.inf)
    factor = 1
    for epoch in range(run.epochs):
        factor = run.accumulate.get(epoch, factor)
        for start in range(0, length, factor):
            yield range(start, min(start + factor, length))


def weight_of(batch):
    return 0 if batch.fate == "skipped" else 1 if batch.weight is None else batch.weight


class Expected:
    """The plain loop, which trains on each window as one large batch."""

    def __init__(self, run, window_limit=math.inf, plan=None):
        self.run, self.w = run, weights()
        self.optimizers, self.schedulers = configure(run, list(self.w), counting)
        self.windows, self.steps, self.replays = [], 0, 0
        for window in plan or windows(run):
            if self.steps == run.max_steps or len(self.windows) == window_limit:
                break
            self.windows.append(window)
            used = [index for index in window if weight_of(run.batches[index])]
            if used and all(run.batches[index].fate == "trains" for index in used):
                self.steps += 1
                self.update(used)

    def update(self, used):
        batches = [self.run.batches[index] for index in used]
        parts = [samples(index, batch.rows) for index, batch in zip(used, batches, strict=True)]
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))
        shares = torch.tensor(
            [weight_of(b) / b.rows for b in batches for _ in range(b.rows)], dtype=x.dtype
        )
        groups = [[o] for o in self.optimizers] if self.run.separate else [self.optimizers]
        for first, *others in groups:
            own = [p for o in (first, *others) for p in o.param_groups[0]["params"]]

            def closure(own=own):
                self.replays += 1
                self.w.zero_grad()
                loss = row_losses(self.w, x, y) @ shares / shares.sum()
                loss.backward()
                if self.run.clip:
                    nn.utils.clip_grad_norm_(own, 2.0)
                return loss.detach()

            self.replays -= 1
            first.step(closure)
            for optimizer in others:
                optimizer.step()
        for scheduler in self.schedulers:
            scheduler.step()
