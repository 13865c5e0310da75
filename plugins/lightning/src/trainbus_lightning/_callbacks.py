"""The list of callbacks: its order, and the checks of what it holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import trainbus as tb
from trainbus_lightning._library import is_a, overrides, unsupported

# These drive Lightning's own loops.
_UNSUPPORTED = {
    "BatchSizeFinder": "Choose the batch size by hand.",
    "StochasticWeightAveraging": "Pass trainbus's WeightAverage in `plugins=`.",
    "DeviceStatsMonitor": "Log `torch.cuda.memory_stats()` from a callback of your own.",
    "ThroughputMonitor": "trainbus's logs, in `plugins=`, record `steps_per_second`.",
}


def as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def of_kind(callbacks: Sequence[Any], kind: str) -> list[Any]:
    return [callback for callback in callbacks if is_a(callback, kind)]


def arranged(callbacks: Sequence[Any]) -> list[Any]:
    """Check the callbacks, and put those that save last, where they see what the others did."""
    keys = set()
    for callback in callbacks:
        name = type(callback).__name__
        if not is_a(callback, "Callback"):
            raise tb.ConfigurationError(
                f"`callbacks` holds {callback!r:.80}, which is no instance of Lightning's "
                "`Callback`. A trainbus plugin goes in `plugins=`."
            )
        for kind, advice in _UNSUPPORTED.items():
            if is_a(callback, kind):
                raise unsupported(f"The callback {name}", advice)
        if is_a(callback, "LearningRateFinder") and name != "LearningRateFinder":
            raise unsupported(f"{name}, a subclass of LearningRateFinder,", "Use `Tuner.lr_find`.")
        if overrides(callback, "state_dict"):
            if callback.state_key in keys:
                raise tb.ConfigurationError(
                    f"Two callbacks have the `state_key` {callback.state_key!r}, so a checkpoint "
                    "could hold only one's state. Remove one, or give each its own key."
                )
            keys.add(callback.state_key)
    return sorted(callbacks, key=lambda callback: is_a(callback, "Checkpoint"))


def merged(callbacks: Sequence[Any], of_model: Sequence[Any]) -> list[Any]:
    """Add what `configure_callbacks` gave. Each takes the place of those of its class."""
    kept = [
        callback
        for callback in callbacks
        if type(callback).__name__ == "Callback"
        or not any(isinstance(own, type(callback)) for own in of_model)
    ]
    return arranged([*kept, *of_model])


def check_switch(callbacks: Sequence[Any], kind: str, flag: str, value: bool | None) -> None:
    if value is False and (found := of_kind(callbacks, kind)):
        raise tb.ConfigurationError(
            f"{flag}=False, but `callbacks` holds a {type(found[0]).__name__}. Remove one of them."
        )
