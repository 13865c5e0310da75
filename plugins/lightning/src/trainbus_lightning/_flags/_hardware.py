"""Turning `accelerator`, `devices` and `strategy` into a device, and a plugin for the ranks."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from trainbus.options import choice
from trainbus_lightning._checkpoints._slurm import in_batch_job
from trainbus_lightning._errors import refusal, unsupported
from trainbus_lightning._flags import _strategy_options
from trainbus_lightning._library import is_exactly, plugin_named


@attrs.frozen
class Hardware:
    """`plugin` names the trainbus plugin that runs the ranks, or is None in one process."""

    device: torch.device
    device_ids: list[int]
    num_nodes: int = 1
    plugin: str | None = None
    options: dict[str, Any] = attrs.Factory(dict)
    environment: Any = None
    """This is the cluster environment from `plugins=`, if there is one."""

    @property
    def world_size(self) -> int:
        return len(self.device_ids) * self.num_nodes

    @property
    def devices(self) -> list[torch.device]:
        kind = self.device.type
        return [torch.device(kind if kind == "cpu" else f"{kind}:{at}") for at in self.device_ids]

    @property
    def shards(self) -> bool:
        return self.plugin in ("fsdp", "deepspeed")

    def plugins(self, model: torch.nn.Module | None, clip: float | None) -> list[object]:
        if self.plugin is None:
            return []
        options = dict(self.options)
        if self.plugin == "ddp":
            buffers = model is not None and next(model.buffers(), None) is not None
            options.setdefault("broadcast_buffers", buffers)
        if self.plugin == "deepspeed" and clip:
            options["config"] = {"gradient_clipping": clip} | options["config"]
        # A launcher that has started the ranks knows their number better.
        by_slurm = in_batch_job() and int(os.environ["SLURM_NTASKS"]) > 1
        by_slurm = by_slurm and not is_exactly(self.environment, "LightningEnvironment")
        processes = None if self.num_nodes > 1 or by_slurm else len(self.device_ids)
        return [plugin_named(self.plugin)(processes, shard=False, **options)]


def choose(
    accelerator: Any, devices: Any, strategy: Any, nodes: int, sync_norms: bool, environment: Any
) -> Hardware:
    if is_exactly(strategy, "SingleDeviceStrategy"):
        device = strategy.root_device
        return Hardware(device, [device.index or 0], environment=environment)
    kind = _kind(accelerator)
    ids = _ids(kind, devices)
    plugin, options = _strategy_options.read(strategy, kind)
    if plugin is None and len(ids) * nodes == 1:
        device = torch.device(kind if kind == "cpu" else f"{kind}:{ids[0]}")
        return Hardware(device, ids, environment=environment)
    if ids != list(range(len(ids))):
        raise unsupported(
            f"devices={devices!r} with several processes",
            f"Choose the GPUs with CUDA_VISIBLE_DEVICES, and pass devices={len(ids)}.",
        )
    if plugin in (None, "ddp"):
        plugin, options = "ddp", options | {"sync_batchnorm": sync_norms}
    elif sync_norms:
        raise unsupported(f"`sync_batchnorm` under {plugin!r}", 'Use strategy="ddp".')
    return Hardware(torch.device(kind), ids, nodes, plugin, options, environment)


def _kind(accelerator: Any) -> str:
    if is_exactly(accelerator, "CPUAccelerator", "CUDAAccelerator", "MPSAccelerator"):
        accelerator = type(accelerator).__name__.removesuffix("Accelerator").lower()
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if found := torch.accelerator.current_accelerator(check_available=True):
        present[found.type] = True
    gpus = [kind for kind, there in present.items() if there]
    choices = {"auto": [*gpus, "cpu"], "cpu": ["cpu"], "gpu": gpus}
    choices |= {kind: [kind] * there for kind, there in present.items()}
    if not isinstance(accelerator, str) or accelerator not in choices:
        raise unsupported(f"accelerator={accelerator!r}", f"Use one of {list(choices)}.")
    if not choices[accelerator]:
        raise refusal(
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
        raise refusal(
            f'devices={devices!r} is not allowed on {kind}. Give "auto", a count, or for GPUs a '
            "list of indices."
        )
    if kind != "cpu" and max(ids) >= present:
        raise refusal(
            f"devices={devices!r} was asked for, but this machine has {present} of type {kind}."
        )
    return list(ids)


def set_determinism(deterministic: bool | str | None, benchmark: bool | None) -> None:
    choice(None, True, False, "warn").check(deterministic, "deterministic")
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic or benchmark is not None:
        torch.backends.cudnn.benchmark = bool(benchmark)
