"""What a checkpoint keeps about the model, so that it can be exported without the script."""

import copy
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import trainbus as tb
from trainbus.inspection import uncompiled
from trainbus.weights import plain_name
from trainbus_huggingface._models import base_of, head_of, is_peft, library_class
from trainbus_huggingface._tasks import task_of


def describe(model: nn.Module) -> dict[str, Any]:
    """Return the model's configuration as text, or under "refusal" why it cannot be exported."""
    base = base_of(model)
    if is_peft(model):
        return _describe_adapter(uncompiled(model))
    if getattr(base, "peft_config", None):
        return {"refusal": "its adapter was added without `get_peft_model`"}
    if (kind := library_class(base)) is None:
        return {"refusal": f"{type(base).__name__} is not one of transformers' own classes"}
    generation = base.generation_config if base.can_generate() else None
    return {
        "class": kind.__name__,
        "origin": str(base.name_or_path),
        "dtype": base.dtype,
        "config": base.config.to_json_string(use_diff=False),
        "generation": generation and generation.to_json_string(),
    }


def _describe_adapter(model: Any) -> dict[str, Any]:
    from peft import get_peft_model_state_dict  # noqa: PLC0415 (it is an extra)

    if len(model.active_adapters) != 1:
        return {"refusal": "it has several active adapters"}
    adapter = model.active_adapters[0]
    config = copy.deepcopy(model.peft_config[adapter])
    if config.is_prompt_learning or config.peft_type == "ADALORA":
        return {"refusal": "peft computes this kind of adapter's saved form from the live model"}
    # peft picks and renames these stand-ins as it would the weights, and no shard is gathered.
    stand_ins = {
        key: torch.empty(value.shape, device="meta") if isinstance(value, Tensor) else value
        for key, value in model.state_dict().items()
    }
    keys = {id(value): plain_name(key) for key, value in stand_ins.items()}
    picked = get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    if not all(id(value) in keys for value in picked.values()):
        return {"refusal": "peft computes this kind of adapter's saved form from the live model"}
    names = {plain_name(saved): keys[id(value)] for saved, value in picked.items()}
    # A weight of the base model that the script has unfrozen belongs to the result too.
    trained = [plain_name(name) for name, p in model.named_parameters() if p.requires_grad]
    # So does a classifier's head. Without a `task_type` peft would leave it out, though it is new.
    if config.task_type is None and (task := task_of(model)) is not None and not task.language:
        trained += head_of(model)
    covered = set(names.values())
    names |= {name: name for name in trained if name not in covered}
    config.inference_mode = True
    kind = type(base_of(model))
    origin = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    mapping = origin if config.task_type is None else None
    files = pack_files(lambda folder: config.save_pretrained(folder, auto_mapping_dict=mapping))
    return {"adapter": names, "files": files}


def pack_files(save: Callable[[str], object]) -> dict[str, Tensor]:
    """Return the compressed files that `save` writes in a folder."""
    with tempfile.TemporaryDirectory(prefix="trainbus-") as folder:
        save(folder)
        return {
            path.relative_to(folder).as_posix(): torch.frombuffer(
                bytearray(zlib.compress(path.read_bytes())), dtype=torch.uint8
            )
            for path in sorted(Path(folder).rglob("*"))
            if path.is_file()
        }


def unpack_files(files: Mapping[str, Tensor], folder: Path) -> None:
    for name, packed in files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise tb.ConfigurationError(
                f"The checkpoint lists the file {name!r}, which is outside the folder. Use a "
                "checkpoint that trainbus wrote."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.decompress(packed.numpy().tobytes()))
