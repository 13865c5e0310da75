"""Local SGD (Stich, 2019): let each rank train alone, and average the weights now and then."""

import contextlib
import copy
from collections.abc import Iterator

from torch import nn

import trainbus as tb


class LocalSGD:
    """After `start` ordinary updates, the ranks average their weights every `every` updates."""

    def __init__(self, every: int, start: int = 0) -> None:
        self.every, self.start = every, start

    @tb.provides
    @tb.hookimpl(optionalhook=True)  # The hook is DDP's, and one process trains as usual.
    def local_update(self, trainer: tb.Trainer) -> bool:
        return trainer.progress.step >= self.start

    def window_end(self, trainer: tb.Trainer, model: nn.Module, applied: bool) -> None:
        since = trainer.progress.step - self.start
        if applied and since > 0 and since % self.every == 0 and trainer.world_size > 1:
            trainer.hook.average_tensors(model.parameters())

    @contextlib.contextmanager
    def final_weights(self, trainer: tb.Trainer, model: nn.Module) -> Iterator[None]:
        """Give the ranks' mean, even if the fit ends between two exchanges."""
        own = copy.deepcopy(model.state_dict())
        try:
            if trainer.world_size > 1:
                trainer.hook.average_tensors(model.parameters())
            yield
        finally:
            model.load_state_dict(own)
