"""Going back to an earlier state from inside a fit."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

import trainbus as tb
from trainbus import weights
from trainbus.inspection import local_shard
from trainbus_resume import _snapshot, hookspecs


def check_rewind(trainer: tb.Trainer, saved: Mapping[str, Any]) -> None:
    if not trainer.run_state.looping:
        raise tb.ConfigurationError(
            "`rewind` is for a hook of a running fit, from `fit_start` on. Before that, or "
            "between fits, use `load_state_dict`."
        )
    live = weights.state_of(trainer.model)
    for name, value in saved["model"].items():
        if name in live and isinstance(value, Tensor) and value.numel() and not value.is_sparse:
            address = local_shard(value).data_ptr()
            if address and address == local_shard(live[name]).data_ptr():
                raise tb.ConfigurationError(
                    f"The state's {name} is the model's own tensor, which has trained on since, so "
                    "there is nothing to go back to. Take the state with `state_dict(copy=True)`."
                )


def rewind(
    trainer: tb.Trainer, baseline: _snapshot.Baseline, saved: Mapping[str, Any], repeat_data: bool
) -> None:
    """Load `saved` between two windows. A plugin that has no entry in it is left as it is."""
    if len(set(steps := trainer.all_gather(saved["progress"]["step"]))) > 1:
        raise tb.ConfigurationError(
            f"The ranks rewind to different steps, {steps}. Take the state at the same step on "
            "all ranks, and decide together, as with `trainer.reduce`."
        )
    progress = trainer.progress
    trainer.hook.flush_metrics(trainer.run_state.training.metrics)
    # With the data carried on, loggers and the epoch's metrics carry on too.
    plugins = {
        name: plugin
        for name, plugin in _snapshot.stateful(trainer).items()
        if name in saved["plugins"] and (repeat_data or not tb.Traits.of(plugin).state_optional)
    }
    saved = {**saved, "plugins": {name: copy.deepcopy(saved["plugins"][name]) for name in plugins}}
    if repeat_data:
        _snapshot.load(trainer, baseline, _snapshot.Loading(saved, new_data=True), plugins)
    else:
        place = progress.epoch, progress.batch_idx, progress.batches, progress.unfinished
        _snapshot.check(trainer, baseline, saved, schedulers=True)
        _snapshot.apply(trainer, baseline, saved, plugins=plugins)
        progress.epoch, progress.batch_idx, progress.batches, progress.unfinished = place
    hookspecs.of(trainer).after_rewind(repeat_data)
