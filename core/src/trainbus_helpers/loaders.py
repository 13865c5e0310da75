"""Holding on to a loader's batches, and keeping a copy of a loader in step with it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

__all__ = ["following", "may_refill", "own_leaf"]


def may_refill(loader: object) -> bool:
    """Return whether a source's next batch could be written over its last one."""
    if isinstance(loader, DataLoader):
        stacks = loader.collate_fn is default_collate and loader.batch_sampler is not None
        fresh = getattr(loader.dataset, "makes_new_batches", False)
        return not (stacks or fresh or loader.num_workers)
    return not isinstance(loader, (list, tuple))


def own_leaf(leaf: Any) -> Any:
    """Return a copy of a tensor or an array. One that is trained must stay the same object."""
    if isinstance(leaf, Tensor):
        return leaf if leaf.requires_grad else leaf.clone()
    return leaf.copy() if type(leaf).__module__ == "numpy" and hasattr(leaf, "flat") else leaf


def following(original: object, clone: object) -> Callable[[], None]:
    """Return a function that gives `clone` the attributes that were since set on `original`."""
    seen = dict(getattr(original, "__dict__", {}))

    def follow() -> None:
        for name, value in getattr(original, "__dict__", {}).items():
            if not name.startswith("_") and seen.get(name, seen) is not value:
                seen[name] = vars(clone)[name] = value

    return follow
