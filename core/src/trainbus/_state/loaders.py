"""What can be known about a source of batches without iterating it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from trainbus import nested
from trainbus._errors import ConfigurationError

Loaders = Mapping[str | None, Iterable[Any]]
"""Evaluation data by name. A single loader has the name None."""


def length(loader: object, limit: int | None = None) -> int | None:
    """Return how many batches one pass gives, or None if the loader does not say."""
    try:
        size = len(loader)  # type: ignore[arg-type]
    except (TypeError, RuntimeError):  # A loader may know it only once it is iterated.
        return None
    return size if limit is None else min(size, limit)


def holds_workers(loader: object) -> bool:
    """Whether the loader itself keeps its last iterator, and so that iterator's workers."""
    keeps = getattr(loader, "persistent_workers", False) or hasattr(loader, "state_dict")
    return bool(keeps and getattr(loader, "num_workers", 0))


def kept(value: Any, loader: Any) -> Any:
    """Return a batch, or an output made from it, that the loader's next batch cannot write over."""
    if isinstance(loader, DataLoader):
        stacks = loader.collate_fn is default_collate and loader.batch_sampler is not None
        if stacks or loader.num_workers or hasattr(loader.dataset, "makes_new_batches"):
            return value
    return value if isinstance(loader, (list, tuple)) else nested.mapped(_copy_of, value)


def _copy_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf if leaf.requires_grad else leaf.clone()  # One that trains must stay the same.
    return leaf.copy() if type(leaf).__module__ == "numpy" and hasattr(leaf, "flat") else leaf


def check_loader(loader: Any, what: str) -> None:
    iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if not iterable or isinstance(loader, (str, bytes, os.PathLike, Mapping, type)):
        raise ConfigurationError(
            f"The {what} data must be an iterable of batches, such as a DataLoader or a list, but "
            f"it is a {type(loader).__name__}. Only evaluation takes a dict of named loaders."
        )


def named_loaders(data: Any, stage: str) -> Loaders:
    loaders: Loaders = dict(data) if isinstance(data, Mapping) else {None: data}
    if isinstance(data, Mapping) and not (data and all(isinstance(name, str) for name in data)):
        raise ConfigurationError(
            f"The {stage} data is a mapping with the keys {list(data)}. Give at least one loader, "
            "each under a string."
        )
    for loader in loaders.values():
        check_loader(loader, stage)
    return loaders


def is_list_of_loaders(data: object) -> bool:
    listed = isinstance(data, (list, tuple)) and len(data) > 0
    return listed and all(isinstance(item, DataLoader) for item in data)  # type: ignore[attr-defined]


def list_of_loaders(stage: str) -> ConfigurationError:
    return ConfigurationError(
        f"The {stage} data is a list of DataLoaders, and a list's items are taken for batches. "
        'To use several loaders, name them in a dict, as in {"first": ..., "second": ...}.'
    )


def check_separate(train: object, val: Loaders) -> None:
    """Refuse to validate on the training loader if it can hold only one position."""
    keeps = getattr(train, "persistent_workers", False) or hasattr(train, "state_dict")
    if (keeps or isinstance(train, Iterator)) and any(loader is train for loader in val.values()):
        raise ConfigurationError(
            f"One {type(train).__name__} is both the training and the validation data, but it "
            "keeps a single position, which validation would move. Build a second one."
        )


def empty(loader: object, what: str) -> ConfigurationError:
    if isinstance(loader, Iterator):
        return ConfigurationError(
            f"The {what} gave no batch: a {type(loader).__name__} can be iterated once, and this "
            "one is empty or exhausted. Pass something that starts afresh each time, such as a "
            "list, a DataLoader or an object with `__iter__`."
        )
    return ConfigurationError(
        f"The {what} is empty: it gave no batch. Check the dataset's length, and whether "
        "`drop_last=True` drops the only batch."
    )
