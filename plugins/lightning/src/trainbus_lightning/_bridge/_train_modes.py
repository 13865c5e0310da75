"""Saving and restoring train or eval modes, where trainbus changes them and Lightning does not."""

from collections.abc import Mapping

from torch import nn


def modes_of(model: nn.Module) -> dict[nn.Module, bool]:
    return {module: module.training for module in model.modules()}


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    # Parents come first, and `train` is called because modules override it to do real work.
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
