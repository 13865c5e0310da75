"""Comparing the states of random streams."""

from typing import Any

import torch


def same_state(first: Any, second: Any) -> bool:
    """Return whether two states of a random stream are equal."""
    if isinstance(first, torch.Tensor):
        return isinstance(second, torch.Tensor) and torch.equal(first, second.cpu())
    return bool(first == second)
