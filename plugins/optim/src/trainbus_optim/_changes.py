"""Noticing during a fit what happens to a model's tensors besides the optimizer's updates."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

_loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _mark(module: nn.Module, _keys: object) -> None:
    """A plain function is the hook, so that a copy or a pickle of the model takes nothing along."""
    _loaded.add(module)


@contextlib.contextmanager
def watching_loads(model: nn.Module) -> Iterator[None]:
    """Let `loaded_tensors` see `load_state_dict` calls on the model or on a part of it."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if _own_tensors(module) and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_load_state_dict_post_hook(_mark))
        stack.callback(loaded_tensors, model)
        yield


def loaded_tensors(model: nn.Module) -> set[Tensor]:
    """Return the tensors of the modules that have been loaded into since the last call."""
    modules = [module for module in model.modules() if module in _loaded] if _loaded else []
    _loaded.difference_update(modules)
    return {tensor for module in modules for tensor in _own_tensors(module)}


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Return autograd's counts of in-place changes. A change through `.data` is not counted."""
    is_lazy = nn.parameter.is_lazy
    return [0 if is_lazy(t) or t.is_inference() else t._version for t in tensors]  # noqa: SLF001


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]
