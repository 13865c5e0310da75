"""Putting a model's buffers back."""

# ruff: noqa: SLF001 (torch has no public names for a module's own dicts)

import operator
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainbus._undo.values import Constants, Values

Key = tuple[nn.Module, str]
_LAZY, _VERSION = nn.UninitializedBuffer, operator.attrgetter("_version")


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
        self.attributes = {module: vars(module).copy() for module in modules}
        self._held = {(m, name): b for m in modules for name, b in m._buffers.items()}
        self._lazy: set[Any] = {key[0] for key, b in self._held.items() if type(b) is _LAZY}
        self._values = Values((b for b in self._held.values() if b is not None), constants)

    def renew(self, modules: list[nn.Module]) -> bool:
        """Note the same buffers' present values, if that can be done more cheaply than anew."""
        same = modules == list(self.attributes) and _ids(modules) == [*map(id, self._held.values())]
        if renewed := same and not self._lazy and self._values.renew():
            self.attributes = {module: vars(module).copy() for module in modules}
        return renewed

    def changed(self) -> dict[Key, Tensor | None]:
        """Return each buffer that was written to or replaced, with its earlier values if any."""
        changed = self._values.changed()
        return {
            key: None if buffer is None else changed.get(buffer)
            for key, buffer in self._held.items()
            if buffer in changed or _now(key, buffer) is not buffer
        }

    def put_back(self, spared: Container[Key] = ()) -> None:
        for module in self._lazy:  # It had no values yet, so it goes back to its first ones.
            if hasattr(module, "reset_running_stats") and not is_lazy(module.running_mean):
                module.reset_running_stats()
        for (module, name), values in self.changed().items():
            buffer = self._held[module, name]
            if (module, name) in spared or type(buffer) is _LAZY:
                continue
            resized = getattr(_now((module, name)), "shape", None) != getattr(buffer, "shape", None)
            if resized or name in module._non_persistent_buffers_set:
                # It may be a cache, whose key is in an attribute that must go on matching it.
                vars(module).update(self.attributes[module])
            module._buffers[name] = buffer
            if buffer is not None and values is not None:
                self._values.put_back({buffer: values})


class StepWrites:
    """Undoes what an evaluation's steps write to the buffers, and spares what its hooks write."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._before = modules, Buffers(modules, None)
        held = [((module, name), b) for module in modules for name, b in module._buffers.items()]
        self._keys = [key for key, _ in held]
        self._watched = {k: b for k, b in held if type(b) is Tensor and not b.is_inference()}
        self._spared: set[Key] = set()
        self._written = bool(modules)
        self.by_hook: Callable[..., object] = self._by_hook if modules else operator.call

    def _by_hook(self, hook: Callable[..., object], *arguments: object) -> None:
        """Emit a hook between steps. Comparing values here would wait for the device."""
        before = self._marks()
        hook(*arguments)
        if (after := self._marks()) != before:
            marks = zip([*self._watched, *self._keys], before, after, strict=False)
            self._spared.update(key for key, old, new in marks if old != new)

    def _marks(self) -> list[int]:
        return [*map(_VERSION, self._watched.values()), *_ids(self._modules)]

    def by_last_hook(self, hook: Callable[..., object], *arguments: object) -> None:
        """Emit the hook that follows the last step."""
        self._written = self._written and bool(self._before.changed())
        after_steps = Buffers(self._modules if self._written else [], None)
        self.by_hook(hook, *arguments)
        self._spared |= after_steps.changed().keys()
        for module, old in after_steps.attributes.items():
            new = {k: v for k, v in vars(module).items() if v is not old.get(k)}
            self._before.attributes[module].update(new)

    def undo(self) -> None:
        if self._written:
            self._before.put_back(self._spared)


def _ids(modules: list[nn.Module]) -> list[int]:
    return [id(buffer) for module in modules for buffer in module._buffers.values()]


def _now(key: Key, default: Tensor | None = None) -> Tensor | None:
    return dict(key[0]._buffers.items()).get(key[1], default)  # TorchScript's has no `get`.
