"""Reading the `strategy` flag: which trainbus plugin does that work, and with which options."""

import re
from collections.abc import Mapping
from typing import Any

from trainbus_lightning._errors import unsupported
from trainbus_lightning._library import is_exactly

_Options = dict[str, Any]

_DDP_NAMES = ("ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
_DEEPSPEED_NAME = re.compile(r"deepspeed(?:_stage_(1|[23](_offload)?))?")
_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
# For these arguments of a strategy's constructor, only None is supported.
_LEFT_OUT = (
    "accelerator", "precision_plugin", "parallel_devices", "ddp_comm_hook", "ddp_comm_wrapper",
    "model_averaging_period", "mixed_precision", "remote_device",
)  # fmt: skip
_RESHARDS = {"FULL_SHARD": True, "SHARD_GRAD_OP": False}


def read(strategy: Any, device_type: str) -> tuple[str | None, _Options]:
    """Return the plugin's name, or None if the number of devices decides, and its options."""
    if isinstance(strategy, str):
        return _named(strategy.lower())
    readers = {"DDPStrategy": _ddp, "FSDPStrategy": _fsdp, "DeepSpeedStrategy": _deepspeed}
    if not is_exactly(strategy, *readers):
        raise _unknown(strategy)
    kind = type(strategy).__name__
    settings = {name.lstrip("_"): value for name, value in vars(strategy).items()}
    refused = [name for name in _LEFT_OUT if settings.get(name) is not None]
    if settings.get("process_group_backend") not in (None, _BACKENDS.get(device_type)):
        refused.append("process_group_backend")
    if settings.get("start_method", "popen") != "popen":
        refused.append("start_method")
    options = readers[kind](settings, refused)
    if refused:
        raise unsupported(f"{kind}({refused[0]}=...)", "Leave the argument out.")
    if (timeout := settings.get("timeout")) is not None:
        options["timeout"] = timeout.total_seconds()
    return kind.removesuffix("Strategy").lower(), options


def _named(name: str) -> tuple[str | None, _Options]:
    if name in ("auto", "single_device"):
        return None, {}
    if name in (*_DDP_NAMES, "fsdp"):
        return name.partition("_")[0], {}
    if not (match := _DEEPSPEED_NAME.fullmatch(name)):
        raise _unknown(name)
    zero: _Options = {"stage": int((match[1] or "2")[0])}
    if match[2]:
        offloaded = ["offload_optimizer", "offload_param"][: zero["stage"] - 1]
        zero |= {part: {"device": "cpu"} for part in offloaded}
    return "deepspeed", {
        "config": {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    }


def _unknown(strategy: object) -> Exception:
    return unsupported(
        f"strategy={strategy!r:.80}",
        'Use "auto", "ddp", "fsdp", "deepspeed" or "deepspeed_stage_3" and the like, or a '
        "DDPStrategy, FSDPStrategy or DeepSpeedStrategy that is no subclass.",
    )


def _ddp(settings: Mapping[str, Any], _refused: list[str]) -> _Options:
    # trainbus finds unused parameters anyway.
    return {k: v for k, v in settings["ddp_kwargs"].items() if k != "find_unused_parameters"}


def _fsdp(settings: Mapping[str, Any], refused: list[str]) -> _Options:
    others = dict(settings["kwargs"])
    others.pop("use_orig_params", None)
    wrap = _classes(policy := others.pop("auto_wrap_policy", None))
    recomputed = settings["activation_checkpointing_kwargs"]
    again = _classes(recomputed.get("auto_wrap_policy"))
    sharding = getattr(settings["sharding_strategy"], "name", None)
    faults = {
        "auto_wrap_policy": policy is not None and wrap is None,
        "activation_checkpointing_policy": recomputed
        and (again is None or again != (wrap or again)),
        "sharding_strategy": sharding not in _RESHARDS,
        "cpu_offload": settings["cpu_offload"].offload_params,
        "state_dict_type": settings["state_dict_type"] != "full",
    }
    refused += [*others, *(name for name, fault in faults.items() if fault)]
    return {
        "wrap": wrap or again,
        "activation_checkpointing": bool(recomputed),
        "reshard_after_forward": _RESHARDS.get(sharding or ""),
    }


def _classes(policy: Any) -> set[type] | None:
    """Return the classes of a policy that was given as a set of them."""
    classes = getattr(policy, "_module_classes", None)
    return None if classes is None else set(classes)


def _deepspeed(settings: Mapping[str, Any], refused: list[str]) -> _Options:
    refused += [name for name in ("exclude_frozen_parameters",) if settings.get(name)]
    return {"config": settings["config"]}
