"""Gradual unfreezing (Howard and Ruder, 2018): train the head first, and then ever more layers."""

from collections.abc import Sequence

from torch import nn

import trainbus as tb
from trainbus.inspection import parameters_of


class GradualUnfreezing:
    """Unfreezes the next of the submodules named in `layers` after every `every` updates.

    Each gets a parameter group whose rate is the last group's times `factor`. Build the optimizer
    in `configure_optimizers`, from the parameters that have `requires_grad`.
    """

    def __init__(self, layers: Sequence[str], every: int, factor: float = 0.4) -> None:
        self.due = {every * number: name for number, name in enumerate(layers, 1)}
        self.factor = factor

    def prepare_model(self, trainer: tb.Trainer, model: nn.Module) -> None:
        # A resume restores what was unfrozen and the added groups, so this needs no state.
        for step, name in self.due.items():
            model.get_submodule(name).requires_grad_(trainer.progress.step >= step)

    def fit_start(self, trainer: tb.Trainer) -> None:
        if not all(p.requires_grad for p in parameters_of(trainer.optimizers)):
            raise tb.ConfigurationError("Leave the frozen layers out of the optimizer at first.")

    def window_end(self, trainer: tb.Trainer, model: nn.Module, applied: bool) -> None:
        if applied and (name := self.due.get(trainer.progress.step)):
            layer, optimizer = model.get_submodule(name).requires_grad_(True), trainer.optimizers[0]
            rate = optimizer.param_groups[-1]["lr"] * self.factor
            optimizer.add_param_group({"params": list(layer.parameters()), "lr": rate})
