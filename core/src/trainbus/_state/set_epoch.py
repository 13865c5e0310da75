"""Telling a loader's parts which epoch begins, as the plain loop does with `set_epoch`."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch

# For each part, by its id: what its attributes said of the epoch after the last call from here.
_LAST_SET: dict[int, dict[str, int]] = {}


def set_epoch(loader: object, epoch: int) -> None:
    """Call `set_epoch` on each part that has it, unless the user has called it meanwhile."""
    parts = {id(part): part for part in _parts(loader, 6)}.values()
    ours = [p for p in parts if callable(getattr(p, "set_epoch", None)) and _is_untouched(p)]
    for part in ours:
        part.set_epoch(epoch)
    for part in (part for part in ours if hasattr(part, "__weakref__")):
        if id(part) not in _LAST_SET:
            weakref.finalize(part, _LAST_SET.pop, id(part), None)
        _LAST_SET[id(part)] = _epoch_attributes(part)


def _is_untouched(part: object) -> bool:
    now, last = _epoch_attributes(part), _LAST_SET.get(id(part))
    return now == last if last is not None else max(now.get("epoch", 0), now.get("_epoch", 0)) <= 0


def _epoch_attributes(part: object) -> dict[str, int]:
    """Return the numbers that a part keeps under names such as `epoch`. `datasets` has a tensor."""
    names, held = ("epoch", "_epoch", "current_epoch"), getattr(part, "__dict__", {})
    found = {name: held[name] for name in names if isinstance(held.get(name), (int, torch.Tensor))}
    return {name: int(v) for name, v in found.items() if isinstance(v, int) or v.numel() == 1}


def _parts(owner: Any, depth: int) -> Iterator[Any]:
    yield owner
    held = getattr(owner, "__dict__", {})
    parts = [held.get(name) for name in ("batch_sampler", "sampler", "dataset")]
    if isinstance(held.get("datasets"), (list, tuple)):
        parts += held["datasets"]
    for part in parts if depth else ():
        if part is not None:
            yield from _parts(part, depth - 1)
