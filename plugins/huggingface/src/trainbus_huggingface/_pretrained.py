"""`pretrained`, and finding the tokenizer that belongs to a model."""

# ruff: noqa: PLC0415, PTH111 (the libraries are extras, and a name on the hub is no path)

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any, Literal

from torch import nn

import trainbus as tb
from trainbus import options
from trainbus_huggingface._models import base_of
from trainbus_huggingface._tasks import task_of

_NAME = "_trainbus_tokenizer"
_MAPPING = options.Rule(lambda given: isinstance(given, dict), "a dict", optional=True)
_PROCESSOR = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_DTYPES = ("auto", "float32", "bfloat16", "float16")


def pretrained(
    name: str | os.PathLike[str],
    *,
    lora: dict[str, Any] | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    settings: dict[str, Any] | None = None,
) -> nn.Module:
    """Load a transformers model as the class that it was saved from. Exports get its tokenizer.

    Args:
        name: The model's name on the hub, or a folder.
        lora: The arguments of peft's `LoraConfig`, such as `{"r": 8}`, to train only an adapter.
            By default it adapts every linear layer but the head. A classifier's head trains whole.
        dtype: The type of the weights. "auto" is the file's.
        settings: More arguments for `from_pretrained`, such as `revision`.
    """
    import transformers as hf

    options.path().check(name, "name", of="pretrained")
    options.choice(*_DTYPES).check(dtype, "dtype", of="pretrained")
    _MAPPING.check(lora, "lora", of="pretrained")
    settings = _MAPPING.check(settings, "settings", of="pretrained") or {}
    place = os.path.expanduser(name)
    where = {key: settings[key] for key in ("revision", "subfolder") if key in settings}
    try:
        config = hf.AutoConfig.from_pretrained(place, trust_remote_code=False, **where)
        kind = getattr(hf, (config.architectures or [""])[0], None)
        if kind is None or (kind.__name__.endswith("Model") and not kind.can_generate()):
            kind = (
                hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
            )
        model = kind.from_pretrained(place, dtype=dtype, **settings)
    except (OSError, TypeError, ValueError) as error:
        raise tb.ConfigurationError(
            f"`pretrained` cannot load {place!r}. Give a model's name on the hub, or a folder with "
            f"its config.json and its weights; for an adapter, export it with --merge. "
            f"transformers says: {error!s:.400}"
        ) from error
    vars(model)[_NAME] = place, where
    return (model if lora is None else _with_lora(model, lora)).train()  # type: ignore[no-any-return]


def _with_lora(model: Any, given: dict[str, Any]) -> Any:
    import peft

    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in given.keys() - known:
        raise tb.ConfigurationError(
            f"`lora` has no option {key!r}. It takes those of peft's LoraConfig, such as r, "
            "lora_alpha, lora_dropout and target_modules."
        )
    targets, names = given.get("target_modules"), [f".{name}" for name, _ in model.named_modules()]
    for target in targets if isinstance(targets, (list, tuple, set)) else ():
        if not any(name.endswith(f".{target}") for name in names):
            raise tb.ConfigurationError(f"The model has no layer {target!r} for `target_modules`.")
    usual: dict[str, Any] = {
        "target_modules": "all-linear",
        "fan_in_fan_out": any(type(module).__name__ == "Conv1D" for module in model.modules()),
    }
    if (task := task_of(model)) is not None and task.language and model.can_generate():
        usual["task_type"] = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    elif task is not None and not task.language and model.base_model is not model:
        # A task's head is small, and may have been drawn at random.
        parts = (item for item in model.named_children() if item[1] is not model.base_model)
        heads = [name for name, part in parts if any(True for _ in part.parameters())]
        given = {**given, "modules_to_save": [*(given.get("modules_to_save") or ()), *heads]}
    try:
        return peft.get_peft_model(model, peft.LoraConfig(**usual | given))
    except (TypeError, ValueError) as error:
        raise tb.ConfigurationError(f"peft refuses `lora`: {error!s:.400}") from error


def tokenizer_named(name: str | os.PathLike[str], **where: Any) -> Any:
    import transformers as hf

    try:
        found = hf.AutoTokenizer.from_pretrained(
            os.path.expanduser(name), trust_remote_code=False, **where
        )
    except (OSError, TypeError, ValueError) as error:
        raise tb.ConfigurationError(
            f"There is no tokenizer in {str(name)!r}. transformers says: {error!s:.400}"
        ) from error
    # For a folder with only a model, transformers makes one of its special tokens alone.
    if len(found) <= len(found.added_tokens_decoder):
        raise tb.ConfigurationError(f"There is no tokenizer in {str(name)!r}.")
    return found


def tokenizer_beside(model: nn.Module) -> Any:
    """Return the tokenizer that is where `pretrained` found the model, if there is one."""
    if (place := vars(base_of(model)).get(_NAME)) is not None:
        with contextlib.suppress(tb.ConfigurationError):
            return tokenizer_named(place[0], **place[1])
    return None


def copy_processor(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Copy the settings for images and sound from where `pretrained` found the model."""
    from transformers.utils.hub import cached_file

    base = base_of(model)
    if _NAME in vars(base) and (base.config.sub_configs or base.main_input_name != "input_ids"):
        place, where = vars(base)[_NAME]
        for name in _PROCESSOR:
            with contextlib.suppress(OSError):
                shutil.copyfile(str(cached_file(place, name, **where)), Path(folder, name))
