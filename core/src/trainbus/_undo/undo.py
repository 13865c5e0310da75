"""`trainer.remember`."""

import functools
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Self

from torch import Tensor, nn

from trainbus import nested
from trainbus._bus.bus import Bus
from trainbus._errors import ConfigurationError
from trainbus._state.progress import OptimizerProgress
from trainbus._state.rng import RandomStreams
from trainbus._state.run_state import RunState
from trainbus._undo.attributes import MODULE_INTERNALS, Attributes, package_of
from trainbus._undo.buffers import Buffers
from trainbus._undo.values import Values
from trainbus.inspection import modules_of, uncompiled


class Undo:
    """Call it once to put everything back. As a context, it does so when the block is left."""

    def __init__(
        self, state: RunState, bus: Bus, others: Sequence[Any], *, weights: bool, deep: bool
    ) -> None:
        self.changed: list[str] = []
        """After the call, it names the numbers, tensors and containers that had changed."""
        models = [uncompiled(m) for m in (state.model, *others) if isinstance(m, nn.Module)]
        modules = {id(m): (name, m) for model in models for name, m in modules_of(model)}.values()
        packages = {"__main__", *map(package_of, models)} - {"torch", "builtins"}
        self._attributes = Attributes(packages, deep=deep)
        self._steps: list[Callable[[], object]] = []
        left = MODULE_INTERNALS.union(*(p.traits.module_attributes for p in bus.plugins))
        for name, module in modules:
            self._attributes.add_module(name, module, () if weights else left)
            if type(module).set_extra_state is not nn.Module.set_extra_state:
                self._keep(module.set_extra_state, module.get_extra_state())
        optimizers = [*state.optimizers, *(s.scheduler for s in state.schedulers)] * weights
        for other in optimizers:
            self._attributes.add([other])
        for other in (other for other in others if not isinstance(other, nn.Module)):
            if hasattr(other, "load_state_dict") and not hasattr(other, "step"):
                self._keep(other.load_state_dict, other.state_dict(), "cpu" if weights else None)
            else:
                self._attributes.add([other] if hasattr(other, "step") else other)
        parameters = _parameters(self._attributes, models, deep) if weights else []
        self._gradients = [(p, p.requires_grad, p.grad) for p in parameters]
        gradients = [gradient for *_, gradient in self._gradients if gradient is not None]
        constants = None if state.stage is None else state.constants
        tensors = [*self._attributes.tensors, *parameters, *gradients]
        self._values = Values(tensors, None if weights else constants, on_host=weights)
        self._buffers = Buffers([m for _, m in modules if m._buffers], constants)  # noqa: SLF001
        self._keep_streams(state.known_streams())
        if others:
            owners = {str(at): each for at, each in enumerate([*others, *(m for _, m in modules)])}
            self._keep_streams(state.streams_of(owners, dict(zip(owners, others, strict=False))))
        self._state, self._step, self._calls = state, state.progress.step, dict(state.call_counts)
        counters = state.progress.optimizers
        self._counters = [OptimizerProgress(copy(c.zero_grad), copy(c.step)) for c in counters]
        self._plugins = bus.hook.before_attempt()

    def _keep(self, load: Callable[[Any], object], saved: Any, device: str | None = None) -> None:
        self._steps.append(functools.partial(load, nested.copied(saved, device)))

    def _keep_streams(self, streams: RandomStreams) -> None:
        self._steps.append(functools.partial(streams.restore, streams.capture()))

    def __call__(self) -> None:
        names, changed = self._attributes.put_back(), self._values.changed()
        for parameter, _, _ in self._gradients:
            parameter.grad = None
        self._values.put_back(changed)
        for parameter, trainable, gradient in self._gradients:
            parameter.requires_grad_(trainable).grad = gradient
        self._buffers.put_back()
        state, tensors = self._state, self._attributes.tensors
        state.progress.step, state.call_counts = self._step, self._calls
        state.progress.optimizers[:] = self._counters
        for step in (*self._steps, *reversed(self._plugins)):
            step()
        self.changed = sorted(names | {tensors[t] for t in changed if t in tensors})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self()


def _parameters(met: Attributes, models: Sequence[nn.Module], frozen_too: bool) -> list[Tensor]:
    own = [p for model in models for p in model.parameters() if p.requires_grad or frozen_too]
    buffers = (buffer for model in models for buffer in model.buffers())
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in (*own, *buffers)):
        raise ConfigurationError(
            "The model has parameters with no values yet, which a trial run could not put back. "
            "Run one forward pass, or materialise them, first."
        )
    return [p for p in dict.fromkeys([*own, *met.optimized]) if p.is_leaf]
