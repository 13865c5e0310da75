"""The twelve techniques in plain PyTorch, and the model and data that they train."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import trainbus as tb

EPOCHS = 2


def network(norm=False, seed=0):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(6) if norm else nn.Identity()
    layers = nn.Conv1d(3, 6, 1), nn.Tanh(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), middle
    return Sequences(*layers, nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))


class Sequences(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(1, 2))


def data(rank=0, spike=False):
    """Return eight batches of sequences, whose lengths vary, with one-hot classes."""
    generator, batches = torch.Generator().manual_seed(rank), []
    for at in range(8):
        x = torch.randn(4, 3 + (at * (2 + rank)) % 5, 3, generator=generator)
        y = F.one_hot((x.sum((1, 2)) > 0).long(), 2).float()
        batches.append((x, y * 50 if spike and (at, rank) == (6, 0) else y))
    return batches


def tokens(batch):
    return batch[0].shape[0] * batch[0].shape[1]


def sgd(net):
    return torch.optim.SGD([p for p in net.parameters() if p.requires_grad], 0.2, momentum=0.5)


class Classifier(tb.Module):
    def __init__(self, norm=False):
        super().__init__()
        self.net = network(norm)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        logits = self.net(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits}

    def configure_optimizers(self):
        return sgd(self.net)


class Loop:
    """The parts of a hand-written loop, with accumulation, autocast and an average over ranks."""

    def __init__(self, net, batches, accumulate, bf16, ranks):
        self.net, self.batches, self.accumulate = net, batches, accumulate
        self.bf16, self.ranks, self.optimizer = bf16, ranks, sgd(net)

    def windows(self, is_full=None):
        for _ in range(EPOCHS):
            left = list(self.batches)
            while self.total(len(left)):
                window = []
                while left and len(window) < self.accumulate:
                    window.append(left.pop(0))
                while left and is_full and not is_full(window):
                    window.append(left.pop(0))
                yield window

    def total(self, value):
        value = torch.as_tensor(value).clone()
        if self.ranks > 1:
            dist.all_reduce(value)
        return value

    def backward(self, window, extra=None, local=False):
        """Leave the mean gradient of the window's batches, and return their mean loss."""
        self.net.zero_grad()
        count, losses = len(window) if local else self.total(len(window)).item(), 0.0
        for x, y in window:
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
                loss = F.cross_entropy(logits := self.net(x), y)
                loss = loss + extra(x, logits) if extra else loss
            (loss / (count if local else count / self.ranks)).backward()
            losses += loss.item()
        for p in () if local else filter(lambda p: p.requires_grad, self.net.parameters()):
            p.grad = self.total(torch.zeros_like(p) if p.grad is None else p.grad) / self.ranks
        return self.total(losses).item() / count

    def update(self, window, **options):
        loss = self.backward(window, **options)
        self.optimizer.step()
        return loss

    def average(self):
        for p in self.net.parameters():
            p.data = self.total(p.data) / self.ranks


def mixup(loop):
    for window in loop.windows():
        mixed = []
        for batch in window:
            share, order = torch.distributions.Beta(0.4, 0.4).sample().item(), torch.randperm(4)
            mixed.append([share * part + (1 - share) * part[order] for part in batch])
        loop.update(mixed)


def distillation(loop):
    teacher = network(seed=7)

    def divergence(x, logits):
        soft = F.softmax(teacher(x).detach() / 2, -1)
        return 3.0 * 4 * F.kl_div(F.log_softmax(logits / 2, -1), soft, reduction="batchmean")

    for window in loop.windows():
        loop.update(window, extra=divergence)


def pruning(loop):
    masks = {p: torch.ones_like(p) for p in loop.net.parameters() if p.ndim > 1}
    for step, window in enumerate(loop.windows(), 1):
        loop.update(window)
        for weight, mask in masks.items():
            weight.data *= mask
            if share := {2: 0.5 * (1 - 0.6**3), 4: 0.5 * (1 - 0.2**3), 5: 0.5}.get(step):
                limit = weight.abs().flatten().kthvalue(int(share * weight.numel())).values
                weight.data *= mask.copy_(weight.abs() > limit)


def curriculum(loop):
    for window, length in zip(loop.windows(), [1, 1, 2, 3, 4, *[None] * 99], strict=False):
        loop.update([(x[:, :length], y) for x, y in window])


def sharpness_aware(loop):
    for window in loop.windows():
        loop.backward(window)
        before = copy.deepcopy(loop.net.state_dict())
        norm = torch.stack([p.grad.norm() for p in loop.net.parameters()]).norm()
        for p in loop.net.parameters():
            p.data += p.grad * (0.3 / norm)
        loop.backward(window)
        loop.net.load_state_dict(before)
        loop.optimizer.step()


def token_budget(loop):
    for window in loop.windows(lambda window: sum(map(tokens, window)) >= 44 / loop.ranks):
        loop.update(window)


def batch_ramp(loop):
    sizes = iter([1, 2, 2, *[3] * 99])
    for window in loop.windows():
        loop.update(window)
        loop.accumulate = next(sizes)


def noise_scale(loop):
    """Return the paper's estimate, from the gradients of each batch and of its window."""

    def square():
        return sum(p.grad.square().sum().item() for p in loop.net.parameters())

    noise = signal = 0.0
    for window in loop.windows():
        squares = []
        for batch in window:
            loop.backward([batch], local=True)
            squares.append(square())
        loop.update(window)
        if (n := loop.total(len(window)).item()) > 1:
            small, large = loop.total(sum(squares)).item() / n, square()
            noise = 0.9 * noise + (small - large) / (1 - 1 / n)
            signal = 0.9 * signal + (n * large - small) / (n - 1)
    return noise / signal if signal else None


def unfreezing(loop):
    loop.optimizer = sgd(loop.net[7])
    for step, window in enumerate(loop.windows()):
        if step in (2, 4):
            layer, rate = {2: (5, 0.1), 4: (0, 0.05)}[step]
            loop.optimizer.add_param_group({"params": loop.net[layer].parameters(), "lr": rate})
        loop.update(window)


def weight_averaging(loop):
    averaged = torch.optim.swa_utils.AveragedModel(loop.net)
    for step, window in enumerate(loop.windows(), 1):
        loop.update(window)
        if step >= 2 and step % 2 == 0:
            averaged.update_parameters(loop.net)
    torch.optim.swa_utils.update_bn(data(), averaged)
    loop.net = averaged.module


def rollback(loop):
    step, usual, kept, spikes = 0, None, None, 0
    for window in loop.windows():
        loss, step = loop.update(window), step + 1
        if kept and loss > 3 * usual:
            step, weights, moments = copy.deepcopy(kept)
            loop.net.load_state_dict(weights)
            loop.optimizer.load_state_dict(moments)
            spikes += 1
            continue
        usual = loss if usual is None else 0.9 * usual + 0.1 * loss
        if not kept or step == kept[0] + 4:
            kept = copy.deepcopy((step, loop.net.state_dict(), loop.optimizer.state_dict()))
    assert spikes == EPOCHS


def local_sgd(loop):
    for step, window in zip(itertools.count(1), loop.windows()):
        loop.update(window, local=step > 1)
        if step in (5, 9, 13):
            loop.average()
    loop.average()
