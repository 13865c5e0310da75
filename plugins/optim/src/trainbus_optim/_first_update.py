"""Checking, at a fit's first update, that training trains."""

import warnings
from collections.abc import Collection, Iterator

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

import trainbus as tb
from trainbus.inspection import parameters_of, plain_name, plugins_with
from trainbus.weights import graph_nodes

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_MOST_NAMES = 4


class FirstUpdate:
    """Notes what the losses of one update depend on."""

    def __init__(self) -> None:
        self._reached: set[Tensor] = set()
        self._losses = 0
        self._opaque = False  # A custom function's backward pass may reach any parameter.
        self._in_eval_mode: list[str] = []

    def note(self, model: nn.Module, loss: Tensor) -> None:
        self._losses += 1
        if loss.is_leaf:
            self._reached.add(loss)
        for node in graph_nodes(loss):
            self._opaque |= isinstance(node, BackwardCFunction)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                self._reached.add(leaf)
        self._in_eval_mode = self._in_eval_mode or list(self._parts_in_eval_mode("", model))

    def check(self, trainer: tb.Trainer) -> None:
        held = set(parameters_of(trainer.optimizers))
        trained = any(isinstance(leaf, nn.Parameter) or leaf in held for leaf in self._reached)
        # A hook of the loss may run the real backward pass, as in a loss from cached gradients.
        trained = trained or any(parameter.grad is not None for parameter in held)
        if self._losses and held and not (trained or self._opaque):
            raise tb.ConfigurationError(
                "The loss of the first update depends on no parameter, so nothing would train. "
                "Look for a `detach`, an `item` or a new tensor between the model and the loss, "
                "and for a model that is frozen."
            )
        if left_out := self._left_out(trainer, held):
            warnings.warn(
                f"No optimizer holds {_listed(left_out)}, on which the loss depends. Give them "
                "to an optimizer, or freeze them with `requires_grad_(False)`.",
                stacklevel=2,
            )
        if self._in_eval_mode:
            warnings.warn(
                f"Dropout is off in {_listed(self._in_eval_mode)}, which trains in eval mode, as "
                "`from_pretrained` leaves a model. Call `train()` on it, or set its dropout to 0.",
                stacklevel=2,
            )

    def _left_out(self, trainer: tb.Trainer, held: set[Tensor]) -> list[str]:
        own = {parameter: name for name, parameter in trainer.model.named_parameters()}
        # An engine's optimizers hold copies, and one that holds nothing was warned of at once.
        copies = any(not isinstance(p, nn.Parameter) for p in held) or held.isdisjoint(own)
        if copies or plugins_with(trainer, "accumulates_gradients"):
            return []
        return [name for p, name in own.items() if p in self._reached and p not in held]

    def _parts_in_eval_mode(self, name: str, module: nn.Module) -> Iterator[str]:
        if module.training:
            for key, child in module.named_children():
                yield from self._parts_in_eval_mode(f"{name}.{key}".lstrip("."), child)
        elif not self._reached.isdisjoint(module.parameters()) and any(
            not part.training and _dropout_of(part) for part in module.modules()
        ):
            yield name or type(module).__name__


def _dropout_of(module: nn.Module) -> float:
    if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
        return module.dropout
    return module.p if isinstance(module, _DROPOUTS) else 0.0


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(f"`{plain_name(name)}`" for name in list(names)[:_MOST_NAMES])
    return f"{shown} and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else shown
