"""The outermost unit of a sharded model, which holds the parameters that no other unit does."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from trainbus import nested


class Root(nn.Module):
    """Its forward pass is a whole step, and may call any submodule.

    So torch cannot cast the model's inputs and outputs for a `MixedPrecisionPolicy`. `enter` does,
    where the step first calls a module, which leaves the batch's targets as they are.
    """

    def __init__(self, model: nn.Module, policy: Any) -> None:
        super().__init__()
        self.model, self.running, self._inside = model, False, False
        self._input_type = policy.param_dtype if policy and policy.cast_forward_inputs else None
        self._output_type = policy and policy.output_dtype

    def around(self, step: Callable[..., Any], *arguments: Any) -> Any:
        return step(*arguments) if self.running else self(functools.partial(step, *arguments))

    def forward(self, step: Callable[[], Any]) -> Any:
        # If autocast kept its copy of a weight from an earlier call of the module, that copy would
        # pass its gradient on after the module's gradients had been reduced.
        self.running, cached = True, torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return step()
        finally:
            torch.set_autocast_cache_enabled(cached)
            self.running = False

    def open_to_calls(self, module: nn.Module, units: Collection[int]) -> None:
        """Let all ranks call any module outside the units at any time, as `generate` does."""
        if id(module) in units or next(module.parameters(), None) is None:
            return
        if type(module).forward is not nn.Module.forward:
            module.forward = self._entering(module.forward)
        for child in module.children():
            self.open_to_calls(child, units)

    def _entering(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        casts = bool(self._input_type or self._output_type)

        @functools.wraps(forward)
        def enter(*arguments: Any, **options: Any) -> Any:
            if not self.running:
                result = self(functools.partial(enter, *arguments, **options))
                self.reshard()  # type: ignore[operator]
                return result
            if self._inside or not casts:
                return forward(*arguments, **options)
            self._inside = True
            try:
                arguments, options = _cast((arguments, options), self._input_type)
                return _cast(forward(*arguments, **options), self._output_type)
            finally:
                self._inside = False

        return enter


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    def cast(leaf: Any) -> Any:
        return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    return value if dtype is None else nested.mapped(cast, value)
