"""What a trainer remembers from one call to the next."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from trainbus._cursor import Cursor
from trainbus._data import Loaders
from trainbus._module import uncompiled
from trainbus._randomness import Streams


@attrs.define(eq=False)
class Memory:
    """The training of one model."""

    model: nn.Module | None = None
    cursor: Cursor = attrs.Factory(Cursor)
    val: Loaders = attrs.Factory(dict)
    metrics: dict[str, float] = attrs.Factory(dict)
    switches: dict[str, bool] = attrs.Factory(dict)
    """What was frozen, or in eval mode, when the first fit began."""
    batches_done: int = 0
    """The batches of the windows that will not run again."""
    waiting: Mapping[str, Any] | None = None
    """A state that was loaded before there was a model to put it in."""
    offered: Mapping[str, Any] | None = None
    """A state that was loaded between fits, in case the next one brings another model."""
    resume: Mapping[str, Any] | None = None
    """The "random" and "data" of a loaded state, until the loop has gone to that place."""

    def streams(self, device: torch.device, model: nn.Module, *, val: bool = True) -> Streams:
        """Return the random streams of this training, with or without its validation data's."""
        loaders: dict[str, object] = {"train": self.cursor.loader, "source": self.cursor.source}
        loaders |= {f"model.{name}": part for name, part in uncompiled(model).named_modules()}
        if val:
            loaders |= {f"val[{name}]": loader for name, loader in self.val.items()}
        return Streams(device, loaders)
