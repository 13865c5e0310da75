"""Solve a damped oscillator's equation with a network: first by Adam, and then by LBFGS."""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus_checkpoint import Checkpoint

DAMPING, FREQUENCY = 1.0, 6.0


class Oscillator(tb.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1)
        self.net = nn.Sequential(*layers).double()

    def forward(self, time: Tensor) -> Tensor:
        """Return the position. Whatever the weights, it starts at 1 and at rest."""
        position: Tensor = 1 + time**2 * self.net(2 * time - 1) * 10
        return position

    def training_step(self, batch: Tensor) -> Tensor:
        time = batch.clone().requires_grad_()
        position = self(time)
        (speed,) = torch.autograd.grad(position.sum(), time, create_graph=True)
        (acceleration,) = torch.autograd.grad(speed.sum(), time, create_graph=True)
        force = 2 * DAMPING * speed + (FREQUENCY**2 + DAMPING**2) * position
        residual: Tensor = (acceleration + force) / FREQUENCY**2
        return residual.square().mean()


def solution(time: Tensor) -> Tensor:
    swing = (FREQUENCY * time).cos() + DAMPING / FREQUENCY * (FREQUENCY * time).sin()
    return (-DAMPING * time).exp() * swing


def main(arguments: Sequence[str] | None = None) -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adam-steps", type=int, default=500)
    parser.add_argument("--lbfgs-steps", type=int, default=30)
    parser.add_argument("--folder", default="runs/adam-then-lbfgs")
    options = parser.parse_args(arguments)

    tb.seed_everything(0)
    model, time = Oscillator(), torch.linspace(0, 1, 64, dtype=torch.float64)[:, None]
    checkpoint = Checkpoint(options.folder, every_steps=10, resume=True)
    trainer = tb.Trainer([checkpoint], device="cpu")
    stages = [
        (options.adam_steps, torch.optim.Adam(model.parameters(), 3e-3)),
        (options.lbfgs_steps, torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")),
    ]
    for steps, optimizer in stages:
        trainer.max_steps = trainer.progress.step + steps
        trainer.fit(model, [time], optimizers=optimizer)
        error = (model(time) - solution(time)).abs().max().item()
        print(f"largest error after {type(optimizer).__name__}: {error:.6f}")
    return model


if __name__ == "__main__":
    main()
