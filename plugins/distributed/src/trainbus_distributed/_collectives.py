"""The trainer's collectives, each made of one exchange of messages."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import trainbus as tb
from trainbus.engine import RankGroup


class Collectives(RankGroup):
    """`gather` takes what the exchange is for and a value, and returns every rank's value."""

    def __init__(self, trainer: tb.Trainer, gather: Callable[[str, Any], list[Any]]) -> None:
        self._rank, self._size, self._gather = trainer.rank, trainer.world_size, gather

    def barrier(self) -> None:
        self._gather("a barrier", None)

    def all_gather(self, value: Any) -> list[Any]:
        return self._gather("an all_gather", value)

    def broadcast(self, value: Any, source: int) -> Any:
        if source not in range(self._size):
            raise tb.ConfigurationError(f"There is no rank {source} among {self._size}.")
        sent = value if self._rank == source else None
        received = self._gather(f"a broadcast from rank {source}", sent)[source]
        return value if self._rank == source else received

    def reduce(self, value: Any, op: str) -> Any:
        is_tensor = isinstance(value, Tensor)
        values = self._gather(f"a {op} over ranks", value.detach() if is_tensor else value)
        if op in ("sum", "mean"):
            return sum(values) / len(values) if op == "mean" else sum(values)
        if is_tensor:
            return torch.stack(values).amin(0) if op == "min" else torch.stack(values).amax(0)
        return min(values) if op == "min" else max(values)
