"""Turning `accelerator`, `devices` and `strategy` into a device and options for `ddp`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import attrs
import torch

import trainbus as tb
from trainbus.options import choice
from trainbus_lightning._library import is_a, plugin_named, unsupported

_DDP = ("ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
_DDP_SETTINGS = (
    "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period", "process_group_backend",
    "accelerator", "checkpoint_io", "precision_plugin", "parallel_devices",
)  # fmt: skip


@attrs.frozen
class Hardware:
    """`ddp` holds that plugin's options, or is None in one process."""

    device: torch.device
    device_ids: list[int]
    num_nodes: int
    ddp: dict[str, Any] | None

    @property
    def world_size(self) -> int:
        return len(self.device_ids) * self.num_nodes

    def plugins(self, model: torch.nn.Module | None) -> list[object]:
        if self.ddp is None:
            return []
        # A launcher that has started the ranks knows their number better.
        launched = self.num_nodes > 1 or int(os.environ.get("SLURM_NTASKS", "1")) > 1
        buffers = model is not None and next(model.buffers(), None) is not None
        options = {"broadcast_buffers": buffers} | self.ddp
        processes = None if launched else len(self.device_ids)
        return [plugin_named("ddp")(processes, shard=False, **options)]


def choose(accelerator: Any, devices: Any, strategy: Any, nodes: int, sync_norms: bool) -> Hardware:
    kind = _kind(accelerator)
    ids = _ids(kind, devices)
    options = _ddp_options(strategy)
    if options is None and len(ids) * nodes > 1:
        options = {}
    if options is None:
        return Hardware(torch.device(kind if kind == "cpu" else f"{kind}:{ids[0]}"), ids, 1, None)
    if ids != list(range(len(ids))):
        raise unsupported(
            f"devices={devices!r} with several processes",
            f"Choose the GPUs with CUDA_VISIBLE_DEVICES, and pass devices={len(ids)}.",
        )
    return Hardware(torch.device(kind), ids, nodes, options | {"sync_batchnorm": sync_norms})


def _kind(accelerator: Any) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if found := torch.accelerator.current_accelerator(check_available=True):
        present[found.type] = True
    gpus = [kind for kind, there in present.items() if there]
    choices = {"auto": [*gpus, "cpu"], "cpu": ["cpu"], "gpu": gpus}
    choices |= {kind: [kind] * there for kind, there in present.items()}
    if not isinstance(accelerator, str) or accelerator not in choices:
        raise unsupported(f"accelerator={accelerator!r}", f"Use one of {list(choices)}.")
    if not choices[accelerator]:
        raise tb.ConfigurationError(
            f'accelerator={accelerator!r} is not available on this machine. Use "auto" or "cpu".'
        )
    return choices[accelerator][0]


def _ids(kind: str, devices: Any) -> list[int]:
    present = 1 if kind == "cpu" else torch.get_device_module(kind).device_count()
    wanted = devices
    parts = devices.replace(",", " ").split() if isinstance(devices, str) else []
    if parts and all(part.isdigit() for part in parts):
        wanted = [int(part) for part in parts] if "," in devices else int(parts[0])
    if wanted == "auto" or (wanted in (-1, "-1") and kind != "cpu"):
        # A notebook has no script to run again for the other ranks.
        wanted = 1 if wanted == "auto" and "ipykernel" in sys.modules else present
    ids = list(range(wanted)) if type(wanted) is int else wanted if kind != "cpu" else None
    if not (isinstance(ids, Sequence) and ids and all(type(i) is int and i >= 0 for i in ids)):
        raise tb.ConfigurationError(
            f'devices={devices!r} is not allowed on {kind}. Give "auto", a count, or for GPUs a '
            "list of indices."
        )
    if kind != "cpu" and max(ids) >= present:
        raise tb.ConfigurationError(
            f"devices={devices!r} was asked for, but this machine has {present} of type {kind}."
        )
    return list(ids)


def _ddp_options(strategy: Any) -> dict[str, Any] | None:
    if isinstance(strategy, str) and strategy in ("auto", *_DDP):
        return None if strategy == "auto" else {}
    settings = vars(strategy) if is_a(strategy, "DDPStrategy") else {}
    if type(strategy).__name__ != "DDPStrategy" or settings.get("_start_method") != "popen":
        raise unsupported(f"strategy={strategy!r}", 'Use "auto", "ddp" or a plain DDPStrategy.')
    for name in _DDP_SETTINGS:
        if settings.get(f"_{name}") is not None:
            raise unsupported(f"DDPStrategy({name}=...)", "Pass trainbus's DDP in `plugins=`.")
    # trainbus finds unused parameters anyway.
    options = {k: v for k, v in settings["_ddp_kwargs"].items() if k != "find_unused_parameters"}
    timeout = settings["_timeout"]
    return options if timeout is None else options | {"timeout": timeout.total_seconds()}


def set_determinism(deterministic: bool | str | None, benchmark: bool | None) -> None:
    choice(None, True, False, "warn").check(deterministic, "deterministic")
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic or benchmark is not None:
        torch.backends.cudnn.benchmark = bool(benchmark)
