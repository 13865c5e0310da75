"""Averaging gradients over the ranks: during the backward pass, or after it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainbus.inspection import is_sharded


class _Holder(nn.Module):
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Reducer:
    """Puts torch's DistributedDataParallel around the parameters, and not around the model.

    Its forward pass only hands a finished loss through, which arms the reduction for that one
    backward pass. So earlier batches need no `no_sync`, a step may return None after its forward
    pass, and a compiled step is inside the strategy whatever the plugins' order.
    """

    def __init__(self, parameters: Sequence[Tensor], options: Mapping[str, Any], hook: Any) -> None:
        self.parameters = parameters
        ours = {"find_unused_parameters": not options.get("static_graph")}
        options = {**ours, "gradient_as_bucket_view": True, **options}
        # A rank with no loss needs something to backpropagate. If that were the real parameters,
        # those that no rank used would get zero gradients, and weight decay would move them.
        anchor = (
            [nn.Parameter(parameters[0].new_zeros(1))] if options["find_unused_parameters"] else []
        )
        self._stand_ins = anchor or parameters
        self._wrapper = DistributedDataParallel(
            _Holder([*parameters, *anchor]), init_sync=False, **options
        )
        if hook is not None:
            self._wrapper.register_comm_hook(*(hook if isinstance(hook, tuple) else (None, hook)))

    def arm(self, loss: Tensor) -> Tensor:
        armed: Tensor = self._wrapper(loss)
        return armed

    def stand_in(self) -> Tensor:
        return self.arm(torch.stack([p.sum().real for p in self._stand_ins]).sum() * 0)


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
def copy_from_rank_zero(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        # Each rank keeps its own shards, and builds sparse data such as an adjacency matrix itself.
        if tensor.layout is not torch.strided or is_sharded(tensor):
            continue
        dense = tensor.detach().contiguous()
        dist.broadcast(dense.reshape(-1).view(torch.uint8), 0)  # gloo lacks some dtypes.
        if dense.data_ptr() != tensor.data_ptr():
            tensor.copy_(dense)
