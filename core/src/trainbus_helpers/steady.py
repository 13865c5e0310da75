"""Running a model in training mode with its random draws replaced by constants."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Steady(TorchDispatchMode):
    """Dropout keeps every value, and noise is a constant, in the backward pass too.

    A draw that relates rows to each other, such as a permutation, stays random.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        names, rates = _dropout_in(func)
        if rates:
            args = [0.0 if key in rates else value for key, value in zip(names, args, strict=False)]
            kwargs = {key: 0.0 if key in rates else value for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return result
        given, name = dict(zip(names, args, strict=False)) | kwargs, func.overloadpacket.__name__
        value = _constant(name.removesuffix("_").removesuffix("_like"), given, name.endswith("_"))
        if isinstance(value, torch.Tensor):
            return result.copy_(value)
        return result if value is None else result.fill_(value)


@functools.cache
def _dropout_in(func: Any) -> tuple[list[str], set[str]]:
    """Return the names of an operation's arguments, and those that are rates of dropout.

    A fused kernel's backward pass has them too, though torch does not mark it as random.
    """
    schema = getattr(func, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    off = {"dropout_p", "dropout", *(["p"] if "dropout" in func.__name__ else [])}
    seeds = "init_dropout_state" in func.__name__  # cuDNN's seeding refuses a rate of 0.
    return names, set() if seeds else off.intersection(names)


def _constant(name: str, given: Mapping[str, Any], in_place: bool) -> Any:
    """Return what stands for a draw. Noise is not 0, which would hide its scale's gradient."""
    match name:
        case "bernoulli":  # Dropout divides by this, and so leaves its input as it is.
            return given.get("p", 0.5 if in_place else given["self"])
        case "normal" | "randn":
            return given.get("mean", 0.0) + given.get("std", 1.0) / 2
        case "uniform" | "rand":
            return (given.get("from", 0.0) + given.get("to", 1.0)) / 2
        case "randint":
            return (given.get("low", 0) + given["high"]) // 2
        case "exponential":
            return 1 / given.get("lambd", 1.0)
    return None
