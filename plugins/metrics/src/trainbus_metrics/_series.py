"""One logged name: its options, and what it has added up to."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import attrs
import torch
from torch import Tensor

import trainbus as tb
from trainbus_metrics import _torchmetrics

REDUCTIONS = ("mean", "sum", "min", "max")
_MOST_ELEMENTS = 10_000


@attrs.define(eq=False)
class Series:
    """`total` and `weight` are Python floats, so they are float64 whatever the device."""

    scope: str
    source: str | None
    name: str
    on_step: bool
    on_epoch: bool
    reduce_fx: str
    prog_bar: bool
    is_metric: bool = False
    last: float | None = None
    total: float = 0.0
    weight: float = 0.0
    metric: Any = None
    """The torchmetrics object that was logged since the last reset."""
    set_aside: _torchmetrics.State | None = None
    """The object's state, if the object has gone on to other data or has not been logged yet."""
    computed: Mapping[str, float] | None = None
    """The value from a loaded state, which is reported until the object is logged again."""
    step_key: str = attrs.field(init=False)
    epoch_key: str = attrs.field(init=False)
    needs_size: bool = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        if self.reduce_fx not in REDUCTIONS:
            raise metric_error(
                self.name, f"has reduce_fx={self.reduce_fx!r}. Use one of {REDUCTIONS}."
            )
        if not (self.on_step or self.on_epoch):
            raise metric_error(self.name, "would be dropped. Set `on_step` or `on_epoch`.")
        both = self.on_step and self.on_epoch
        self.step_key = f"{self.name}_step" if both else self.name
        self.epoch_key = f"{self.name}_epoch" if both else self.name
        self.needs_size = self.reduce_fx == "mean" and not self.is_metric

    @property
    def keys(self) -> list[str]:
        return [self.step_key] * self.on_step + [self.epoch_key] * self.on_epoch

    @property
    def options(self) -> dict[str, Any]:
        names = ("on_step", "on_epoch", "reduce_fx", "prog_bar", "is_metric")
        return {name: getattr(self, name) for name in names}

    def clear(self) -> None:
        self.last, self.total, self.weight = None, 0.0, 0.0
        self.metric = self.set_aside = self.computed = None


def combine(reduce_fx: str, first: float, second: float) -> float:
    """Join two totals. A mean's total is the weighted sum."""
    if reduce_fx in ("mean", "sum"):
        return first + second
    if math.isnan(second):
        return second
    return min(first, second) if reduce_fx == "min" else max(first, second)


def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the single values in a mapping or a MetricCollection, as `NAME/KEY`."""
    if isinstance(value, Mapping) or _torchmetrics.is_collection(value):
        for key, item in value.items():
            yield from leaves(f"{name}/{key}", item)
    else:
        yield name, value


def array_in(name: str, value: Any) -> Tensor | None:
    """Return `value` as a tensor if it is a vector or a matrix of real numbers."""
    if getattr(value, "ndim", 0) not in (1, 2) or (size := math.prod(value.shape)) < 2:
        return None
    if size > _MOST_ELEMENTS:
        raise metric_error(
            name,
            f"has {size:,} elements, and each would be a series. Log at most {_MOST_ELEMENTS:,}, "
            "or give a picture of it to `log_media`.",
        )
    if isinstance(value, Tensor):
        return None if value.is_complex() or value.is_sparse else value.detach()
    real = getattr(getattr(value, "dtype", None), "kind", "?") in "biuf"
    return torch.tensor(value.tolist(), dtype=torch.float64, device="cpu") if real else None


def element_names(name: str, shape: Sequence[int]) -> list[str]:
    """Return `NAME/I`, or for a matrix `NAME/ROW/COLUMN`."""
    return ["/".join([name, *map(str, at)]) for at in itertools.product(*map(range, shape))]


def elements(array: Tensor) -> Sequence[float | Tensor]:
    """Return what `scalar` would for each element."""
    return array.flatten().double().tolist() if array.is_cpu else array.flatten().clone().unbind()


def scalars(name: str, value: Any) -> Iterator[tuple[str, float | Tensor]]:
    """Yield each number in a metric's result, with its name."""
    for key, item in leaves(name, value):
        if (array := array_in(key, item)) is None:
            yield key, scalar(key, item)
        else:
            yield from zip(element_names(key, array.shape), elements(array), strict=True)


def scalar(name: str, value: Any) -> float | Tensor:
    """Return a float, or a tensor that no graph holds and nobody can change."""
    if isinstance(value, Tensor):
        if value.numel() == 1 and not value.is_complex():
            on_host = type(value) is Tensor and value.is_cpu
            return float(value.item()) if on_host else value.detach().reshape(()).clone()
        found = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    elif isinstance(value, Real):
        return float(value)
    elif getattr(value, "size", None) == 1 and getattr(value.dtype, "kind", "?") in "biuf":
        return float(value.item())
    else:
        found = f"the {type(value).__name__} {value!r:.40}"
    raise metric_error(
        name,
        f"is {found}. Log a real number, vector or matrix, a mapping of them, or a "
        "torchmetrics object that gives those. Reduce a tensor first, for example with `.mean()`.",
    )


def metric_error(name: str, rest: str) -> tb.ConfigurationError:
    return tb.ConfigurationError(f"The metric {name!r} {rest}")
