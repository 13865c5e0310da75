"""The ranks' global random streams: apart while they train, and alike between fits."""

# ruff: noqa: NPY002 (samplers and datasets draw from numpy's global stream)

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import trainbus as tb
from trainbus.engine import RandomStreams


def global_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_global_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


class CommonStreams:
    """Private copies of the host's global streams, which are alike on all ranks.

    They are public attributes, so the trainer finds them and saves them with the loader's own.
    """

    def __init__(self, states: tuple[Any, ...]) -> None:
        self.python = random.Random()
        self.numpy = np.random.RandomState()
        self.torch = torch.Generator()
        self._set_states(states)

    def states(self) -> tuple[Any, ...]:
        return self.python.getstate(), self.numpy.get_state(), self.torch.get_state()

    def _set_states(self, states: tuple[Any, ...]) -> None:
        self.python.setstate(states[0])
        self.numpy.set_state(states[1])
        self.torch.set_state(states[2])

    @contextlib.contextmanager
    def as_global(self) -> Iterator[None]:
        """Return a context in which the global streams are these."""
        own = global_states()
        set_global_states(self.states())
        try:
            yield
        finally:
            self._set_states(global_states())
            set_global_states(own)


class RankStreams:
    """Between fits a script may split its data at random again, and every rank must split alike."""

    def __init__(self) -> None:
        # `synchronize` stores the next common draws here, with the states that it replaced.
        self._own: tuple[object, dict[str, Any]] | None = None

    def separate(self, trainer: tb.Trainer) -> None:
        """Reseed each rank that shares a stream with an earlier one. Rank 0 keeps its own."""
        if self._own is not None and self._own[0] == _peek(trainer):
            # Nothing has been drawn since the last fit.
            RandomStreams(trainer.device, {}, {}).restore(self._own[1])
        self._own, draws = None, _peek(trainer)
        earlier = trainer.all_gather(draws)[: trainer.rank]
        # torch's stream comes last and is preferred, because it may be the only seeded one.
        if shared := [d for at, d in enumerate(draws) if any(other[at] == d for other in earlier)]:
            tb.seed_everything(hash((shared[-1], trainer.rank)) % 2**32)

    def synchronize(self, trainer: tb.Trainer) -> None:
        streams = RandomStreams(trainer.device, {}, {})
        own = streams.capture()
        streams.restore(trainer.broadcast(own))
        self._own = _peek(trainer), own


def _peek(trainer: tb.Trainer) -> tuple[float, ...]:
    with trainer.preserve_random():
        return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()
