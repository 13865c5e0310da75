"""The export format `huggingface`: a folder that `from_pretrained` opens."""

# ruff: noqa: PLC0415 (the libraries are extras)

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.files import parse_json
from trainbus_huggingface._description import unpack_files

Weights = Mapping[str, Tensor]
_BY_HAND = "Build the model, call `load_weights` on it, and then its `save_pretrained`."


def write(
    output: Path,
    weights: Weights,
    states: Mapping[str, Any],
    complete: Callable[[nn.Module], Weights] | None,
) -> None:
    """Write the model, or its adapter. `complete` adds frozen weights from a base model."""
    state = states.get("huggingface")
    if not state:
        raise tb.ConfigurationError(
            f"The run did not list the 'huggingface' plugin, so it has no configuration. {_BY_HAND}"
        )
    model = state["model"]
    if "refusal" in model:
        raise tb.ConfigurationError(f"The model cannot be exported: {model['refusal']}. {_BY_HAND}")
    output.mkdir()
    if "adapter" in model:
        _write_adapter(output, weights, model)
    else:
        _write_model(output, weights, model, complete)
    unpack_files(state["tokenizer"], output)


def _write_adapter(output: Path, weights: Weights, model: Mapping[str, Any]) -> None:
    from safetensors.torch import save_file

    # The format has no tied weights, so each name gets a copy of its own.
    tensors = {
        saved: weights[key].clone(memory_format=torch.contiguous_format)
        for saved, key in model["adapter"].items()
    }
    save_file(tensors, output / "adapter_model.safetensors", metadata={"format": "pt"})
    unpack_files(model["files"], output)


def _write_model(
    output: Path,
    weights: Weights,
    model: Mapping[str, Any],
    complete: Callable[[nn.Module], Weights] | None,
) -> None:
    import transformers

    kind: Any = getattr(transformers, model["class"], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise tb.ConfigurationError(
            f"transformers {transformers.__version__} has no model {model['class']!r}. Install the "
            "release that trained it."
        )
    config = kind.config_class.from_dict(_parsed(model["config"]))
    if complete is not None:
        if not model["origin"]:
            raise tb.ConfigurationError(
                "The checkpoint leaves out frozen weights, and the model did not come from "
                "`from_pretrained`. Build it as the run did, and call `export(..., base=model)`."
            )
        base = kind.from_pretrained(
            model["origin"], config=config, dtype=model["dtype"], ignore_mismatched_sizes=True
        )
        weights = complete(base)
    with torch.device("meta"):
        built = kind(config)
    tied = _tied_like(built, weights)
    try:
        built.load_state_dict(tied, assign=True)
    except RuntimeError as error:
        raise tb.ConfigurationError(
            f"The weights do not fit the {kind.__name__} that the configuration describes "
            f"({error!s:.300}). {_BY_HAND}"
        ) from error
    if model["generation"]:
        settings = _parsed(model["generation"])
        built.generation_config = transformers.GenerationConfig.from_dict(settings)
    built.save_pretrained(output)


def _parsed(settings: str) -> Any:
    try:
        return parse_json(settings)
    except ValueError as error:
        raise tb.ConfigurationError(
            f"The model's saved settings cannot be read: {error}. {_BY_HAND}"
        ) from error


def _tied_like(model: nn.Module, weights: Weights) -> dict[str, Tensor]:
    """Give tied names one tensor again. A sharded checkpoint has a copy for each."""
    tied, first = dict(weights), dict[Tensor, str]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        other = first.setdefault(parameter, name)
        if other != name and {name, other} <= tied.keys() and torch.equal(tied[name], tied[other]):
            tied[name] = tied[other]
    return tied
