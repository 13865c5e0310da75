"""Reading what `configure_optimizers` returned."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import attrs
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainbus import nested, options
from trainbus._errors import ConfigurationError
from trainbus._update.optimizer_handle import raw

_FORMS = (
    "Give an optimizer, a list of them, `(optimizers, schedulers)`, or one or more mappings like "
    '{"optimizer": ..., "lr_scheduler": ..., "interval": "step"}.'
)
_TIMING = ("interval", "frequency", "monitor")


@attrs.frozen(eq=False)
class Schedule:
    """A scheduler, and when to step it. `trainer.schedulers` is a list of these.

    Args:
        scheduler: The learning-rate scheduler.
        optimizer_idx: The place of its optimizer in `trainer.optimizers`.
        interval: Whether it counts updates ("step") or epochs ("epoch").
        frequency: Step it after every so many of those.
        monitor: The metric to give to its `step`, as `ReduceLROnPlateau` needs.
        stated: Whether the user has named the interval.
    """

    scheduler: Any
    optimizer_idx: int
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None
    stated: bool = True

    def __attrs_post_init__(self) -> None:
        name = type(self.scheduler).__name__
        if self.interval not in ("step", "epoch"):
            raise ConfigurationError(
                f'{name} has the interval {self.interval!r}. Use "step" or "epoch".'
            )
        options.count(least=1).check(self.frequency, "frequency")
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.monitor is None:
            raise ConfigurationError(
                f'{name} needs a metric to watch. Give {{"scheduler": ..., "monitor": "val_loss"}}.'
            )

    def numbers(self) -> dict[str, float]:
        """Return the scheduler's numbers by their paths, also those inside its functions."""
        return dict(_numbers(self.scheduler, "", set()))


def _numbers(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, float]]:
    """Checkpoints know a schedule's numbers by these paths."""
    if type(value) in (int, float):
        yield path[1:], value
    closed = isinstance(value, (type, ModuleType, Tensor, nn.Module, Optimizer))
    if closed or id(value) in seen or path.count(".") > 9 or isinstance(value, (int, float, str)):
        return
    seen.add(id(value))
    if isinstance(value, functools.partial):
        parts = {"func": value.func, "args": value.args, **value.keywords}
    elif inspect.isfunction(value):
        variables = inspect.getclosurevars(value)
        parts = {"defaults": value.__defaults__, **variables.nonlocals, **variables.globals}
    elif inspect.ismethod(value):
        parts = {"self": value.__self__, "func": value.__func__}
    elif type(value).__module__.startswith("trainbus"):
        return
    else:
        parts = nested.parts(value) or getattr(value, "__dict__", {})
    for name, part in itertools.islice(parts.items(), 64):
        yield from _numbers(part, f"{path}.{name}", seen)


def read_optimizers(given: object) -> tuple[list[Optimizer], list[Schedule]]:
    items = _items(given)
    optimizers: list[Optimizer] = []
    schedulers: list[Any] = []
    if len(items) == 2 and not _is_scheduler(items[0]) and _are_schedulers(items[1]):
        items, schedulers = _items(items[0]), _items(items[1])
    for item in items:
        if isinstance(item, Mapping):
            _check_keys(item, "optimizer", "lr_scheduler", *_TIMING)
            shared = {key: item[key] for key in _TIMING if key in item}
            schedulers += [shared | _entry(entry) for entry in _items(item.get("lr_scheduler"))]
        optimizer = raw(item["optimizer"] if isinstance(item, Mapping) else item)
        if not all(hasattr(optimizer, name) for name in ("step", "zero_grad", "param_groups")):
            raise ConfigurationError(f"Expected an optimizer, but found {optimizer!r}. {_FORMS}")
        if any(optimizer is other for other in optimizers):
            raise ConfigurationError(
                f"The same {type(optimizer).__name__} is given twice. Give it once, with a list "
                'under "lr_scheduler" if it has several schedulers.'
            )
        optimizers.append(optimizer)
    if not optimizers:
        raise ConfigurationError(f"There is no optimizer: found {given!r}. {_FORMS}")
    return optimizers, [_schedule(_entry(entry), optimizers) for entry in schedulers]


def _items(given: object) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def _is_scheduler(item: object) -> bool:
    if isinstance(item, Mapping):
        return "optimizer" not in item
    return hasattr(item, "step") and not hasattr(item, "zero_grad")


def _are_schedulers(given: object) -> bool:
    return all(map(_is_scheduler, _items(given)))


def _entry(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return {"scheduler": given}
    _check_keys(given, "scheduler", *_TIMING)
    return dict(given)


def _check_keys(given: Mapping[str, Any], needed: str, *optional: str) -> None:
    if needed not in given or set(given) - {needed, *optional}:
        raise ConfigurationError(
            f"Found a mapping with the keys {list(given)}. It needs {needed!r}, and may have "
            f"{', '.join(map(repr, optional))}."
        )


def _schedule(entry: dict[str, Any], optimizers: Sequence[Optimizer]) -> Schedule:
    scheduler = entry["scheduler"]
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "optimizer")):
        raise ConfigurationError(f"Expected a scheduler, but found {scheduler!r}. {_FORMS}")
    driven = raw(scheduler.optimizer)
    for index, optimizer in enumerate(optimizers):
        # A wrapping optimizer, such as SAM, shares its groups with the one that is scheduled.
        if driven is optimizer or driven.param_groups is optimizer.param_groups:
            return Schedule(optimizer_idx=index, stated="interval" in entry, **entry)
    raise ConfigurationError(
        f"{type(scheduler).__name__} drives an optimizer that was not given to the trainer, so it "
        "would have no effect. Build it on one of the given optimizers."
    )
