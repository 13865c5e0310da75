"""A model's constructor arguments in a checkpoint, and building the model again from them."""

import inspect
import os
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

import trainbus as tb
from trainbus import options, settings
from trainbus.storage import Location, locate
from trainbus_checkpoint._encoding import Encoder, decode
from trainbus_checkpoint._weights import find, load_into

M = TypeVar("M", bound=nn.Module)


def packed_arguments(model: nn.Module) -> dict[str, Any] | None:
    """Return the arguments that a checkpoint can hold, and the names of the others."""
    arguments = settings.arguments_of(model)
    if arguments is None:
        return None
    values = {}
    for name, value in arguments.items():
        try:
            encoded = Encoder(copy=True)(value, name)
        except (tb.ConfigurationError, RecursionError):
            continue
        if not _holds_credential(name, encoded):
            values[name] = encoded
    return {"values": values, "left_out": [name for name in arguments if name not in values]}


def _holds_credential(name: str, encoded: Any) -> bool:
    # The cleaned copy shares its tensors, and a container compares its items by identity first.
    return bool([settings.without_credentials(encoded, name)] != [encoded])


def saved_arguments(contents: Mapping[str, Any], but: Container[str] = ()) -> dict[str, Any]:
    """Return the constructor's arguments that a checkpoint holds."""
    values = (contents.get("hyperparameters") or {}).get("values", {})
    wanted = {name: value for name, value in values.items() if name not in but}
    return dict(decode(wanted, lambda _key, shape, dtype: torch.empty(shape, dtype=dtype)))


def load_model(
    kind: Callable[..., M],
    source: str | os.PathLike[str] | Location,
    /,
    *,
    best: bool = True,
    **arguments: Any,
) -> M:
    """Build a model with the arguments that a checkpoint carries, and give it the weights.

    The model comes in eval mode, on the CPU.

    Args:
        kind: The model's class. A checkpoint never names code to run.
        source: A checkpoint, or a folder for its best. `load_weights` says which that is.
        best: With False, a folder gives its latest checkpoint.
        arguments: These replace the saved arguments, or supply those that could not be saved.
    """
    if isinstance(kind, nn.Module) or not callable(kind):
        raise tb.ConfigurationError(
            f"`load_model` got a {type(kind).__name__} object. Give the model's class, or call "
            "`load_weights` with a model that is built already."
        )
    options.flag().check(best, "best", of="load_model")
    path, contents = find(locate(source, "source", of="load_model"), best=best)
    packed = contents.get("hyperparameters") or {"values": {}, "left_out": []}
    if missing := [name for name in packed["left_out"] if name not in arguments]:
        raise tb.ConfigurationError(
            f"{path} does not hold the argument {missing[0]!r}, which was an object or a "
            f"credential. Give it again, as in load_model(..., {missing[0]}=...)."
        )
    given = saved_arguments(contents, but=arguments) | arguments
    try:
        inspect.signature(kind).bind(**given)
    except TypeError as error:
        raise tb.ConfigurationError(
            f"{getattr(kind, '__name__', kind)} cannot be built from {path}, which has the "
            f"arguments {list(packed['values'])}: {error}. Give `load_model` what is missing, or "
            "call `save_hyperparameters` in the constructor before training."
        ) from None
    model = kind(**given)
    settings.remember_arguments(model, given)
    load_into(model, path, contents)
    return model.eval()
