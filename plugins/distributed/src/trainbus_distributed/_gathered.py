"""The gradient of tensors that were gathered: it is summed over the ranks, and goes to the sender.

Usually the ranks exchange it in their backward passes. But under DDP they do not make those
together: a rank may have no loss, or be at its window's end, and each scales its gradients in its
own way until then. So there `joined` exchanges it beforehand, and makes it a term of the loss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import GradientEdge, get_gradient_edge

import trainbus as tb


@attrs.define(eq=False)
class Route:
    """The way back for the gradient of one collective."""

    number: int
    """The ranks count such collectives alike."""
    exchange: Callable[[Sequence[Tensor | None]], list[Tensor] | None]
    """It takes the gradients of all ranks' tensors and returns this rank's, if any rank had one."""
    used: bool = False
    """It is true once a backward pass has come this way."""
    closed: bool = False
    """It is true once `joined` has taken the gradient over."""


@attrs.frozen(eq=False)
class Gathered:
    route: Route
    sent: Sequence[Tensor]
    received: Sequence[Tensor]
    edges: Sequence[GradientEdge]
    """Where `received` were in the graph before the step could change them in place."""


def attached(route: Route, sent: Sequence[Tensor], received: Sequence[Tensor]) -> Gathered:
    """Give what was received a history, which leads to what this rank has sent."""
    anchor = torch.zeros((), requires_grad=True)  # A rank that sent nothing takes part too.
    sent = [tensor.clone() for tensor in sent]  # The step may go on to change its own in place.
    received = _Gather.apply(route, received, anchor, *sent)  # type: ignore[no-untyped-call]
    return Gathered(route, sent, received, list(map(get_gradient_edge, received)))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, received: Sequence[Tensor], *own: Tensor) -> Any:
        ctx.route, ctx.count = route, len(own) - 1
        ctx.set_materialize_grads(False)
        return tuple(received)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        own = None
        if not ctx.route.closed:
            ctx.route.used, own = True, ctx.route.exchange(gradients)
        return None, None, None, *(own or [None] * ctx.count)


class _WithGradients(torch.autograd.Function):
    """Leaves a loss's value as it is, and adds given gradients to those of some tensors."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *_tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        factor = given[0].reshape(())
        return given[0], None, *(each * factor.to(each.device) for each in ctx.gradients)


def joined(
    trainer: tb.Trainer,
    collectives: Sequence[Gathered],
    gather: Callable[[Any], list[Any]],
    loss: Tensor | None,
    weight: float,
) -> tuple[Tensor, float] | None:
    """Return a loss and a weight that also carry the other ranks' gradients for this rank's rows.

    A rank with the weight 0 may have rows that matter to the others. So all ranks with rows get the
    mean weight, and their losses make up for it. None leaves the loss as it is.
    """
    has_rows = any(tensor.numel() for each in collectives for tensor in each.sent)
    by_step = any(each.route.used for each in collectives)
    value = float(loss.detach()) if by_step and loss is not None else None
    ranks = [each for each in gather((weight, has_rows, value)) if each[0] or each[1]]
    weights, _, values = zip(*ranks, strict=True) if ranks else ((), (), ())
    if not any(weights):
        return None
    mean = sum(weights) / len(weights)
    if any(values) and len(set(weights)) > 1:
        if len(set(values)) > 1:
            raise tb.ConfigurationError(
                "The step has run a backward pass of its own through `all_gather`, which took all "
                f"ranks' losses to count alike, but they have the weights {list(weights)}. Return "
                'the same "loss_weight" on each, such as the number of rows that were gathered.'
            )
        weight = mean  # All ranks have one loss, so only the sum of the weights matters.
    own = loss * (weight / mean) if loss is not None and weight else None
    terms = _exchanged(trainer, collectives, own)
    if (terms is None and not by_step) or not (weight or has_rows):
        return None
    own = torch.zeros((), device=trainer.device) if own is None else own
    tensors, gradients = zip(*terms, strict=True) if terms else ((), ())
    return _WithGradients.apply(own, gradients, *tensors), mean  # type: ignore[no-untyped-call]


def _exchanged(
    trainer: tb.Trainer, collectives: Sequence[Gathered], loss: Tensor | None
) -> list[tuple[Tensor, Tensor]] | None:
    """Return what this rank sent, with the gradients of all ranks' losses. None if none has any."""
    scale = trainer.hook.scale_loss(torch.ones((), device=trainer.device))  # For fp16's range.
    roots = [(loss, scale.expand_as(loss))] if loss is not None and loss.requires_grad else []
    own, flowed = len(roots), False
    for each in reversed(collectives):  # A later collective may depend on an earlier one.
        each.route.closed = True
        gradients: Sequence[Tensor | None] = ()
        if roots:
            outputs, seeds = zip(*roots, strict=True)
            gradients = torch.autograd.grad(
                outputs, each.edges, seeds, retain_graph=True, allow_unused=True
            )
        if (summed := each.route.exchange(gradients)) is not None:
            roots += zip(each.sent, summed, strict=True)
            flowed = True
    return [(sent, seed / scale.to(seed.device)) for sent, seed in roots[own:]] if flowed else None
