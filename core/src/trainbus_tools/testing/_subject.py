"""What `check_plugin` trains: the kit's model and data or the author's, on one rank or several."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch.distributed as dist
from torch import nn

from trainbus import options
from trainbus._api.module import Module
from trainbus._api.trainer import Trainer
from trainbus._errors import ConfigurationError
from trainbus.inspection import uncompiled
from trainbus_tools.testing._model import TinyModel, samples
from trainbus_tools.testing._run import Run


@attrs.frozen
class Subject:
    """The options of `check_plugin` that say what is trained, and where."""

    model: Callable[[], nn.Module] | None
    data: Callable[[], Iterable[Any]] | None
    ranks: int

    def __attrs_post_init__(self) -> None:
        options.count(least=1).check(self.ranks, "ranks")
        for name, given in (("model", self.model), ("data", self.data)):
            if given is not None and (isinstance(given, nn.Module) or not callable(given)):
                raise ConfigurationError(
                    f"`check_plugin` got {name}={given!r:.60}, but each run needs a new one. Pass "
                    "a class, or a function that builds it."
                )
        if self.model is not None and self.data is None:
            raise ConfigurationError("`check_plugin` got a model. Pass `data=` for it too.")

    @property
    def rank(self) -> int:
        return dist.get_rank() if self.ranks > 1 else 0

    def fit(self, trainer: Trainer, run: Run) -> None:
        model = TinyModel(run) if self.model is None else self.model()
        if not isinstance(uncompiled(model), Module):
            raise AssertionError(
                f"`model` returned a {type(model).__name__}. Return a `trainbus.Module` with "
                "`training_step` and `configure_optimizers`."
            )
        if self.data is None:
            trainer.fit(model, TinyModel(run).data(self.rank), [samples(99, 2)])
            return
        train, val = self.data(), None
        if self.ranks > 1 and isinstance(train, (list, tuple)):
            train = train[self.rank :: self.ranks]  # DDP itself splits only a DataLoader.
        if hasattr(model, "validation_step"):
            val = list(itertools.islice(self.data(), 2))
        else:
            trainer.validate_every = None
        trainer.fit(model, train, val)
