"""Sorting `plugins=`: each of Lightning's is either put to use or refused, and never passed on."""

from collections.abc import Sequence
from typing import Any

import attrs

from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._library import is_a, is_exactly, is_from_lightning

_ENVIRONMENTS = ("LightningEnvironment", "SLURMEnvironment", "TorchElasticEnvironment")
_PRECISIONS = ("Precision", "DoublePrecision", "HalfPrecision", "MixedPrecision")
_STRATEGY_PARTS = ("_checkpoint_io", "cluster_environment")


@attrs.define(eq=False)
class Plugins:
    trainbus: list[Any] = attrs.Factory(list)
    checkpoint_io: Any = None
    environment: Any = None
    precision: Any = None
    sync_batchnorm: Any = None


def sort(given: Sequence[Any], strategy: Any) -> Plugins:
    """Sort the plugins, with those that were given to a strategy's constructor."""
    parts = [getattr(strategy, name, None) for name in _STRATEGY_PARTS]
    found = Plugins()
    for plugin in (*given, *(part for part in parts if part is not None)):
        if isinstance(plugin, dict) or type(plugin).__module__.startswith("jsonargparse"):
            raise refusal(
                f"`plugins` holds {plugin!r:.100}, which was not built. In a config, write "
                "{class_path: trainbus_report.RunRecord, init_args: {directory: runs/a}}, with "
                "the class's whole path."
            )
        if not (is_from_lightning(plugin) or hasattr(plugin, "save_checkpoint")):
            found.trainbus.append(plugin)
        elif getattr(found, role := _role(plugin)) is None:
            setattr(found, role, plugin)
        else:
            names = " and ".join(type(each).__name__ for each in (getattr(found, role), plugin))
            raise refusal(f"The plugins {names} do the same job. Remove one.")
    return found


def _role(plugin: Any) -> str:
    if is_a(plugin, "CheckpointIO"):
        return "checkpoint_io"
    # Of the rest only the settings are read, so the methods of a subclass would never be called.
    if is_exactly(plugin, *_ENVIRONMENTS):
        return "environment"
    if is_exactly(plugin, *_PRECISIONS) and getattr(plugin, "scaler", None) is None:
        return "precision"
    if is_exactly(plugin, "TorchSyncBatchNorm"):
        return "sync_batchnorm"
    name = plugin.__name__ if isinstance(plugin, type) else type(plugin).__name__
    raise unsupported(
        f"The plugin {name}",
        "`plugins=` takes trainbus's plugins, an instance of a CheckpointIO, and these of "
        f"Lightning's but not their subclasses: {', '.join(_ENVIRONMENTS)}, TorchSyncBatchNorm, "
        f"and without a scaler {', '.join(_PRECISIONS)}.",
    )
