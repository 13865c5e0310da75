"""The `fast-loader` plugin."""

import copy
from collections.abc import Generator, Iterable, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

import trainbus as tb
from trainbus import options
from trainbus.loaders import following

_REPLACED = ("dataset", "collate_fn", "pin_memory")


@attrs.frozen(eq=False)
class FastLoader:
    """Takes each batch of a `TensorDataset` with one index operation, and not row by row.

    Args:
        on_device: Whether to copy the whole dataset to the device when a run begins.
    """

    name: ClassVar[str] = "fast-loader"
    # A strategy must know the user's own loader, to go on with its order in a second fit.
    after = ("trait:joins_ranks",)
    traits = tb.Traits(unique=True)

    on_device: bool = attrs.field(default=False, kw_only=True, validator=options.flag())

    _copies: list["_Copy"] = attrs.field(factory=list, init=False, repr=False)

    def fork(self) -> "FastLoader":
        return FastLoader(on_device=self.on_device)

    def prepare_loader(self, trainer: tb.Trainer, loader: Any, stage: str) -> Iterable[Any] | None:
        if reason := _obstacle(loader):
            trainer.notify(f"FastLoader leaves the {stage} data as it is: {reason}.")
            return None
        if self.on_device and loader.num_workers:
            raise tb.ConfigurationError(
                f"FastLoader(on_device=True) keeps the {stage} data where the loader's workers "
                "cannot reach it. Give the loader num_workers=0."
            )
        made = _Copy(loader, trainer.device if self.on_device else None)
        self._copies.append(made)
        return made.clone

    @tb.hookimpl(wrapper=True)  # The listeners, which may change a loader, go first.
    def epoch_start(self) -> Generator[None, Any, Any]:
        results = yield
        for each in self._copies:
            each.refresh()
        return results

    @tb.hookimpl(wrapper=True)
    def evaluation_start(self) -> Generator[None, Any, Any]:
        return (yield from self.epoch_start())

    def teardown(self) -> None:
        self._copies.clear()


class _Copy:
    """A DataLoader with the same samplers as the user's, so that it makes the same draws."""

    def __init__(self, loader: Any, device: torch.device | None) -> None:
        self._loader, self._device = loader, device
        self.clone: DataLoader[Any] = copy.copy(loader)
        self._follow = following(loader, self.clone)
        self._batches = _Batches(loader.dataset, device)
        self.refresh()

    def refresh(self) -> None:
        """Take over what has been changed in the loader. It may have to be read row by row now."""
        loader, own = self._loader, vars(self.clone)  # DataLoader forbids `setattr` here.
        self._follow()
        if _obstacle(loader) or (self._device and loader.num_workers):
            own.update({name: vars(loader)[name] for name in _REPLACED})
            return
        if self._batches.is_stale():
            self._batches = _Batches(loader.dataset, self._device)
        pinned = loader.pin_memory and not self._device
        own.update(zip(_REPLACED, (self._batches, list, pinned), strict=True))


class _Batches:
    """A dataset whose `__getitems__` returns a finished batch."""

    makes_new_batches = True  # So the loop need not copy them.

    def __init__(self, dataset: Any, device: torch.device | None) -> None:
        self.dataset = dataset
        self._copies = None if device is None else [t.to(device) for t in _base(dataset).tensors]
        self._versions = self._versions_now()

    def is_stale(self) -> bool:
        return self._versions != self._versions_now()

    def _versions_now(self) -> list[tuple[int, int]]:
        tensors = _base(self.dataset).tensors if self._copies else ()
        return [(id(t), 0 if t.is_inference() else t._version) for t in tensors]  # noqa: SLF001

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[Any]) -> list[Tensor]:
        # The dataset is read anew each time, since a curriculum may replace its indices.
        dataset = self.dataset
        while type(dataset) is Subset:
            chosen, dataset = dataset.indices, dataset.dataset
            if isinstance(chosen, Tensor):
                indices = chosen[torch.as_tensor(indices)].tolist()
            else:
                indices = [chosen[index] for index in indices]
        tensors = self._copies or dataset.tensors
        rows, count = torch.as_tensor(indices, dtype=torch.int64, device="cpu"), len(dataset)
        places = rows.numpy()
        lowest, highest = places.min(), places.max()
        if lowest < -count or highest >= count:  # On a GPU this would end the process's CUDA use.
            raise IndexError(f"The sampler gave indices {lowest} to {highest} for {count} rows.")
        if lowest < 0 or rows.ndim != 1:
            return [tensor[rows] for tensor in tensors]
        return [tensor.index_select(0, _beside(rows, tensor)) for tensor in tensors]


def _beside(rows: Tensor, tensor: Tensor) -> Tensor:
    return rows if tensor.is_cpu else rows.to(tensor.device, non_blocking=not tensor.is_mps)


def _base(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _obstacle(loader: Any) -> str | None:
    """Return why one index operation might not give the loader's own batches."""
    if type(loader) is not DataLoader:
        return f"it is a {type(loader).__name__}, and not a plain DataLoader"
    base = _base(loader.dataset)
    if type(base) is not TensorDataset:
        return f"its dataset is a {type(base).__name__}, and not a TensorDataset"
    if loader.collate_fn is not default_collate or loader.batch_sampler is None:
        return "it does not use the default collate function"
    if loader.persistent_workers:
        return "it keeps its workers, and a copy would have to seed new ones"
    if not all(map(_is_plain, base.tensors)):
        return "a tensor is sparse, channels-last, of a subclass, or requires a gradient"
    return None


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    # `stack` keeps a channels-last layout, which decides the kernels and so the rounding.
    return not tensor.requires_grad and (tensor.ndim < 4 or tensor.is_contiguous())
