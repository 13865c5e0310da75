"""The averaged tensors, and their saved form."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from trainbus.inspection import is_sharded


class Averages:
    """Moving averages of some of a model's tensors, by their place in the list of all of them.

    The saved form is that of torch's `AveragedModel` around such a list, with gaps.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self.values: dict[int, Tensor] = {
            int(key.removeprefix("module.")): value.detach().clone()
            for key, value in state.items()
            if key.startswith("module.")
        }
        self.updates = int(state.get("n_averaged", 0))
        self.length = int(state.get("length", len(self.values)))
        """How many tensors the list has, averaged or not."""

    def state_dict(self) -> dict[str, Any]:
        if not self.updates:
            return {}
        counts = {"n_averaged": torch.tensor(self.updates), "length": torch.tensor(self.length)}
        return counts | {f"module.{at}": self.values[at] for at in sorted(self.values)}

    def begin(self, tensors: Sequence[Tensor], places: Iterable[int]) -> None:
        """Start an average at the present value of each of those tensors that has none."""
        for at in places:
            if at not in self.values and _can_average(tensor := tensors[at]):
                self.values[at] = tensor.detach().to(_wide(tensor), copy=True)

    def restart(self, tensors: Sequence[Tensor], places: Sequence[int]) -> None:
        for at in places:
            del self.values[at]
        self.begin(tensors, places)

    @torch.no_grad()
    def update(self, tensors: Sequence[Tensor], decay: float) -> None:
        """Blend the tensors in. An average whose tensor has changed its shape is dropped."""
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for at, average in list(self.values.items()):
            tensor = tensors[at]
            if tensor.shape != average.shape:
                del self.values[at]
                continue
            # A widened tensor is a copy, so it is blended alone and freed at once.
            if tensor.dtype != average.dtype:
                average.lerp_(tensor.to(average.dtype), 1 - decay)
                continue
            averages, live = groups.setdefault(
                (type(average), tensor.device, tensor.dtype), ([], [])
            )
            averages.append(average)
            live.append(tensor)
        for averages, live in groups.values():
            get_ema_multi_avg_fn(decay)(averages, live, None)
        self.updates += 1
        self.length = len(tensors)

    def place_beside(self, tensors: Sequence[Tensor]) -> None:
        """Give each average its tensor's device and sharding, and at least float32."""
        self.values = {
            at: placed_like(tensors[at], average).to(_wide(tensors[at]))
            for at, average in self.values.items()
            if _can_average(tensors[at]) and tensors[at].shape == average.shape
        }


def placed_like(live: Any, average: Tensor) -> Tensor:
    if is_sharded(average) or not is_sharded(live):
        return average.to(live.device)
    from torch.distributed.tensor import distribute_tensor  # noqa: PLC0415 (slow)

    return distribute_tensor(average, live.device_mesh, live.placements, src_data_rank=None)


def _can_average(tensor: Tensor) -> bool:
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return inexact and tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)


def _wide(tensor: Tensor) -> torch.dtype:
    """In half precision, a small share of a small difference would be rounded away."""
    return torch.float32 if tensor.element_size() < 4 else tensor.dtype
