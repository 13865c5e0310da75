"""The base model that a run began with, and which tensors loading it would not give."""

# ruff: noqa: PLC0415 (the libraries are extras)

import contextlib
import re
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.files import parse_json
from trainbus.inspection import is_sharded
from trainbus.weights import checksums, plain_name, state_of
from trainbus_huggingface._models import base_of, library_class

Marks = dict[str, str]
"""A short text for each tensor, by its name in the base model, that any change of it changes."""

BY_HAND = "Build the model, call `load_weights` on it, and then its `save_pretrained`."
_WRAPPERS = re.compile(
    r"^base_model\.(model\.)?|\.(base_layer|original_module|token_adapter)(?=\.)"
)


def origin_of(model: nn.Module) -> dict[str, Any] | None:
    """Return what `load` needs besides the configuration, or None if the base cannot be loaded."""
    base = base_of(model)
    kind, name = library_class(base), str(base.name_or_path)
    if kind is None or not name or getattr(base, "is_quantized", False):
        return None
    # The export may be made from another folder, or after the project has moved.
    places = [str(Path(name).resolve()), name] if Path(name).is_dir() else [name]
    return {"places": places, "revision": getattr(base.config, "_commit_hash", None)}


def class_of(description: Mapping[str, Any]) -> Any:
    import transformers

    kind: Any = getattr(transformers, description["class"], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise tb.ConfigurationError(
            f"transformers {transformers.__version__} has no model {description['class']!r}. "
            "Install the release that trained it."
        )
    return kind


def config_of(description: Mapping[str, Any]) -> Any:
    parsed(description["config"])  # This refuses what is too large or too deep.
    with tempfile.TemporaryDirectory(prefix="trainbus-") as folder:
        # Only transformers' reader of files knows how it writes infinite numbers.
        (path := Path(folder, "config.json")).write_text(description["config"], "utf-8")
        return class_of(description).config_class.from_json_file(path)


def parsed(settings: str) -> Any:
    try:
        return parse_json(settings)
    except ValueError as error:
        raise tb.ConfigurationError(
            f"The model's saved settings cannot be read: {error}. {BY_HAND}"
        ) from error


def place_of(description: Mapping[str, Any]) -> str:
    places = description["origin"]["places"]
    return str(next((place for place in places if Path(place).is_dir()), places[0]))


def load(description: Mapping[str, Any]) -> tuple[Any, set[Tensor]]:
    """Return the base model, and those of its tensors that were drawn at random."""
    place = place_of(description)
    try:
        with quietly():
            base, report = class_of(description).from_pretrained(
                place,
                config=config_of(description),
                dtype=description["dtype"],
                revision=description["origin"]["revision"],
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (OSError, ValueError) as error:
        raise tb.ConfigurationError(
            f"The base model {place} cannot be loaded ({error!s:.200}), so nothing tells what the "
            f"run has changed in it. Put it back there. Or else: {BY_HAND}"
        ) from error
    tensors = base.state_dict(keep_vars=True)
    names = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    return base, {tensors[name] for name in names & tensors.keys()}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A model that is built only to be compared shows nothing, and takes no random numbers."""
    import transformers

    logging: Any = transformers.logging

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity(logging.CRITICAL)
        logging.disable_progress_bar()
        yield


def marks_of_base(description: Mapping[str, Any]) -> Marks:
    base, drawn = load(description)
    return marks_of({k: v for k, v in base.state_dict(keep_vars=True).items() if v not in drawn})


def marks_of(tensors: Mapping[str, Any]) -> Marks:
    """If the tensors are sharded, all ranks must call it."""
    dense = {k: v.detach() for k, v in tensors.items() if isinstance(v, Tensor) and not v.is_meta}
    sums = checksums(v.full_tensor() if is_sharded(v) else v for v in dense.values())  # type: ignore[attr-defined]
    return {
        name_in_base(name): f"{list(tensor.shape)} {zlib.crc32(str(found.tolist()).encode())}"
        for (name, tensor), found in zip(dense.items(), sums, strict=True)
    }


def differing(tensors: Mapping[str, Any], marks: Marks) -> list[str]:
    own = marks_of(tensors)
    return [k for k in tensors if own.get(name_in_base(k)) != marks.get(name_in_base(k))]


def frozen_in(model: nn.Module) -> dict[str, Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(name): parameter for name, parameter in named if not parameter.requires_grad}


def marks_at_start(model: nn.Module) -> Marks:
    """Stand in for a base that cannot be loaded. A head that may have been drawn is left out."""
    base = base_of(model)
    head = set(base.parameters()) - set(base.base_model.parameters())
    head -= set(getattr(base.get_output_embeddings(), "parameters", tuple)())
    names = {plain_name(k) for k, p in model.named_parameters(remove_duplicate=False) if p in head}
    return marks_of({k: v for k, v in state_of(model).items() if k not in names})


def name_in_base(name: str) -> str:
    """Return a tensor's name without the parts that peft adds."""
    return _WRAPPERS.sub("", name)
