"""Putting objects back as they were, from copies in host memory."""

import collections
import contextlib
import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import trainbus as tb

_CONTAINERS = (dict, list, set, collections.deque)


class Snapshot:
    """The attributes of modules and optimizers, with all the containers and tensors in them.

    Going by attributes covers what no `state_dict` does: modes, gradients, buffers that are not
    persistent, torchmetrics' states, and a model's own counters. Everything is restored in place,
    so whoever holds a reference sees the old value too.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        # The user's own classes are followed too. A library's may hold files, locks or threads.
        self._user_packages = {"__main__", *map(_package_of, roots[:1])} - {"torch", "builtins"}
        self._arrays: list[tuple[Any, Any]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, torch.device, bool, Tensor | None]] = []
        self._seen: set[int] = set()
        for root in roots:
            self._visit(root)

    def _visit(self, item: Any) -> None:
        if id(item) in self._seen:
            return
        if isinstance(item, Tensor):
            self._seen.add(id(item))
            self._keep(item)
        elif isinstance(item, (*_CONTAINERS, tuple)):
            if not isinstance(item, tuple):
                self._seen.add(id(item))
                self._containers.append(
                    (item, list(item.items() if isinstance(item, dict) else item))
                )
            for part in item.values() if isinstance(item, dict) else item:
                self._visit(part)
        elif type(item).__name__ == "ndarray" and item.flags.writeable:
            self._arrays.append((item, item.copy()))
        elif isinstance(item, nn.Module) or self._is_followed(item):
            self._visit(vars(getattr(item, "raw", item) if hasattr(item, "step") else item))

    def _is_followed(self, item: object) -> bool:
        if isinstance(item, (type, Dataset)) or not hasattr(item, "__dict__"):
            return False
        has_steps = hasattr(item, "state_dict") and hasattr(item, "step")
        return has_steps or _package_of(item) in self._user_packages

    def _keep(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise tb.ConfigurationError(
                "The model has parameters with no values yet, which a sweep could not put back. "
                "Run one forward pass, or materialise them, first."
            )
        if tensor.is_leaf and not tensor.is_inference():
            values = tensor.detach().to("cpu", copy=True)
            self._tensors.append((tensor, values, tensor.device, tensor.requires_grad, tensor.grad))
            self._visit(tensor.grad)

    @torch.no_grad()
    def restore(self) -> None:
        for array, values in self._arrays:
            array[...] = values
        for container, items in self._containers:
            container.clear()
            if isinstance(container, dict):
                for key, value in items:
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(items)
        for tensor, values, device, requires_grad, _ in self._tensors:
            tensor.grad = None
            if (tensor.device, tensor.dtype, tensor.shape) != (device, values.dtype, values.shape):
                tensor.data = values.to(device)
            elif tensor.is_sparse or not torch.equal(tensor.cpu(), values):  # Some are read-only.
                tensor.copy_(values)
            tensor.requires_grad_(requires_grad)
        for tensor, *_, gradient in self._tensors:
            tensor.grad = gradient


def _package_of(item: object) -> str:
    return type(item).__module__.partition(".")[0]


def keep_loader(loader: Any, undo: contextlib.ExitStack) -> Any:
    """Return a loader with the same batches. Closing `undo` leaves `loader` where it is now."""
    parts: list[Any] = [
        getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")
    ]
    for sampler in parts[1:]:
        undo.callback(Snapshot([sampler]).restore)
    if isinstance(loader, DataLoader):
        # The copy starts its own workers, and has its own position in the data.
        loader = copy.copy(loader)
        vars(loader)["_iterator"] = None
    else:
        parts.append(loader)
    for part in parts:
        if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            undo.callback(part.load_state_dict, copy.deepcopy(part.state_dict()))
        elif hasattr(part, "__dict__"):
            undo.callback(vars(part).update, dict(vars(part)))
    return loader


def keep_plugins(plugins: Iterable[Any], undo: contextlib.ExitStack) -> None:
    """Have `undo` give each plugin that has a `state_dict` its present state back."""
    for plugin in plugins:
        if hasattr(plugin, "state_dict"):
            undo.callback(plugin.load_state_dict, _on_host(plugin.state_dict()))


def _on_host(state: Any) -> Any:
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if type(state) in (dict, collections.OrderedDict):
        return type(state)((key, _on_host(value)) for key, value in state.items())
    return (
        type(state)(map(_on_host, state)) if type(state) in (list, tuple) else copy.deepcopy(state)
    )
