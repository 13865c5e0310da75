"""Jobs on padded text, and jobs in which each batch follows from the last."""

import copy
import itertools
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import StackDataset, TensorDataset

from properties.zoo.job import BATCH, CUTS, EPOCHS, Job, mlp
from trainbus_batching import Regroup
from trainbus_resume import Saved


def padded_text(count):
    return torch.randint(1, 9, (count, 10)) * (torch.arange(10) < torch.randint(2, 11, (count, 1)))


class LanguageModel(Job):
    """The loss is a mean over tokens, and the head is tied to the embedding."""

    unsuited = frozenset()
    weighted = True

    def __init__(self):
        super().__init__()
        self.words, self.mixer = nn.Embedding(9, 4), nn.Conv1d(4, 4, 2, padding=1)
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.words.weight

    def rows(self, count):
        ids = padded_text(count)
        return StackDataset(input_ids=ids, attention_mask=ids > 0, labels=ids.where(ids > 0, -100))

    def count(self, batch):
        return int((batch["labels"][:, 1:] != -100).sum())

    def loss(self, batch):
        hidden = self.mixer(self.words(batch["input_ids"]).mT).mT[:, :-2].tanh()
        return F.cross_entropy(self.head(hidden).flatten(0, 1), batch["labels"][:, 1:].flatten())

    def training_step(self, batch):
        loss, tokens = self.loss(batch), self.count(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=tokens)
        return {"loss": loss, "loss_weight": tokens}

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), batch_size=self.count(batch))


class LowRankAdapter(Job):
    """It classifies padded text, and its checkpoints leave the frozen base out."""

    unsuited = frozenset()
    checkpoint_options = {"frozen": False}

    def __init__(self):
        super().__init__()
        self.words, self.base = nn.Embedding(9, 4), nn.Linear(4, 3)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.zeros(2, 3))

    def rows(self, count):
        ids = padded_text(count)
        return TensorDataset(ids, ids[:, 0] % 3)

    def loss(self, batch):
        words, mask = self.words(batch[0]), (batch[0] > 0)[..., None]
        hidden = (self.base(words) + words @ self.down @ self.up).tanh()
        return F.cross_entropy((hidden * mask).sum(1) / mask.sum(1), batch[1])

    def regroup(self):
        return Regroup(mask=lambda batch: batch[0] > 0, pass_cost=1)


class CarriedState(Job):
    """Truncated backpropagation through time: each row goes on in the next batch."""

    unsuited = CUTS

    def __init__(self):
        super().__init__()
        self.cell, self.head, self.hidden = nn.GRU(1, 4, batch_first=True), nn.Linear(4, 1), None

    def data(self, rows, batch_size, **order):
        waves = (torch.rand(BATCH, 1, 1, dtype=self.dtype) * torch.arange(17)[:, None]).sin()
        chunks = list(zip(waves[:, :-1].split(2, 1), waves[:, 1:].split(2, 1), strict=True))
        return chunks[:6], chunks[6:]

    def loss(self, batch):
        output, hidden = self.cell(batch[0], self.hidden)
        self.hidden = hidden.detach()
        return F.mse_loss(self.head(output), batch[1])

    def held_out_loss(self, batch):
        return F.mse_loss(self.head(self.cell(batch[0])[0]), batch[1])

    def epoch_start(self):
        self.hidden = None

    def plain(self, loop, train):
        optimizer = self.optimizer()
        for _ in range(EPOCHS):
            self.hidden = None
            self.plain_epoch(loop, train, optimizer)


class Experience:
    """An agent walks along a line. Each batch is one more move, and a sample of the last eight."""

    live = True

    def __init__(self, agent):
        self.agent, self.place, self.memory = agent, 0.0, []

    def __iter__(self):
        while True:
            start, action = self.place, self.agent.act(self.place)
            self.place = max(-1.0, min(1.0, start + (action - 0.5) / 2))
            self.memory = [*self.memory[-7:], [start, action, self.place]]
            rows = torch.tensor(random.choices(self.memory, k=BATCH), dtype=self.agent.dtype)
            yield rows.split(1, dim=1)

    def state_dict(self):
        return {"place": self.place, "memory": self.memory}

    def load_state_dict(self, state):
        vars(self).update(state)


class QLearning(Job):
    limits = {"max_steps": 12, "validate_every": 4}

    def __init__(self):
        super().__init__()
        self.values, self.exploration = mlp(1, 2), 0.9
        self.target = copy.deepcopy(self.values).requires_grad_(False)

    def data(self, rows, batch_size, **order):
        places = torch.linspace(-1, 1, 8, dtype=self.dtype)[:, None].split(BATCH)
        return Experience(self), [(x, torch.ones_like(x), x + 0.25) for x in places]

    @torch.no_grad()
    def act(self, place):
        if random.random() < self.exploration:
            return random.randrange(2)
        return int(self.values(torch.tensor([place], **self.like)).argmax())

    def loss(self, batch):
        start, action, end = batch
        worth = end + 0.9 * self.target(end).amax(1, keepdim=True)
        return F.smooth_l1_loss(self.values(start).gather(1, action.long()), worth)

    def window_end(self):
        self.exploration *= 0.8

    @torch.no_grad()
    def after_optimizer_step(self):
        for target, own in zip(self.target.parameters(), self.values.parameters(), strict=True):
            target.lerp_(own, 0.2)

    def own_plugins(self, train):
        return [Saved(experience=train)]

    def plain(self, loop, train):
        optimizer = self.optimizer()
        for window in itertools.islice(loop.windows(train), 12):
            loop.backward(window, self.loss, optimizer)
            optimizer.step()
            self.after_optimizer_step()
            self.exploration *= 0.8
            loop.end_step()
            if loop.step % 4 == 0:
                loop.validate()


JOBS = [LanguageModel, LowRankAdapter, CarriedState, QLearning]
