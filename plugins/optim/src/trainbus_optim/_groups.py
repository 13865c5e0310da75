"""Making torch's schedulers follow a parameter group that is added during training."""

from typing import Any

from trainbus.inspection import with_inner_schedulers

_RATES = ("max_lr", "min_lr", "swa_lr")  # These options of a group are in proportion to its rate.
_SHARED = ("base_momentum", "max_momentum")
_LISTS = ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums")


def follow(scheduler: Any) -> None:
    """A new group keeps the rate that it was given, and from then on moves with the first group."""
    first, *others = groups = scheduler.optimizer.param_groups
    if not others:
        return
    for group in others if "initial_lr" in first else ():
        if "initial_lr" not in group:
            factor = float(first["lr"]) / float(first["initial_lr"] or 1)
            group["initial_lr"] = float(group["lr"]) / (factor or 1)
        for key in (key for key in (*_RATES, *_SHARED) if key in first and key not in group):
            group[key] = first[key] * (_share(group, first) if key in _RATES else 1)
    for each in with_inner_schedulers([scheduler]):
        for name in (*_LISTS, "base_lrs", "max_lrs", "_last_lr"):
            values = getattr(each, name, None)
            if isinstance(values, list) and 0 < len(values) < len(groups):
                new = [_entry(name, values[0], group, first) for group in groups[len(values) :]]
                setattr(each, name, values + new)


def _entry(name: str, of_first: Any, group: dict[str, Any], first: dict[str, Any]) -> Any:
    if name == "max_lrs":
        return of_first * _share(group, first)
    return of_first if name in _LISTS else group["initial_lr" if name == "base_lrs" else "lr"]


def _share(group: dict[str, Any], first: dict[str, Any]) -> float:
    return float(group["initial_lr"]) / float(first["initial_lr"] or 1)
