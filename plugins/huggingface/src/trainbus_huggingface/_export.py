"""The export format `huggingface`: a folder that `from_pretrained` opens.

Each export is opened again, and refused unless it gives every tensor of the run.
"""

# ruff: noqa: PLC0415 (the libraries are extras)

import json
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus_huggingface import _origin
from trainbus_huggingface._description import ADAPTER_CONFIG, PEFT_PREFIX, unpack_files, upgraded
from trainbus_huggingface._merging import merged
from trainbus_huggingface._origin import BY_HAND

Weights = Mapping[str, Tensor]
Description = Mapping[str, Any]
Complete = Callable[[nn.Module], Weights] | None


def write(
    output: Path,
    weights: Weights,
    states: Mapping[str, Any],
    complete: Complete,
    *,
    merge: bool = False,
) -> None:
    """Write the model, or its adapter. `complete` adds frozen weights from a base model."""
    state = states.get("huggingface")
    if not state:
        raise tb.ConfigurationError(
            f"The run did not list the 'huggingface' plugin, so it has no configuration. {BY_HAND}"
        )
    model = upgraded(state["model"])
    if "refusal" in model:
        raise tb.ConfigurationError(f"The model cannot be exported: {model['refusal']}. {BY_HAND}")
    if merge and "adapter" in model and not model["origin"]:
        raise tb.ConfigurationError(
            "The adapter's base is quantized, or did not come from `from_pretrained`, so there is "
            "nothing to merge it with. Export it without merging."
        )
    output.mkdir()
    with _origin.quietly(), tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        if "adapter" not in model:
            _write_model(output, weights, model, complete)
        elif merge:
            opened = _write_adapter(Path(scratch), _as_loaded(weights, model), model, complete)
            # Opening has rounded what trained in float32 beside the adapter.
            wide = {name: weights[name] for name in model["types"] if name in weights}
            _like_run(opened.float(), model).load_state_dict(wide, strict=False)
            _save(plain := merged(opened), output, plain.state_dict())
        else:
            _write_adapter(output, _as_loaded(weights, model), model, complete)
    if "adapter" in model and model["new_end"] and not merge:
        warnings.warn(
            "The run has taught a new end token, but peft opens an adapter with its base's "
            "settings for generation. Export with --merge, or set the opened model's "
            "`generation_config` to `GenerationConfig.from_pretrained(folder)`.",
            stacklevel=2,
        )
    if model["generation"]:  # transformers refuses to save some settings that it loads and uses.
        (output / "generation_config.json").write_text(model["generation"], "utf-8")
    unpack_files(state["tokenizer"], output)


def _as_loaded(weights: Weights, model: Description) -> dict[str, Tensor]:
    """Give the weights that trained in float32 the types in which they were loaded."""
    return {k: v.to(model["types"][k]) if k in model["types"] else v for k, v in weights.items()}


def _write_adapter(output: Path, weights: Weights, model: Description, complete: Complete) -> Any:
    """Return the adapter as peft opens it, if its base can be loaded."""
    from safetensors.torch import save_file

    marks = model["marks"]
    if model["origin"]:
        marks = _origin.marks_of_base(model)
    others = {k: weights[k] for k in model["others"] if k in weights}
    changed = _origin.differing(others, marks) if marks else []
    names = model["adapter"] | {model["prefix"] + name: name for name in changed}
    # The format has no tied weights, so each name gets a copy of its own.
    tensors = {k: weights[v].clone(memory_format=torch.contiguous_format) for k, v in names.items()}
    save_file(tensors, output / "adapter_model.safetensors", metadata={"format": "pt"})
    unpack_files(model["files"], output)
    if not model["origin"]:
        return None
    config = _origin.parsed((output / ADAPTER_CONFIG).read_text("utf-8"))
    config["base_model_name_or_path"] = _origin.place_of(model)
    (output / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), "utf-8")
    opened = _opened_adapter(output, model)
    like_run = _like_run(opened, model)
    if complete is not None:
        complete(like_run)  # It refuses if what the checkpoint leaves out has other values there.
    _check(like_run, weights, [*model["adapter"].values(), *others])
    return opened


def _like_run(opened: Any, model: Description) -> Any:
    """Return the part of the opened adapter whose tensors have the run's names."""
    return opened.get_base_model() if model["prefix"] == PEFT_PREFIX else opened


def _opened_adapter(folder: Path, model: Description) -> Any:
    from peft import PeftModel

    base = _origin.load(model)[0]
    try:
        return PeftModel.from_pretrained(base, folder, model["name"], torch_device="cpu")
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise tb.ConfigurationError(
            f"peft cannot open the adapter on its base model ({error!s:.300}). {BY_HAND}"
        ) from error


def _write_model(output: Path, weights: Weights, model: Description, complete: Complete) -> None:
    kind = _origin.class_of(model)
    if complete is not None:
        if not model["origin"]:
            raise tb.ConfigurationError(
                "The checkpoint leaves out frozen weights, and the model did not come from "
                "`from_pretrained`. Build it as the run did, and call `export(..., base=model)`."
            )
        weights = complete(_origin.load(model)[0])
    config = _origin.config_of(model)
    with torch.device("meta"):
        built = kind(config)
    weights = _tied_like(built, _as_loaded(weights, model))
    try:
        built.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise tb.ConfigurationError(
            f"The weights do not fit the {kind.__name__} that the configuration describes "
            f"({error!s:.300}). {BY_HAND}"
        ) from error
    _save(built, output, weights)


def _save(model: Any, output: Path, weights: Weights) -> None:
    if model.can_generate():
        model.generation_config = type(model.generation_config)()
    model.save_pretrained(output)
    _check(type(model).from_pretrained(output), weights, weights)


def _check(opened: nn.Module, weights: Weights, names: Collection[str]) -> None:
    found = opened.state_dict()
    for name in (name for name in names if isinstance(weights[name], Tensor)):
        wanted, given = weights[name], found.get(name)
        if given is None or not torch.equal(given, wanted.to(given.dtype)):
            raise tb.ConfigurationError(
                f"Opening the export would not give the run's {name}, so it would be another "
                'model. Export with the format "torch", and load that into the model as the '
                "script builds it."
            )


def _tied_like(model: nn.Module, weights: Weights) -> dict[str, Tensor]:
    """Give tied names one tensor again. A sharded checkpoint has a copy for each."""
    tied, first = dict(weights), dict[Tensor, str]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        other = first.setdefault(parameter, name)
        if other != name and {name, other} <= tied.keys() and torch.equal(tied[name], tied[other]):
            tied[name] = tied[other]
    return tied
