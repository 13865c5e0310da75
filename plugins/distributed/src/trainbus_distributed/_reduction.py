"""Averaging gradients over the ranks: during the backward pass, or after it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import trainbus as tb
from trainbus.inspection import is_sharded
from trainbus.weights import graph_nodes

_NEAR_THE_LOSS = 16  # A loss that was computed from cached gradients has only a few nodes.


class _Holder(nn.Module):
    """Holds the parameters and an anchor, which is a parameter with no values.

    A rank with no loss needs something to backpropagate. If that were the real parameters, those
    that no rank used would get zero gradients, and weight decay would move them.
    """

    def __init__(self, parameters: Sequence[Tensor], *, anchored: bool) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)
        self.anchors = nn.ParameterList([parameters[0].new_zeros(0)] * anchored)

    def forward(self, loss: Tensor | None) -> Tensor:
        if loss is None:
            return torch.stack([p.sum().real for p in self.anchors or self.held]).sum() * 0
        # Unless every parameter has had a gradient, torch waits for the device to learn who used
        # it. The anchor gets its own apart from the loss, or torch would warn that all are used.
        for anchor in self.anchors:
            anchor.backward(anchor.detach())
        return loss


class Reducer:
    """Puts torch's DistributedDataParallel around the parameters, and not around the model.

    Its forward pass only hands a finished loss through, which arms the reduction for that one
    backward pass. So earlier batches need no `no_sync`, a step may return None after its forward
    pass, and a compiled step is inside the strategy whatever the plugins' order.

    An armed pass takes a parameter's first gradient for its last. That is wrong if the pass starts
    others, as a cached loss and reentrant checkpointing do. Such a pass runs unarmed, and a
    stand-in's follows it. That makes the same reductions, so each rank can decide for itself.
    """

    def __init__(self, parameters: Sequence[Tensor], options: Mapping[str, Any], hook: Any) -> None:
        self.parameters = parameters
        ours = {"find_unused_parameters": not options.get("static_graph")}
        options = {**ours, "gradient_as_bucket_view": True, **options}
        holder = _Holder(parameters, anchored=options["find_unused_parameters"])
        self._wrapper = DistributedDataParallel(holder, init_sync=False, **options)
        if hook is not None:
            self._wrapper.register_comm_hook(*(hook if isinstance(hook, tuple) else (None, hook)))
        self._unarmed: Tensor | None = None
        self._nests: bool | None = False if options.get("static_graph") else None
        """Whether this model's backward passes start others. None until one has been watched."""

    def arm(self, loss: Tensor) -> Tensor:
        if self._nests is False and not _has_hooked_leaf(loss):
            return self._wrapper(loss)  # type: ignore[no-any-return]
        self._unarmed = loss
        return loss

    def stand_in(self) -> Any:
        return self._wrapper(None)

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Surround a backward pass. If `arm` has left it unarmed, reduce the gradients after it."""
        loss, self._unarmed = self._unarmed, None
        if loss is None:
            yield
            return
        try:
            with self._watching(loss) if self._nests is None else contextlib.nullcontext():
                yield
        except tb.SkipUpdate:
            self.stand_in().backward()
            raise
        self.stand_in().backward()

    @contextlib.contextmanager
    def _watching(self, loss: Tensor) -> Iterator[None]:
        """Find out whether parameters get gradients that the loss's own graph does not explain."""
        reached = {getattr(node, "variable", None) for node in graph_nodes(loss)}
        given: list[Tensor] = []
        with contextlib.ExitStack() as stack:
            for parameter in (each for each in self.parameters if each.requires_grad):
                stack.enter_context(parameter.register_post_accumulate_grad_hook(given.append))
            yield
        self._nests = len(given) > len(reached.intersection(given))


def _has_hooked_leaf(loss: Tensor) -> bool:
    nodes = itertools.islice(graph_nodes(loss), _NEAR_THE_LOSS)
    leaves = (loss, *(node.variable for node in nodes if hasattr(node, "variable")))
    return any(leaf._backward_hooks and not isinstance(leaf, nn.Parameter) for leaf in leaves)  # noqa: SLF001


def usage(parameters: Sequence[Tensor]) -> tuple[int, int]:
    """Return two bit masks: which parameters have a gradient, and which a sparse one."""
    gradients = [(1 << at, p.grad) for at, p in enumerate(parameters) if p.grad is not None]
    return sum(bit for bit, _ in gradients), sum(bit for bit, g in gradients if g.is_sparse)


@torch.no_grad()
def average(parameters: Sequence[Tensor], usages: Sequence[tuple[int, int]], gloo: Any) -> None:
    """Average the gradients that any rank has, in one reduction for each type and device."""
    ranks = len(usages)
    dense = []
    for at, parameter in enumerate(parameters):
        if not any(used >> at & 1 for used, _ in usages):
            continue
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if any(sparse >> at & 1 for _, sparse in usages):
            share = (gradient if gradient.is_sparse else gradient.to_sparse(1)).cpu() / ranks
            # NCCL has no sparse reduction, and a group that the user made may have only NCCL.
            dist.all_reduce(share, group=gloo)
            parameter.grad = share.to(parameter.device)
        else:
            parameter.grad = gradient
            dense.append(gradient)
    average_in_place(dense, ranks)


@torch.no_grad()
def average_in_place(tensors: Iterable[Tensor], ranks: int) -> None:
    kinds: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for alike in kinds.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in alike]).div_(ranks)
        dist.all_reduce(flat)
        for tensor, mean in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
            tensor.copy_(mean.view_as(tensor))


@torch.no_grad()
def broadcast_in_place(tensors: Iterable[Tensor], source: int = 0) -> None:
    for tensor in tensors:
        # Each rank keeps its own shards, and builds sparse data such as an adjacency matrix itself.
        if tensor.layout is not torch.strided or is_sharded(tensor):
            continue
        dense = tensor.detach().contiguous()
        dist.broadcast(dense.reshape(-1).view(torch.uint8), source)  # gloo lacks some dtypes.
        if dense.data_ptr() != tensor.data_ptr():
            tensor.copy_(dense)
