"""Trying the validation before training, so that a mistake in it shows at once."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import attrs
from torch import nn
from torch.utils.data import DataLoader

import trainbus as tb
from trainbus import options
from trainbus.inspection import plugins_with


@attrs.define(eq=False)
class SanityCheck:
    """Runs a few validation batches in a scratch trainer before the first training batch.

    Nothing is logged, and the random streams and the model's state are put back.

    Args:
        batches: How many batches to take from each validation loader.
    """

    name: ClassVar[str] = "sanity-check"
    traits = tb.Traits(unique=True)

    batches: int = attrs.field(default=2, validator=options.count(least=1))

    def fork(self) -> None:
        """Take no part in trial runs."""

    def tune(self, trainer: tb.Trainer, model: nn.Module) -> None:
        loaders = trainer.loaders["validate"]
        if not loaders:
            trainer.notify("There is no sanity check, since this fit does not validate.")
            return
        for name in plugins_with(trainer, "holds_weights"):
            raise tb.ConfigurationError(
                f"'sanity-check' needs a scratch trainer, which {name!r} does not allow. Remove "
                "it, and try the script with fast_dev_run=True."
            )
        if any(isinstance(loader, Iterator) for loader in loaders.values()):
            raise tb.ConfigurationError(
                "'sanity-check' would use up batches of the validation data, which is an iterator. "
                "Give a DataLoader or a list."
            )
        count = min(self.batches, trainer.limit_val_batches or self.batches)
        try:
            with trainer.remember(), trainer.updates.uncounted():
                data: Any = {name: _first(loader, count) for name, loader in loaders.items()}
                trainer.fork().validate(model, data.get(None, data))
        except Exception as error:
            error.add_note("trainbus: this happened in the sanity check, before any training.")
            raise


def _first(loader: Any, count: int) -> Iterator[Any]:
    """Return the first batches as an iterator, which no strategy shares out a second time."""
    if isinstance(loader, DataLoader):
        loader = copy.copy(loader)  # The original's persistent workers must start in their turn.
        loader._iterator = None  # noqa: SLF001
    return iter(list(itertools.islice(loader, count)))
