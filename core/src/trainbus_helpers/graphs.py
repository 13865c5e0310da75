"""Walking the graph that autograd has recorded."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def graph_nodes(tensor: Tensor) -> Iterator[Any]:
    """Yield each node behind `tensor` once, the nearest first. A leaf's node has a `variable`."""
    nodes: list[Any] = [] if tensor.grad_fn is None else [tensor.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        yield node
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
