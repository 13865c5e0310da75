"""What a user would write by hand in place of the plugins. It uses nothing of trainbus."""

import contextlib
import copy
import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from properties.zoo.job import PASS

NORM, DECAY = 0.5, 0.75


@contextlib.contextmanager
def same_random_state(device):
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng([] if device == "cpu" else [0], device_type=device):
        yield
    random.setstate(python)
    np.random.set_state(numpy)  # noqa: NPY002


def mean(pairs):
    return sum(value * count for value, count in pairs) / sum(count for _, count in pairs)


def part(batch, index, parts):
    if isinstance(batch, dict):
        return {name: field.chunk(parts)[index] for name, field in batch.items()}
    return [field.chunk(parts)[index] for field in batch]


class Loop:
    """The parts of a plain loop that depend on the set-up, and the record of what it did."""

    def __init__(self, job, val, setup, rank, stops):
        self.job, self.val, self.setup, self.rank, self.stops = job, val, setup, rank, stops
        self.step = self.epoch = 0
        self.average = None
        self.rows = []
        self.validated = {}  # By step: the loss, and the weights that gave it.
        self.exact = setup.ranks == 1 and not setup.cuts
        self._step_losses, self._epoch_losses = [], []

    def windows(self, data):
        batches, ranks = iter(data), self.setup.ranks
        if ranks > 1 and isinstance(data, DataLoader):
            batches = (part(batch, self.rank, ranks) for batch in batches)
        elif isinstance(data, list):
            batches = itertools.islice(batches, self.rank, None, ranks)
        while window := list(itertools.islice(batches, self.setup.accumulate)):
            yield self._moved(window)

    def backward(self, window, loss_of, *optimizers, logged=True):
        """Leave the clipped gradient of the window's mean loss, and return that loss."""
        passes = self._passes(window)
        counts = [self.job.count(batch) for batch in passes]
        total, whole = sum(self._gather(sum(counts))), 0
        self.exact &= len(set(counts)) == 1
        for optimizer in optimizers:
            optimizer.zero_grad()
        for batch, count in zip(passes, counts, strict=True):
            with self._precision():
                loss = loss_of(batch)
            share = loss / (total / count)
            share.backward()
            whole += share.detach()
            if logged:
                self._step_losses.append((loss.item(), count))
        parameters = [p for o in optimizers for group in o.param_groups for p in group["params"]]
        if self.setup.ranks > 1:
            self._add_up_gradients(parameters)
        if "clip" in self.setup.plugins:
            self._clip([p for p in parameters if p.grad is not None])
        return sum(self._gather(whole))

    def end_step(self):
        self.step += 1
        self._row("train", "step", loss_step=mean(self._step_losses))
        self._epoch_losses += self._step_losses
        self._step_losses = []
        if "average" in self.setup.plugins:
            weights = [p.detach().clone() for p in self.job.parameters()]
            pairs = zip(self.average or weights, weights, strict=True)
            self.average = [old.lerp(new, 1 - DECAY) for old, new in pairs]
        if self.step in self.stops:  # A stopped fit validates its last weights.
            self.validate()

    def validate(self):
        if self.step not in self.validated:
            self.validated[self.step] = self._evaluate()
            self._row("validate", "epoch", val_loss=self.validated[self.step][0])
        return self.validated[self.step][0]

    def end_epoch(self):
        loss = self.validate()
        losses = [pair for own in self._gather(self._epoch_losses) for pair in own]
        self._row("train", "epoch", loss_epoch=mean(losses))
        self._epoch_losses, self.epoch = [], self.epoch + 1
        return loss

    @torch.no_grad()
    def _evaluate(self):
        twin = copy.deepcopy(self.job).to(self.setup.device).eval()  # `to` packs an RNN again.
        twin.load_state_dict(self._gather(twin.state_dict())[0])
        for parameter, average in zip(twin.parameters(), self.average or [], strict=False):
            parameter.copy_(average)
        weights = copy.deepcopy(twin.state_dict())
        with same_random_state(self.setup.device), self._precision():
            batches = self._moved(list(self.val)[self.rank :: self.setup.ranks])
            own = [(twin.held_out_loss(b).item(), twin.count(b)) for b in batches]
        return mean([pair for pairs in self._gather(own) for pair in pairs]), weights

    def _moved(self, batches):
        return tree_map(lambda field: field.to(self.setup.device), batches)

    def _passes(self, batches):
        if not (self.job.noisy and "micro-batch" in self.setup.plugins):
            return batches
        return [
            list(fields)
            for batch in batches
            for fields in zip(*(field.split(PASS) for field in batch), strict=True)
        ]

    def _precision(self):
        enabled = "bf16" in self.setup.plugins
        return torch.autocast(self.setup.device, torch.bfloat16, enabled, cache_enabled=False)

    def _clip(self, parameters):
        for parameter in parameters:
            if parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        values = [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters]
        scale = (NORM / (torch.nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1)
        for value in values:
            value.mul_(scale)

    def _add_up_gradients(self, parameters):
        everyones = self._gather([p.grad for p in parameters])
        for parameter, *gradients in zip(parameters, *everyones, strict=True):
            used = [gradient for gradient in gradients if gradient is not None]
            parameter.grad = sum(used[1:], used[0]) if used else None

    def _gather(self, value):
        values = [value] * self.setup.ranks
        if self.setup.ranks > 1:
            dist.all_gather_object(values, value)
        return values

    def _row(self, stage, scope, **values):
        self.rows += [((stage, scope, self.epoch, self.step, n), v) for n, v in values.items()]
