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
from trainbus_huggingface._float32 import loaded_types
from trainbus_huggingface._models import active_adapters, base_of, is_peft, library_class
from trainbus_huggingface._origin import parsed

ADAPTER_CONFIG, PEFT_PREFIX = "adapter_config.json", "base_model.model."
_LIVE = "peft computes this kind of adapter's saved form from the live model"


def describe(model: nn.Module) -> dict[str, Any]:
    """Return the model's configuration as text, or under "refusal" why it cannot be exported."""
    base, types = base_of(model), loaded_types(model)
    kind = library_class(base)
    generation = getattr(base, "generation_config", None) if base.can_generate() else None
    described = {
        "class": kind and kind.__name__,
        "dtype": next(iter(types.values()), base.dtype),
        "types": types,
        "config": base.config.to_json_string(use_diff=False),
        "generation": generation and generation.to_json_string(),
    }
    if adapters := active_adapters(model):
        return described | _describe_adapter(uncompiled(model), adapters)
    if kind is None:
        return {"refusal": f"{type(base).__name__} is not one of transformers' own classes"}
    return described


def upgraded(described: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what the descriptions in checkpoints of format 2 lack."""
    origin = described.get("origin")
    if isinstance(origin, str):
        origin = {"places": [origin], "revision": None} if origin else None
    lacking: dict[str, Any] = {
        "types": {},
        "generation": None,
        "marks": None,
        "others": [],
        "prefix": "",
        "new_end": False,
    }
    return {**lacking, **described, "origin": origin}


def adapter_settings(described: Mapping[str, Any]) -> Mapping[str, Any]:
    packed = described.get("files", {}).get(ADAPTER_CONFIG)
    return {} if packed is None else parsed(_unpacked(packed).decode())


def _describe_adapter(model: Any, adapters: Mapping[str, Any]) -> dict[str, Any]:
    if len(adapters) != 1:
        return {"refusal": "it has several active adapters"}
    ((adapter, live),) = adapters.items()
    config, kind = copy.deepcopy(live), type(base_of(model))
    config.inference_mode = True
    if config.peft_type == "ADALORA":
        config.rank_pattern = None  # The ranks that it has dropped are saved too, as zeros.
    origin = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    mapping = origin if config.task_type is None else None
    files = pack_files(lambda folder: config.save_pretrained(folder, auto_mapping_dict=mapping))
    if config.is_prompt_learning or (names := _saved_names(model, adapter, config)) is None:
        return {"refusal": _LIVE, "files": files}
    prefix = "" if is_peft(model) else PEFT_PREFIX
    # Other adapters are of no use, nor is a layer that one of `modules_to_save` has replaced.
    unused = {*model.peft_config, "original_module"}
    others = [plain_name(k) for k in model.state_dict() if not unused & {*k.split(".")}]
    return {
        "adapter": {prefix + saved: key for saved, key in names.items()},
        "others": [name for name in others if name not in names.values()],
        "name": adapter,
        "prefix": prefix,
        "files": files,
    }


def _saved_names(model: Any, adapter: str, config: Any) -> dict[str, str] | None:
    """Return the model's name for each tensor that peft would save, unless it computes some."""
    from peft import get_peft_model_state_dict  # noqa: PLC0415 (it is an extra)

    # peft picks and renames these stand-ins as it would the weights, and no shard is gathered.
    stand_ins = {
        key: torch.empty(value.shape, device="meta") if isinstance(value, Tensor) else value
        for key, value in model.state_dict().items()
    }
    keys = {id(value): plain_name(key) for key, value in stand_ins.items()}
    live, model.peft_config[adapter] = model.peft_config[adapter], config
    try:
        picked = get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    finally:
        model.peft_config[adapter] = live
    if not all(id(value) in keys for value in picked.values()):
        return None
    return {plain_name(saved): keys[id(value)] for saved, value in picked.items()}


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
        path.write_bytes(_unpacked(packed))


def _unpacked(packed: Tensor) -> bytes:
    return zlib.decompress(packed.numpy().tobytes())
