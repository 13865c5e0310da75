"""The record that the loops read and write. `Trainer` shows its fields as attributes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from trainbus._bus.hooks import Hooks
from trainbus._state.cursor import Cursor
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
    hides_generators: bool = False
    batches_done: int = 0
    """The batches of the windows that will not run again."""
    ended_at: tuple[int, int] | None = None
    """The step and the epoch at which the last fit ended."""


@attrs.define(eq=False)
class RunState:
    """All that a trainer knows about its run. It is `trainer.run_state`."""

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
    passed_over: bool = False
    """Set this in `restore`, and the fit goes from there straight to `teardown`."""
    looping: bool = False
    """Whether the run is between `fit_start` and `fit_end`."""
    request: Callable[[], bool | None] | None = None
    """Work for the next point between windows. It returns True if `save_point` is to follow."""
    call_counts: dict[str, int] = attrs.Factory(dict)
    """How often the hooks of the functions with `every=` have been emitted."""
    known_total: tuple[int | None, ...] = ()
    """It holds `total_steps` once that is worked out, until a limit changes."""
    planned_windows: dict[int, int] = attrs.Factory(dict)
    """The window sizes that went into it, by epoch."""
    longest_epoch: int | None = None
    """The most batches that any rank's training loader has; None if one is unsized."""
    seconds_fetching: float = 0.0
    """How long this trainer's fits have waited for their training batches."""
    constants: dict[torch.Tensor, Any] = attrs.Factory(dict)
    """What the undos of this run know of large tensors."""
    hook: Hooks = attrs.Factory(Hooks)
    """It is `trainer.hook`."""
    found_streams: tuple[object, RandomStreams] | None = None
    """What `known_streams` has found, and for which epoch."""

    def streams(self, *, val: bool = True, deeply: bool = True) -> RandomStreams:
        """Return the random streams of this training, with or without its validation data's.

        Without `deeply`, hidden generators are searched for only if some were found before.
        """
        training = self.training
        model = uncompiled(training.model if self.stage is None else self.model)
        modules = () if model is None else model.named_modules()
        owners: dict[str, object] = {
            "train": training.cursor.loader,
            "source": training.cursor.source,
        }
        owners |= {f"model.{name}": part for name, part in modules}
        deep: dict[str, object] = {"source": training.cursor.source}
        if val:
            owners |= {f"val[{name}]": loader for name, loader in training.val.items()}
            deep |= {f"val[{name}]": loader for name, loader in training.val_sources.items()}
            deep["model"] = model
        streams = self.streams_of(owners, deep if deeply or training.hides_generators else {})
        training.hides_generators |= streams.any_hidden
        return streams

    def streams_of(self, owners: Mapping[str, object], deep: Mapping[str, object]) -> RandomStreams:
        """Return the global streams, the owners' public generators and `deep`'s hidden ones."""
        found = self.hook.hidden_generators(deep) if deep else ()
        hidden = {path: generator for each in found for path, generator in each.items()}
        return RandomStreams(self.device, owners, hidden)

    def known_streams(self) -> RandomStreams:
        """Return `streams()` as they were found in this epoch, whose start may replace one."""
        epoch, training = self.progress.epoch, self.training
        key = epoch, training.cursor.iterator is None, len(training.val)
        if self.stage is None or self.found_streams is None or self.found_streams[0] != key:
            # An epoch may be a single step, so the slow search is made ever less often.
            deeply = self.stage is None or self.found_streams is None or not epoch & (epoch - 1)
            self.found_streams = key, self.streams(deeply=deeply)
        return self.found_streams[1]

    def interrupt(self, error: Exception | None = None) -> None:
        """Do the work of `trainer.interrupt`."""
        if error is not None and not self.defers_failures:
            raise error
        self.failure = self.failure or error
        self.stop_requested = self.interrupted = True
