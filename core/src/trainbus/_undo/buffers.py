"""Putting a model's buffers back."""

# ruff: noqa: SLF001 (torch has no public names for a module's own dicts)

import operator
from collections.abc import Callable, Container

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainbus._undo.values import Constants, Values

Key = tuple[nn.Module, str]


class Holders:
    """Finds a model's modules that have buffers. Every window asks, and `modules()` is too slow."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules = model, list(model.modules())
        self._children = [module._modules for module in self._modules]
        self._as_found = [dict(children.items()) for children in self._children]
        self._buffers = [module._buffers for module in self._modules]

    def __call__(self) -> list[nn.Module]:
        if self._children != self._as_found:
            Holders.__init__(self, self._model)
        return [module for module in self._modules if module._buffers] if any(self._buffers) else []


class Buffers:
    """Which tensor each buffer of some modules is, and its values."""

    def __init__(self, modules: list[nn.Module], constants: Constants | None) -> None:
        self._attributes = {module: vars(module).copy() for module in modules}
        self._held = {(m, name): b for m in self._attributes for name, b in m._buffers.items()}
        self._values = Values((b for b in self._held.values() if b is not None), constants)

    def changed(self) -> dict[Key, Tensor | None]:
        """Return each buffer that was written to or replaced, with its earlier values if any."""
        changed = self._values.changed()
        return {
            (module, name): None if buffer is None else changed.get(buffer)
            for (module, name), buffer in self._held.items()
            if buffer in changed or module._buffers.get(name, buffer) is not buffer
        }

    def put_back(self, spared: Container[Key] = ()) -> None:
        for (module, name), values in self.changed().items():
            buffer, now = self._held[module, name], module._buffers.get(name)
            if (module, name) in spared or (buffer is not None and is_lazy(buffer)):
                continue
            resized = getattr(now, "shape", None) != getattr(buffer, "shape", None)
            if now is not buffer and (resized or name in module._non_persistent_buffers_set):
                # It may be a cache, whose size is in an attribute that must go on matching it.
                sizes = (x for x in self._attributes[module].items() if type(x[1]) in (int, float))
                vars(module).update(sizes)
            module._buffers[name] = buffer
            if buffer is not None and values is not None:
                self._values.put_back({buffer: values})


class StepWrites:
    """Undoes what an evaluation's steps write to the buffers, and spares what its hooks write."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._before = modules, Buffers(modules, None)
        self._spared: set[Key] = set()
        self._written = bool(modules)
        self.by_hook: Callable[..., object] = self._by_hook if modules else operator.call

    def _by_hook(self, hook: Callable[..., object], *arguments: object) -> None:
        """Emit a hook between steps. Comparing values here would wait for the device."""
        before = self._versions()
        hook(*arguments)
        self._spared.update(key for key, _ in self._versions().items() - before.items())

    def _versions(self) -> dict[Key, object]:
        return {
            (module, name): (
                id(b),
                0 if b is None or is_lazy(b) or b.is_inference() else b._version,
            )
            for module in self._modules
            for name, b in module._buffers.items()
        }

    def by_last_hook(self, hook: Callable[..., object], *arguments: object) -> None:
        """Emit the hook that follows the last step."""
        self._written = self._written and bool(self._before.changed())
        after_steps = Buffers(self._modules if self._written else [], None)
        self.by_hook(hook, *arguments)
        self._spared |= after_steps.changed().keys()

    def undo(self) -> None:
        if self._written:
            self._before.put_back(self._spared)
