"""Models, data and recorders that many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import trainbus as tb

ROOT = Path(__file__).parent.parent


def network(dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))


def dataset(rows=24, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=generator)
    return TensorDataset(x, x.sum(1, keepdim=True).sin())


def loader(rows=24, batch_size=4, **options):
    return DataLoader(dataset(rows), batch_size=batch_size, **options)


def batches(count=6, size=4):
    x, y = dataset(count * size).tensors
    return list(zip(x.split(size), y.split(size), strict=True))


def mse(net, batch):
    return F.mse_loss(net(batch[0]), batch[1])


class Unsized:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


class Regressor(tb.Module):
    """`configure` turns the parameters into whatever `configure_optimizers` should return."""

    def __init__(self, configure=lambda p: torch.optim.SGD(p, lr=0.1), dropout=0.0):
        super().__init__()
        self.net = network(dropout)
        self._configure = configure

    def forward(self, batch):
        return self.net(batch[0])

    def training_step(self, batch):
        return mse(self.net, batch)

    def validation_step(self, batch):
        return mse(self.net, batch)

    def test_step(self, batch):
        return mse(self.net, batch)

    def configure_optimizers(self):
        return self._configure(self.net.parameters())


class Manual(Regressor):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(mse(self.net, batch))
        self.optimizers().step()


class Killed(BaseException):
    """Ends a fit as a kill would: nothing catches it, and nothing more is saved."""


class Scalar(tb.Module):
    """The loss is `w * mean(x)` under SGD at rate 1, so `-w` is the sum of the gradients."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return self.w * torch.as_tensor(batch, dtype=self.w.dtype).mean()

    def configure_optimizers(self):
        return torch.optim.SGD([self.w], lr=1.0)


def counting(kind):
    """Return a subclass of an optimizer that counts its finished steps and zeroings."""

    class Counting(kind):
        steps = zeroings = 0

        def step(self, closure=None):
            result = super().step(closure)
            self.steps += 1
            return result

        def zero_grad(self, set_to_none=True):
            super().zero_grad(set_to_none)
            self.zeroings += 1

    return Counting


class TwoPass(torch.optim.SGD):
    """Sharpness-aware: steps with the gradient found a little way uphill."""

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure()
        parameters = [p for g in self.param_groups for p in g["params"] if p.grad is not None]
        before = [p.clone() for p in parameters]
        for p in parameters:
            p.add_(p.grad, alpha=0.05)
        closure()
        for p, old in zip(parameters, before, strict=True):
            p.copy_(old)
        super().step()
        return loss


def plain_loop(net, optimizer, data, epochs=1, before_step=None, after_step=None):
    for _ in range(epochs):
        for batch in data:
            loss = mse(net, batch)
            optimizer.zero_grad()
            loss.backward()
            if before_step:
                before_step()
            optimizer.step()
            if after_step:
                after_step()
    return net


def record(trainer, *hooks):
    """Return a list that gains a hook's name each time it is emitted."""
    calls = []
    for hook in hooks:
        trainer.on(hook)(lambda_for(calls, hook))
    return calls


def lambda_for(calls, item):
    return lambda: calls.append(item)


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(
        list(actual.state_dict().values()),
        list(expected.state_dict().values()),
        rtol=tolerance,
        atol=tolerance,
    )


def run_python(*arguments, python=sys.executable, cwd=None, env=None, status=0, timeout=240):
    done = subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path
