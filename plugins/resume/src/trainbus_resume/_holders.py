"""Which objects of a model and of its data have attributes that a state may hold."""

# ruff: noqa: SLF001 (torch has no public names for a module's own dicts)

import itertools
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

import trainbus as tb
from trainbus.inspection import plain_name, uncompiled, with_inner_schedulers
from trainbus_resume._attributes import Holders
from trainbus_resume._saved import saved_objects
from trainbus_resume._search import is_users, objects_in

_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {
    "_compiled_call_impl", "_attachment", "_constructor_arguments", "_flat_weights",
    "_flat_weight_refs",
}  # fmt: skip
# A torchmetrics wrapper keeps these beside the states that the plugin for metrics saves.
_OF_WRAPPERS = ("min_val", "max_val", "_num_vals_seen", "_increment_called")
_MOST_SCHEDULERS = 64  # A longer list is data, and is not searched to its end.


class _Items:
    """A dict's items as attributes."""

    def __init__(self, items: dict[str, Any]) -> None:
        self.__dict__ = items


def of_model(trainer: tb.Trainer, model: nn.Module) -> Holders:
    """Return the modules, and the schedulers and objects of the user's classes that they hold."""
    engines = (tb.Traits.of(plugin).module_attributes for plugin in trainer.plugins.values())
    left, found = _MODULE_INTERNALS.union(*engines), {}
    stepped = schedulers_in([schedule.scheduler for schedule in trainer.schedulers])
    seen = set(map(id, [*saved_objects(trainer), *stepped]))
    for name, module in uncompiled(model).named_modules():
        if uncompiled(module) is module:
            values = _of_module(module, left)
            found[plain_name(name)] = module, values
            _add_helpers(found, plain_name(name), values, seen, depth=2)
    return found


def of_data(trainer: tb.Trainer, source: object) -> Holders:
    """Return the datasets, samplers, transforms and other objects of the user's own classes."""
    kept_otherwise = set(map(id, saved_objects(trainer)))
    return {
        path: (value, dict(vars(value)))
        for path, value in objects_in(source, but=kept_otherwise)
        if _is_helper(value) and id(value) not in kept_otherwise
    }


def schedulers_in(value: Any, but: Collection[int] = ()) -> list[LRScheduler]:
    """Return the schedulers that the value is or lists, with those inside a `SequentialLR`."""
    listed = value if type(value) in (list, tuple) else [value]
    some = itertools.islice(value.values() if type(value) is dict else listed, _MOST_SCHEDULERS)
    return with_inner_schedulers(s for s in some if isinstance(s, LRScheduler) and id(s) not in but)


def _of_module(module: nn.Module, left: Collection[str]) -> dict[str, Any]:
    own = vars(module)
    if hasattr(module, "_reductions") or type(module).__module__.startswith("torchmetrics"):
        return {name: own[name] for name in _OF_WRAPPERS if name in own}
    # Pruning and the weight norms work a weight out again before each call.
    values = {
        name: value
        for name, value in own.items()
        if name not in left and not any(name + end in module._parameters for end in ("_orig", "_g"))
    }
    unsaved = (name for name in module._non_persistent_buffers_set if name in module._buffers)
    return values | {name: module._buffers[name] for name in unsaved}


def _add_helpers(
    found: dict[str, Any], path: str, values: dict[str, Any], seen: set[int], *, depth: int
) -> None:
    for name, value in values.items() if depth else ():
        if name == "hparams" and isinstance(value, dict):
            found[f"{path}/{name}"] = _Items(value), dict(value)
        elif schedulers := schedulers_in(value, but=seen):
            seen.update(map(id, schedulers))
            for at, each in enumerate(schedulers):
                found[f"{path}/{name}/{at}"] = each, dict(vars(each))
        elif _is_helper(value) and id(value) not in seen and not hasattr(value, "state_dict"):
            seen.add(id(value))
            found[f"{path}/{name}"] = value, dict(vars(value))
            _add_helpers(found, f"{path}/{name}", vars(value), seen, depth=depth - 1)


def _is_helper(value: object) -> bool:
    return is_users(type(value)) and hasattr(value, "__dict__") and not isinstance(value, nn.Module)
