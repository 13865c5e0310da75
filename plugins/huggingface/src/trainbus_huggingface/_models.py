"""Finding the transformers model inside what `fit` was given."""

import sys
from typing import Any

from torch import nn

import trainbus as tb
from trainbus.inspection import uncompiled
from trainbus.weights import plain_name


def is_peft(model: nn.Module) -> bool:
    return _is(uncompiled(model), "peft", "PeftModel")


def base_of(model: nn.Module) -> Any:
    """Return the transformers model, without the wrappers of peft and `torch.compile`."""
    base = uncompiled(uncompiled(model).get_base_model() if is_peft(model) else model)
    if not _is(base, "transformers", "PreTrainedModel"):
        raise tb.ConfigurationError(
            f"'huggingface' needs a transformers or peft model, but got a {type(base).__name__}. "
            "Pass the model itself, and not a module that holds it, or remove the plugin."
        )
    return base


def head_of(model: nn.Module) -> list[str]:
    """Name the parameters outside the pretrained body, which `from_pretrained` may draw anew."""
    body = set(base_of(model).base_model.parameters())
    return [plain_name(name) for name, p in model.named_parameters() if p not in body]


def library_class(base: nn.Module) -> Any:
    """Return the class of transformers that the model is or derives from; None for custom code."""
    kinds = (k for k in type(base).__mro__ if k.__module__.startswith("transformers.models."))
    return next(kinds, None)


def _is(value: object, library: str, kind: str) -> bool:
    module = sys.modules.get(library)  # Without the import there can be no such model.
    return module is not None and isinstance(value, getattr(module, kind))
