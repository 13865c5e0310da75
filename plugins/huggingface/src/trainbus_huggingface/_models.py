"""Finding the transformers model inside what `fit` was given."""

import contextlib
import functools
import inspect
import sys
from typing import Any

from torch import nn

import trainbus as tb
from trainbus.inspection import uncompiled

_PASSED_ON = (
    "shift_labels", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k",
)  # fmt: skip


def is_peft(model: nn.Module) -> bool:
    return _is(uncompiled(model), "peft", "PeftModel")


def base_of(model: nn.Module) -> Any:
    """Return the transformers model, without the wrappers of peft and `torch.compile`."""
    base = uncompiled(uncompiled(model).get_base_model() if is_peft(model) else model)
    if not is_transformers(base):
        raise tb.ConfigurationError(
            f"'huggingface' needs a transformers or peft model, but got a {type(base).__name__}. "
            "Pass the model itself, and not a module that holds it, or remove the plugin."
        )
    return base


def is_transformers(module: object) -> bool:
    return _is(module, "transformers", "PreTrainedModel")


def active_adapters(model: nn.Module) -> dict[str, Any]:
    """Return the configurations of the adapters in use, from `get_peft_model` or `add_adapter`."""
    holder = uncompiled(model)
    if not (configs := getattr(holder, "peft_config", None)):
        return {}
    if is_peft(model):
        return {name: configs[name] for name in holder.active_adapters}
    with contextlib.suppress(ValueError):  # peft may have put them in, unknown to transformers.
        return {name: configs[name] for name in holder.active_adapters()}
    return dict(configs)


def adapter_config(model: nn.Module) -> Any:
    return next(iter(active_adapters(model).values()), None)


def usual_arguments(model: nn.Module) -> dict[str, Any]:
    """Return what goes to the model beside a batch. A cache of keys serves only generation."""
    caches = "use_cache" in inspect.signature(type(base_of(model)).forward).parameters
    return {"return_dict": True} | ({"use_cache": False} if caches else {})


def arguments_of(module: nn.Module) -> frozenset[str]:
    """Return what a module's `forward` takes, or hands on to its parent or its attention."""
    return _arguments_of(type(module).__mro__)


@functools.cache
def _arguments_of(kinds: tuple[type, ...]) -> frozenset[str]:
    forwards = (vars(each)["forward"] for each in kinds if "forward" in vars(each))
    return frozenset(_PASSED_ON).union(*(inspect.signature(own).parameters for own in forwards))


def library_class(base: nn.Module) -> Any:
    """Return the class of transformers that the model is or derives from; None for custom code."""
    kinds = (k for k in type(base).__mro__ if k.__module__.startswith("transformers.models."))
    return next(kinds, None)


def _is(value: object, library: str, kind: str) -> bool:
    module = sys.modules.get(library)  # Without the import there can be no such model.
    return module is not None and isinstance(value, getattr(module, kind))
