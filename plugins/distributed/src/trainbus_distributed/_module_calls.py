"""Recording the modules that a step calls. With sharded parameters, the ranks must agree."""

import functools
import zlib
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from trainbus.weights import graph_nodes
from trainbus_distributed._gathered import Route


class ModuleCalls:
    """Records the calls of `units`, which fetch their parameters, and of other modules."""

    def __init__(
        self, model: nn.Module, units: Collection[nn.Module], announce: Callable[[str, bool], None]
    ) -> None:
        """`announce` gets each unit's name, and whether an earlier call has implied this one."""
        self.recording = False
        self.fetches, self.has_units = bool(units), any(unit is not model for unit in units)
        units = {unit for unit in units if unit is not model}
        self.order: list[str] = []
        self.used: set[str] = set()
        self._announce = announce
        on_fetch, on_use = torch.compiler.disable(self._record_fetch), self._record_use
        self._handles = [
            module.register_forward_pre_hook(
                functools.partial(on_fetch if module in units else on_use, name), prepend=True
            )
            for name, module in model.named_modules()
            if module in units or any(p.requires_grad for p in module.parameters(recurse=False))
        ]
        self._in_sequence = False
        for name, module in model.named_modules():
            if _calls_units_in_one_order(module, units):
                enter = functools.partial(torch.compiler.disable(self._enter_sequence), name)
                leave = torch.compiler.disable(self._leave_sequence)
                self._handles.append(module.register_forward_pre_hook(enter))
                self._handles.append(module.register_forward_hook(leave, always_call=True))
        self._model = model
        self._names: dict[Tensor, str] = {}
        self._named: set[str] = set()
        record_names = torch.compiler.disable(self._record_names)
        self._handles += [  # These run after the engine's hook, which may replace the tensors.
            module.register_forward_pre_hook(functools.partial(record_names, name))
            for name, module in model.named_modules()
            if module in units
        ]

    def step_begins(self) -> None:
        self._record_names("", self._model)

    def reached(self, loss: Tensor | None) -> int:
        """Return a checksum of the parameters and collectives that `loss` will give a gradient."""
        names = set()
        for node in () if loss is None else graph_nodes(loss):
            if (leaf := getattr(node, "variable", None)) in self._names:
                names.add(self._names[leaf])
            elif isinstance(route := getattr(node, "route", None), Route):
                names.add(str(route.number))
        return zlib.crc32("\n".join(sorted(names)).encode())

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def take(self) -> int:
        """Return a checksum of the calls since the last `take`, or 0 if there were none."""
        text = "\n".join([*self.order, *sorted(self.used)]) if self.order or self.used else None
        self.order, self.used = [], set()
        return 0 if text is None else zlib.crc32(text.encode()) + 1

    def _record_fetch(self, name: str, *_: object) -> None:
        if self.recording:
            self.order.append(name)
            self._announce(name, self._in_sequence)

    def _enter_sequence(self, name: str, *_: object) -> None:
        """Announce a `Sequential`, which implies each of its members."""
        if self.recording:
            self._announce(name, False)
        self._in_sequence = True

    def _leave_sequence(self, *_: object) -> None:
        self._in_sequence = False

    def _record_names(self, name: str, module: nn.Module, *_: object) -> None:
        if name not in self._named:
            self._named.add(name)
            self._names.update({p: key for key, p in module.named_parameters(name)})

    def _record_use(self, name: str, *_: object) -> None:
        # Only gradients depend on this record. In a compiled step it would break the graph.
        if not torch.compiler.is_compiling() and self.recording and torch.is_grad_enabled():
            self.used.add(name)


def _calls_units_in_one_order(module: nn.Module, units: Collection[nn.Module]) -> bool:
    """Return whether `module` is a plain `Sequential` whose units are all its own members."""
    if type(module) is not nn.Sequential or sum(member in units for member in module) < 2:
        return False
    return not any(part in units for member in module for part in list(member.modules())[1:])
