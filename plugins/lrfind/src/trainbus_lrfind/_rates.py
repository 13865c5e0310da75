"""Where a model and its optimizer keep the learning rate."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import trainbus as tb
from trainbus.inspection import uncompiled, with_inner_schedulers

_USUAL = ("lr", "learning_rate")
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr")
_FLOORS = ("eta_min", "default_min_lr")

Field = tuple[Any, str]


def fields_of(model: Any, name: bool | str | None) -> list[Field]:
    """Return where the rate is kept: under `name`, or else under a usual name.

    If `name` is a string or True, there must be such a field.
    """
    model = uncompiled(model)
    for key in (name,) if name and isinstance(name, str) else _USUAL:
        owners = (model, getattr(model, "hparams", None))
        if found := [
            (o, key) for o in owners if (key in o if isinstance(o, Mapping) else hasattr(o, key))
        ]:
            return found
    if not name:
        return []
    wanted = f"`{name}`" if isinstance(name, str) else "`lr` or `learning_rate`"
    raise tb.ConfigurationError(
        f"There is nowhere to write the rate: neither the model nor its `hparams` has {wanted}. "
        "Add it and use it in `configure_optimizers`, or name the field with update_attr='...'."
    )


def read(fields: Iterable[Field]) -> Any:
    for owner, key in fields:
        return owner[key] if isinstance(owner, Mapping) else getattr(owner, key)
    return None


def write(fields: Iterable[Field], rate: float) -> None:
    for owner, key in fields:
        if isinstance(owner, MutableMapping):
            owner[key] = rate
        else:
            setattr(owner, key, rate)


def base_rates(trainer: tb.Trainer) -> list[float]:
    """Return each group's rate as the user gave it, or its peak in a cycle."""
    optimizer = trainer.optimizers[0]
    for scheduler in _schedulers(trainer):
        if hasattr(scheduler, "max_lrs"):
            return list(map(float, scheduler.max_lrs))
    keys = ("max_lr", "initial_lr", "lr")
    rates = [
        next((g[k] for k in keys if g.get(k) is not None), None) for g in optimizer.param_groups
    ]
    if None in rates:
        raise tb.ConfigurationError(
            f"{type(optimizer).__name__} has no `lr` to sweep. Give it a fixed learning rate."
        )
    return [float(rate or 0) for rate in rates]


def reference(trainer: tb.Trainer, model_rate: Any) -> float:
    """Return the rate that a suggestion stands for: the model's own, or else the largest."""
    rates = base_rates(trainer)
    is_used = isinstance(model_rate, (int, float)) and model_rate in rates
    return float(model_rate) if is_used else max(rates)


def set_rate(group: dict[str, Any], key: str, rate: float) -> None:
    if hasattr(group[key], "fill_"):
        group[key].fill_(rate)
    else:
        group[key] = rate


def rescale(trainer: tb.Trainer, factor: float) -> None:
    """Multiply the rates of the trainer's optimizer, and of torch's schedulers on it."""
    for group in trainer.optimizers[0].param_groups:
        for key in _GROUP_RATES:
            if key in group:
                set_rate(group, key, float(group[key]) * factor)
    for scheduler in _schedulers(trainer):
        for name in _FLOORS:
            if getattr(scheduler, name, None):
                setattr(scheduler, name, getattr(scheduler, name) * factor)
        for name in _SCHEDULER_RATES:
            if hasattr(scheduler, name):
                setattr(scheduler, name, [rate * factor for rate in getattr(scheduler, name)])


def _schedulers(trainer: tb.Trainer) -> list[Any]:
    return with_inner_schedulers(schedule.scheduler for schedule in trainer.schedulers)
