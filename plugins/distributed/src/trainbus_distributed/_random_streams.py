"""The ranks' global random streams: apart while they train, and alike between fits."""

# ruff: noqa: NPY002 (samplers and datasets draw from numpy's global stream)

import random
from typing import Any

import numpy as np
import torch

import trainbus as tb


def global_states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_global_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


class RankStreams:
    """Between fits a script may split its data at random again, and every rank must split alike."""

    def __init__(self) -> None:
        # `synchronize` stores the next common draws here, with the states that it replaced.
        self._own: tuple[object, tuple[Any, ...]] | None = None

    def separate(self, trainer: tb.Trainer) -> None:
        """Reseed each rank that shares a stream with an earlier one. Rank 0 keeps its own."""
        if self._own is not None and self._own[0] == _peek(trainer):
            _set_states(trainer.device, self._own[1])  # Nothing has been drawn since the last fit.
        self._own, draws = None, _peek(trainer)
        earlier = trainer.all_gather(draws)[: trainer.rank]
        # torch's stream comes last and is preferred, because it may be the only seeded one.
        if shared := [d for at, d in enumerate(draws) if any(other[at] == d for other in earlier)]:
            tb.seed_everything(hash((shared[-1], trainer.rank)) % 2**32)

    def synchronize(self, trainer: tb.Trainer) -> None:
        own = _states(trainer.device)
        _set_states(trainer.device, trainer.broadcast(own))
        self._own = _peek(trainer), own


def _states(device: torch.device) -> tuple[Any, ...]:
    """Return the host's global states, followed by an accelerator's."""
    if device.type == "cpu":
        return global_states()
    return *global_states(), torch.get_device_module(device).get_rng_state(device)


def _set_states(device: torch.device, states: tuple[Any, ...]) -> None:
    set_global_states(states)
    for state in states[3:]:
        torch.get_device_module(device).set_rng_state(state, device)


def _peek(trainer: tb.Trainer) -> tuple[float, ...]:
    with trainer.preserve_random():
        return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()
