"""A token budget: make each update from as many batches as it takes to reach a count of tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

import trainbus as tb
from trainbus.inspection import is_automatic


class TokenBudget:
    """`tokens` is for all ranks together, and `count` returns the tokens of one batch.

    Let the step return that count as its "loss_weight", so that every token weighs the same.
    """

    def __init__(self, tokens: int, count: Callable[[Any], int]) -> None:
        self.tokens, self.count = tokens, count

    def fit_start(self, model: nn.Module) -> None:
        if not is_automatic(model):
            raise tb.ConfigurationError(
                "TokenBudget accumulates, so the trainer must do the steps."
            )

    @tb.provides
    def window_full(self, trainer: tb.Trainer, batches: Sequence[Any]) -> bool:
        return sum(map(self.count, batches)) * trainer.world_size >= self.tokens
