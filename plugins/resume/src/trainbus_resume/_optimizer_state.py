"""Saving optimizers' states with their parameters' names, so that each finds its own again."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

import trainbus as tb
from trainbus import nested
from trainbus.inspection import is_sharded
from trainbus.weights import parameter_names, plain_name
from trainbus_resume import hookspecs


def describe(optimizer: Optimizer, model: nn.Module, trainer: tb.Trainer) -> dict[str, Any]:
    entry = {
        "type": type(optimizer).__name__,
        "state": hookspecs.of(trainer).optimizer_state(optimizer),
    }
    names = parameter_names(model, optimizer.param_groups)
    # An engine that keeps the optimizer's state also keeps the master copies in its groups.
    provider = trainer.provider("optimizer_state")
    own_state = provider is not None and provider.traits.essential
    outside = _outside(optimizer.param_groups, names) if own_state else {}
    return entry | {"names": names, "outside": {k: v.detach() for k, v in outside.items()}}


def saved_groups(optimizer: Optimizer, model: nn.Module, entry: Mapping[str, Any]) -> list[Any]:
    """Return the optimizer's groups, with those that training added as they were at the save."""
    names, groups = entry["names"], list(optimizer.param_groups)
    if names is None or "param_groups" not in entry["state"]:
        return groups
    own = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    for added in names[len(groups) :]:
        if missing := [name for name in added if name not in own]:
            raise tb.ConfigurationError(
                f"Training added a group with {missing[0]} to the {entry['type']}, and this model "
                "has no such parameter. Make it part of the model from the start."
            )
        groups.append({"params": [own[name] for name in added]})
    return groups[: len(names)]


def matched(
    optimizer: Optimizer, model: nn.Module, entry: Mapping[str, Any], groups: Any = None
) -> Mapping[str, Any]:
    """Return the saved state with its slots in the order of `groups`, or refuse it."""
    kind, state = type(optimizer).__name__, entry["state"]
    held = groups or optimizer.param_groups
    live = parameter_names(model, held)
    sizes = [len(group["params"]) for group in state.get("param_groups", held)]
    if sizes != list(map(len, live)):
        raise tb.ConfigurationError(
            f"The saved {kind} has parameter groups of the sizes {sizes}, but this run's has "
            f"{list(map(len, live))}. Build the same groups, or load the weights alone."
        )
    for name, parameter in _outside(held, live).items():
        if (value := entry["outside"].get(name, parameter)).shape != parameter.shape:
            raise tb.ConfigurationError(
                f"The saved {kind} holds a parameter outside the model of the shape "
                f"{tuple(value.shape)}, where this run's has {tuple(parameter.shape)}. Give it the "
                "same parameters, in the same order."
            )
    saved = entry["names"] or live
    if saved == live:
        return state  # type: ignore[no-any-return]
    for number, (was, now) in enumerate(zip(saved, live, strict=False)):
        if strangers := sorted(set(now) - set(was)):
            raise tb.ConfigurationError(
                f"Group {number} of this run's {kind} holds {strangers[0]}, and the saved group "
                "does not. Build the same groups, in the same order, or load the weights alone."
            )
    if state.keys() != {"state", "param_groups"} or isinstance(optimizer, LBFGS):
        raise tb.ConfigurationError(
            f"This run's {kind} has its parameters in another order than the saved one, and its "
            "state cannot be reordered. Give them in the same order, or load the weights alone."
        )
    groups = []
    for group, was, now in zip(state["param_groups"], saved, live, strict=True):
        places = {name: at for at, name in enumerate(was)}
        listed = (key for key in ("params", "param_names") if key in group)
        groups.append({**group, **{k: [group[k][places[name]] for name in now] for k in listed}})
    return {**state, "param_groups": groups}


def load(
    optimizer: Optimizer,
    model: nn.Module,
    trainer: tb.Trainer,
    entry: Mapping[str, Any],
    takes_shards: bool,
) -> None:
    groups = saved_groups(optimizer, model, entry)
    keep_groups(optimizer, len(groups))
    for group in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group(group)
    # An optimizer keeps the tensors and lists that it is given, and goes on to change them.
    state = matched(optimizer, model, entry)
    taken = filter(is_sharded, nested.leaves(state)) if takes_shards else ()
    own = copy.deepcopy(state, {id(shard): shard for shard in taken})
    hookspecs.of(trainer).load_optimizer_state(optimizer, own)
    names = parameter_names(model, optimizer.param_groups)
    with torch.no_grad():
        for name, parameter in _outside(optimizer.param_groups, names).items():
            value = entry["outside"].get(name)
            if value is not None:
                whole = is_sharded(value) and not is_sharded(parameter)
                parameter.copy_(value.full_tensor() if whole else value)


def keep_groups(optimizer: Optimizer, count: int) -> None:
    """Take away the groups after the first `count`, which training has added."""
    while len(optimizer.param_groups) > count:
        for parameter in optimizer.param_groups.pop()["params"]:
            optimizer.state.pop(parameter, None)


def _outside(groups: Sequence[Mapping[str, Any]], names: list[list[str]]) -> dict[str, Tensor]:
    return {
        name: parameter
        for group, listed in zip(groups, names, strict=True)
        for name, parameter in zip(listed, group["params"], strict=True)
        if name.startswith("<")
    }
