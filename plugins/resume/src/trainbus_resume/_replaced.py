"""Getting back optimizers that a fit has put in place of the script's first ones."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LRScheduler

import trainbus as tb
from trainbus.inspection import plain_name, uncompiled

_ADVICE = (
    "Return them from the hook `configure_optimizers`, which may look at `trainer.progress`, and "
    "call `trainer.configure_optimizers()` with no argument."
)


def marker(trainer: tb.Trainer, *, asked: bool) -> dict[str, Any]:
    """Say where and how the optimizers have just been replaced."""
    for schedule in () if asked or not trainer.listeners("save_point") else trainer.schedulers:
        held = vars(schedule.scheduler)
        functions = any(callable(value) for value in held.values())
        if functions or not held.keys().isdisjoint({"lr_lambdas", "_schedulers"}):
            raise tb.ConfigurationError(
                f"A resume could not build this {type(schedule.scheduler).__name__} again, since "
                f"it holds functions or other schedulers. {_ADVICE}"
            )
    progress = trainer.progress
    place = {"step": progress.step, "epoch": progress.epoch, "batch_idx": progress.batch_idx}
    return {"asked": asked, "place": place}


def ask_again(trainer: tb.Trainer, place: Mapping[str, int]) -> None:
    """Emit `configure_optimizers` with the counters that it was given then."""
    now = {name: getattr(trainer.progress, name) for name in place}
    try:
        _set_counters(trainer, place)
        trainer.configure_optimizers()
    finally:
        _set_counters(trainer, now)


def _set_counters(trainer: tb.Trainer, values: Mapping[str, int]) -> None:
    for name, value in values.items():
        setattr(trainer.progress, name, value)


def rebuilt(trainer: tb.Trainer, saved: Mapping[str, Any]) -> object:
    """Build the saved optimizers and schedulers, from classes that are defined already."""
    model = uncompiled(trainer.run_state.training.model)
    own = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    optimizers = []
    for entry in saved["optimizers"]:
        groups = zip(entry["state"].get("param_groups", ()), entry["names"], strict=False)
        try:
            given = [{**group, "params": [own[name] for name in names]} for group, names in groups]
            optimizers.append(_defined(Optimizer, entry["type"])(given))
        except (KeyError, TypeError, ValueError) as error:
            raise tb.ConfigurationError(
                f"The run had gone on to a {entry['type']}, which cannot be built again from its "
                f"state ({error!r}). {_ADVICE}"
            ) from error
    schedules = []
    for entry, described in zip(saved["schedulers"], saved["setup"]["schedules"], strict=True):
        scheduler: Any = object.__new__(_defined(LRScheduler, entry["type"]))
        vars(scheduler).update(copy.deepcopy(entry["state"]))
        scheduler.optimizer = optimizers[described["optimizer"]]
        ConstantLR(scheduler.optimizer, 1.0)  # A scheduler's constructor marks the optimizer.
        schedules.append({"scheduler": scheduler, "monitor": described["monitor"]})
        schedules[-1] |= described["timing"]
    return optimizers, schedules


def _defined(base: type, name: str) -> Any:
    named = [kind for kind in _subclasses(base) if kind.__name__ == name]
    if len({kind.__module__ for kind in named}) != 1:
        raise tb.ConfigurationError(
            f"The run had gone on to a {name}, and {len(named)} classes have that name. {_ADVICE}"
        )
    return named[-1]


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)
