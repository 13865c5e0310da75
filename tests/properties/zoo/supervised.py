"""Jobs that differ in their layers and losses."""

import numpy as np
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from properties.zoo.job import CUTS, EPOCHS, PASS, Job, mlp
from trainbus_batching import MicroBatch


class BatchNormAndDropout(Job):
    """It has a one-cycle schedule, which is sized by the trainer."""

    unsuited = CUTS

    def __init__(self):
        super().__init__()
        layers = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3)
        self.net = nn.Sequential(*layers, nn.Linear(6, 1))

    def configure_optimizers(self):
        optimizer = self.optimizer()
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": cycle, "interval": "step"}

    def plain(self, loop, train):
        optimizer, steps = self.optimizer(), EPOCHS * -(-len(train) // loop.setup.accumulate)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps)
        for _ in range(EPOCHS):
            for window in loop.windows(train):
                loop.backward(window, self.loss, optimizer)
                optimizer.step()
                cycle.step()
                loop.end_step()
            loop.end_epoch()


class Experts(Job):
    """There are more experts than rows, so each update leaves some with no gradient."""

    unsuited = CUTS

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 6), nn.ModuleList(mlp(4, 1) for _ in range(6))

    def loss(self, batch):
        x, y = batch
        scores = self.router(x).softmax(1)
        gates, chosen = scores.max(1, keepdim=True)
        output = torch.zeros_like(y)
        for index in chosen.unique().tolist():
            rows = chosen[:, 0] == index
            output[rows] = (gates[rows] * self.experts[index](x[rows])).to(y.dtype)
        load = F.one_hot(chosen[:, 0], 6).to(x.dtype).mean(0)
        return F.mse_loss(output, y) + 0.1 * 6 * (load * scores.mean(0)).sum()


class RareClass(Job):
    """torch divides a loss with class weights by the sum of its rows' weights."""

    unsuited = CUTS

    def __init__(self):
        super().__init__()
        self.net = mlp(4, 2)
        self.register_buffer("class_weights", torch.tensor([1.0, 5.0]))

    def loss(self, batch):
        return F.cross_entropy(
            self.net(batch[0]), (batch[1][:, 0] > 0.8).long(), self.class_weights
        )


class Contrastive(Job):
    def __init__(self):
        super().__init__()
        self.encoder, self.log_scale = mlp(4, 3), nn.Parameter(torch.ones(()))

    def rows(self, count):
        x = torch.randn(count, 4, dtype=self.dtype)
        return TensorDataset(x, x + torch.randn_like(x) / 2)

    def loss(self, batch):
        left, right = (F.normalize(self.encoder(view)) for view in batch)
        partners = torch.arange(len(left), device=left.device)
        return F.cross_entropy(left @ right.T * self.log_scale.exp(), partners)

    def micro_batch(self):
        return MicroBatch(PASS, around="encoder")


class QuantizationAware(Job):
    """The observers write to their buffers in validation too."""

    unsuited = CUTS

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 1)
        self.weights, self.activations = FakeQuantize(), FakeQuantize()

    def _apply(self, convert):
        """torch's fake quantization needs its scales in float32."""
        super()._apply(convert)
        self.weights.float(), self.activations.float()
        return self

    def loss(self, batch):
        hidden = F.linear(batch[0], self.weights(self.first.weight), self.first.bias)
        return F.mse_loss(self.last(self.activations(hidden.tanh().to(self.dtype))), batch[1])


class Distillation(Job):
    """The teacher stays in eval mode, and the step mixes rows with a share that numpy draws."""

    unsuited = CUTS

    def __init__(self):
        super().__init__()
        layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 3)
        self.teacher, self.net = nn.Sequential(*layers).requires_grad_(False).eval(), mlp(4, 3)

    def loss(self, batch):
        x = batch[0].lerp(batch[0].roll(1, 0), np.random.beta(2, 2))  # noqa: NPY002
        return F.cross_entropy(self.net(x), self.teacher(x).softmax(1))


JOBS = [BatchNormAndDropout, Experts, RareClass, Contrastive, QuantizationAware, Distillation]
