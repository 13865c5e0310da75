"""Balance a pole on a cart by deep Q-learning. Stop it at any time, and it resumes exactly."""

import argparse
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import trainbus as tb
from trainbus_checkpoint import Checkpoint
from trainbus_resume import Live, Saved

LONGEST = 200  # An episode is cut off after so many moves.


class CartPole:
    """The task of Barto, Sutton and Anderson (1983), with their constants."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        self.state, self.moves = self.rng.uniform(-0.05, 0.05, 4), 0

    def step(self, action: int) -> bool:
        """Push the cart left or right, and return whether the pole has fallen."""
        _, speed, angle, spin = self.state
        push = ((10 if action else -10) + 0.05 * spin**2 * math.sin(angle)) / 1.1
        inertia = 0.5 * (4 / 3 - math.cos(angle) ** 2 / 11)
        turn = (9.8 * math.sin(angle) - math.cos(angle) * push) / inertia
        change = [speed, push - 0.05 * turn * math.cos(angle) / 1.1, spin, turn]
        self.state, self.moves = self.state + 0.02 * np.array(change), self.moves + 1
        return bool(abs(self.state[0]) > 2.4 or abs(self.state[2]) > math.radians(12))

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Memory:
    """A replay buffer. A row is a state, an action, the next state, and whether the pole fell."""

    def __init__(self, size: int) -> None:
        self.rows, self.count = torch.zeros(size, 10), 0

    def add(self, row: Sequence[float]) -> None:
        self.rows[self.count % len(self.rows)] = torch.tensor(row)
        self.count += 1

    def sample(self, size: int) -> Tensor:
        return self.rows[torch.randint(min(self.count, len(self.rows)), (size,))]

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Agent(tb.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        self.values = nn.Sequential(*layers)
        self.target = copy.deepcopy(self.values).requires_grad_(False)
        self.exploration = 1.0  # Training changes this attribute, so checkpoints hold it.

    @torch.no_grad()
    def act(self, state: Any) -> int:
        return int(self.values(torch.as_tensor(state, dtype=torch.float32)).argmax())

    def training_step(self, batch: Tensor) -> Tensor:
        state, action, following, fell = batch.split([4, 1, 4, 1], dim=1)
        future = self.target(following).amax(1, keepdim=True) * (1 - fell)
        return F.smooth_l1_loss(self.values(state).gather(1, action.long()), 1 + 0.98 * future)

    def step_end(self) -> None:
        self.exploration = max(0.02, self.exploration * 0.999)
        for target, own in zip(self.target.parameters(), self.values.parameters(), strict=True):
            target.lerp_(own.detach(), 0.02)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.values.parameters(), 1e-3)


def experience(agent: Agent, world: CartPole, memory: Memory) -> Iterator[Tensor]:
    """Make one move for each batch. A resume starts this anew, so it keeps nothing in variables."""
    while True:
        explores, state = torch.rand(()) < agent.exploration, world.state
        action = int(torch.randint(2, ())) if explores else agent.act(state)
        fell = world.step(action)
        memory.add([*state, action, *world.state, fell])
        if fell or world.moves == LONGEST:
            world.reset()
        yield memory.sample(64)


def score(agent: Agent, episodes: int = 20) -> float:
    world, total = CartPole(seed=1), 0
    for _ in range(episodes):
        world.reset()
        while not world.step(agent.act(world.state)) and world.moves < LONGEST:
            pass
        total += world.moves
    return total / episodes


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--folder", default="runs/dqn")
    options = parser.parse_args(arguments)

    tb.seed_everything(0)
    agent, world, memory = Agent(), CartPole(seed=0), Memory(10_000)
    checkpoint = Checkpoint(options.folder, every_steps=200, resume=True)
    plugins = [checkpoint, Saved(world=world, memory=memory)]
    trainer = tb.Trainer(plugins, max_steps=options.steps, device="cpu")
    trainer.fit(agent, Live(experience(agent, world, memory)))
    print(f"moves an episode: {score(agent):.1f} of {LONGEST}")


if __name__ == "__main__":
    main()
