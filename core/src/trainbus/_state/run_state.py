"""The record that the loops read and write. `Trainer` shows its fields as attributes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from trainbus._state.data_cursor import Cursor
from trainbus._state.limits import Limits
from trainbus._state.loaders import Loaders
from trainbus._state.progress import Progress
from trainbus._state.rng import RandomStreams
from trainbus._state.window import Window
from trainbus.inspection import uncompiled


@attrs.define(eq=False)
class Training:
    """What one model's training keeps from one `fit` to the next."""

    model: nn.Module | None = None
    cursor: Cursor = attrs.Factory(Cursor)
    val_sources: Loaders = attrs.Factory(dict)
    """The validation data as `fit` was given it. `val` is what `prepare_loader` made of it."""
    val: Loaders = attrs.Factory(dict)
    metrics: dict[str, float] = attrs.Factory(dict)
    initial_modes: dict[str, bool] = attrs.Factory(dict)
    """What was frozen, or in eval mode, when the first fit began."""
    initial_shapes: dict[str, Any] = attrs.Factory(dict)
    """The shapes that the buffers had then."""
    setup: Mapping[str, Any] = attrs.Factory(dict)
    """The rates, schedules and window sizes as they were configured."""
    trainable: set[int] = attrs.Factory(set)
    """The ids of the parameters that were trainable when the optimizers were built."""
    hides_generators: bool = False
    batches_done: int = 0
    """The batches of the windows that will not run again."""
    waiting: Mapping[str, Any] | None = None
    """A state that was loaded before there was a model to put it in."""
    offered: Mapping[str, Any] | None = None
    """A state that was loaded between fits, in case the next one brings another model."""
    resume: Mapping[str, Any] | None = None
    """The "random" and "data" of a loaded state, until the loop has gone to that place."""

    def streams(
        self, device: torch.device, model: nn.Module, *, val: bool = True, deeply: bool = True
    ) -> RandomStreams:
        """Return the random streams of this training, with or without its validation data's.

        Without `deeply`, hidden generators are searched for only if some were found before.
        """
        owners: dict[str, object] = {"train": self.cursor.loader, "source": self.cursor.source}
        owners |= {f"model.{name}": part for name, part in uncompiled(model).named_modules()}
        deep: dict[str, object] = {"source": self.cursor.source}
        if val:
            owners |= {f"val[{name}]": loader for name, loader in self.val.items()}
            deep |= {f"val[{name}]": loader for name, loader in self.val_sources.items()}
            deep["model"] = uncompiled(model)
        streams = RandomStreams(device, owners, deep if deeply or self.hides_generators else {})
        self.hides_generators |= streams.any_hidden
        return streams


@attrs.define(eq=False)
class RunState:
    """All that a trainer knows about its run."""

    limits: Limits
    device: torch.device
    rank: int = 0
    world_size: int = 1
    is_fork: bool = False
    model: Any = None
    stage: str | None = None
    current_hook: str | None = None
    window: Window | None = None
    loaders: Mapping[str, Loaders] = attrs.Factory(dict)
    progress: Progress = attrs.Factory(Progress)
    optimizers: Sequence[Optimizer] = attrs.Factory(list)
    schedulers: Sequence[Any] = attrs.Factory(list)
    training: Training = attrs.Factory(Training)
    stop_requested: bool = False
    interrupted: bool = False
    """Whether the stop is urgent, and the run is to be resumed."""
    failure: Exception | None = None
    """An error that is raised once the run has been saved."""
    defers_failures: bool = False
    looping: bool = False
    """Whether the run is between `fit_start` and `fit_end`."""
    going_back: Callable[[], None] | None = None
    """A `rewind` or a `load_state_dict` that waits for the end of the window or the epoch."""
    call_counts: dict[str, int] = attrs.Factory(dict)
    """How often the hooks of the functions with `every=` have been emitted."""
    known_total: tuple[int | None, ...] = ()
    """It holds `total_steps` once that is worked out, until a limit changes."""
    planned_windows: dict[int, int] = attrs.Factory(dict)
    """The window sizes that went into it, by epoch."""
    longest_epoch: int | None = None
    """The most batches that any rank's training loader has; None if one is unsized."""

    def interrupt(self, error: Exception | None = None) -> None:
        if error is not None and not self.defers_failures:
            raise error
        self.failure = self.failure or error
        self.stop_requested = self.interrupted = True
