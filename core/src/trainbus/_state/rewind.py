"""Going back to an earlier state from inside a fit."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainbus import weights
from trainbus._bus.bus import Bus
from trainbus._errors import ConfigurationError
from trainbus._state import snapshot
from trainbus._state.run_state import RunState
from trainbus._traits import Traits
from trainbus.inspection import local_shard


def check_rewind(state: RunState, saved: Mapping[str, Any]) -> None:
    if state.stage is None or not state.looping:
        raise ConfigurationError(
            "`rewind` is for a hook of a running fit, from `fit_start` on. Before that, or "
            "between fits, use `load_state_dict`."
        )
    live = weights.state_of(state.model)
    for name, value in saved["model"].items():
        if name in live and isinstance(value, Tensor) and value.numel() and not value.is_sparse:
            address = local_shard(value).data_ptr()
            if address and address == local_shard(live[name]).data_ptr():
                raise ConfigurationError(
                    f"The state's {name} is the model's own tensor, which has trained on since, so "
                    "there is nothing to go back to. Take the state with `state_dict(copy=True)`."
                )


def rewind(state: RunState, bus: Bus, saved: Mapping[str, Any], repeat_data: bool) -> None:
    """Load `saved` between two windows. A plugin that has no entry in it is left as it is."""
    if len(set(steps := bus.hook.ranks_all_gather(saved["progress"]["step"]))) > 1:
        raise ConfigurationError(
            f"The ranks rewind to different steps, {steps}. Take the state at the same step on "
            "all ranks, and decide together, as with `trainer.reduce`."
        )
    training, progress = state.training, state.progress
    bus.hook.flush_metrics(training.metrics)
    # With the data carried on, loggers and the epoch's metrics carry on too.
    plugins = [
        plugin
        for plugin in bus.plugins
        if plugin.name in saved["plugins"]
        and (repeat_data or not Traits.of(plugin.target).state_optional)
    ]
    own = {plugin.name: copy.deepcopy(saved["plugins"][plugin.name]) for plugin in plugins}
    saved = {**saved, "plugins": own}
    if repeat_data:
        snapshot.load(state, bus, saved, plugins)
    else:
        place = progress.epoch, progress.batch_idx, progress.batches, progress.unfinished
        snapshot.check(state, saved, schedulers=True)
        snapshot.apply(state, bus, saved, plugins=plugins)
        progress.epoch, progress.batch_idx, progress.batches, progress.unfinished = place
    bus.hook.after_rewind(repeat_data)
