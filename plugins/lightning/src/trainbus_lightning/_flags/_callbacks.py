"""The list of callbacks: its order, and the checks of what it holds."""

from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

from trainbus_lightning._errors import refusal
from trainbus_lightning._library import Library, is_a, overrides


def as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    if is_a(given, "Callback", "Logger", "CheckpointIO"):
        return [given]
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def of_kind(callbacks: Sequence[Any], kind: str) -> list[Any]:
    return [callback for callback in callbacks if is_a(callback, kind)]


def arranged(callbacks: Sequence[Any]) -> list[Any]:
    """Check the callbacks. Put the finders first, and those that save last, to see all the rest."""
    keys = set()
    for callback in callbacks:
        if isinstance(callback, type) or not hasattr(callback, "state_key"):
            raise refusal(
                f"`callbacks` holds {callback!r:.80}, which is no instance of Lightning's "
                "`Callback`. A trainbus plugin goes in `plugins=`."
            )
        if overrides(callback, "state_dict"):
            if callback.state_key in keys:
                raise refusal(
                    f"Two callbacks have the `state_key` {callback.state_key!r}, so a checkpoint "
                    "could hold only one's state. Remove one, or give each its own key.",
                    RuntimeError,
                )
            keys.add(callback.state_key)
    if len(bars := of_kind(callbacks, "ProgressBar")) > 1:
        raise refusal(f"`callbacks` holds {len(bars)} progress bars. Keep one.")
    finders = ("BatchSizeFinder", "LearningRateFinder")
    return sorted(callbacks, key=lambda c: is_a(c, "Checkpoint") - is_a(c, *finders))


def from_entry_points(library: Library) -> list[Any]:
    """Return the callbacks that installed packages add to each of Lightning's trainers."""
    factories = metadata.entry_points(group=f"{library.package}.callbacks_factory")
    return [callback for factory in factories for callback in as_list(factory.load()())]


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
        raise refusal(
            f"{flag}=False, but `callbacks` holds a {type(found[0]).__name__}. Remove one of them."
        )
