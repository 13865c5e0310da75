"""Joining the job's process group. There is one for the whole process, kept until it exits."""

import atexit
import datetime
import os
import re
import time
from collections.abc import Mapping

import torch
import torch.distributed as dist

import trainbus as tb
from trainbus_distributed import _launch
from trainbus_distributed._channel import Channel

_LEAST_START_SECONDS = 120  # The other ranks may still be importing torch.

_channels: dict[tuple[object, float], Channel] = {}


def join(
    processes: int | None, device: torch.device, timeout: float
) -> tuple[Channel, torch.device]:
    """Return the control channel, and this rank's device."""
    if device.type in (
        "meta",
        "mps",
    ):  # torch names gloo for MPS, but gloo cannot reach its memory.
        raise tb.ConfigurationError(f'Ranks cannot train on {device}. Use device="cpu" or "cuda".')
    found = _from_launcher(os.environ, slurm=processes is None)
    if device.type != "cpu":
        device = _own_device(device, found, processes)
    if not dist.is_initialized():
        _initialise(processes, found, device, timeout)
    sizes = (dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", "0")))
    if processes not in (None, *sizes):
        raise tb.ConfigurationError(
            f"processes={processes} was asked for, but this job already has {sizes[0]}. Leave "
            "`processes` out to join it."
        )
    key = (dist.group.WORLD, timeout)
    if key not in _channels:
        atexit.register(_close, key, os.getpid())
        _channels[key] = Channel(timeout)
    return _channels[key], device


def expected(processes: int | None) -> tuple[int, int]:
    """Return the rank and the world size that `join` will find."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    found = _from_launcher(os.environ, slurm=processes is None)
    return int(found.get("RANK", 0)), int(found.get("WORLD_SIZE", processes or 1))


def _from_launcher(env: Mapping[str, str], *, slurm: bool) -> dict[str, str]:
    """Return torchrun's variables, or the same made from SLURM's, or else an empty dict."""
    if "RANK" in env and "WORLD_SIZE" in env:
        return {name: env[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK") if name in env}
    if not (slurm and "SLURM_PROCID" in env and "SLURM_NTASKS" in env):
        return {}
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST") or _launch.LOOPBACK
    job, step = (int(env.get(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    port = 20_000 + (job * 97 + step) % 10_000  # Several steps and jobs may share a node.
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": env["SLURM_NTASKS"],
        "LOCAL_RANK": env.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": env.get("MASTER_ADDR") or first_host(nodes),
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
    }


def first_host(nodes: str) -> str:
    """Return the first name in one of SLURM's lists, such as `gpu[07-09,12],cpu3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _own_device(
    device: torch.device, found: Mapping[str, str], processes: int | None
) -> torch.device:
    """Choose this rank's accelerator, and make it the current one, which NCCL's calls rely on."""
    count = torch.get_device_module(device).device_count()
    if (not found and processes == 1) or _script_has_chosen(device, found):
        index = torch.accelerator.current_device_index() if device.index is None else device.index
    elif count == 1 and "SLURM_LOCALID" in os.environ:  # SLURM may show each task just its own.
        index = 0
    else:
        index = int(found.get("LOCAL_RANK", 0))
        if _backend_for(device) == "gloo":  # It alone lets ranks share a device.
            index %= count
        elif max(index + 1, processes or 0) > count:
            raise tb.ConfigurationError(
                f"Each rank needs a {device.type} device of its own, and this machine has {count}. "
                'Start fewer processes, or use device="cpu".'
            )
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def _script_has_chosen(device: torch.device, found: Mapping[str, str]) -> bool:
    """Return whether the group exists already, and the launcher's variables should be ignored.

    They do not describe ranks that the script has spawned, as it may inside one task of SLURM's.
    """
    if not dist.is_initialized():
        return False
    launched = found.get("WORLD_SIZE") == str(dist.get_world_size()) and "LOCAL_RANK" in found
    return not launched or bool(device.index or torch.accelerator.current_device_index())


def _backend_for(device: torch.device) -> str:
    if dist.is_initialized():
        served = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
        return served.get(device.type, "gloo")
    try:
        return dist.get_default_backend_for_device(device)
    except ValueError as error:
        raise tb.ConfigurationError(
            f"torch knows no backend for ranks on {device.type}. Import the package that adds "
            'one, call `init_process_group` yourself, or use device="cpu".'
        ) from error


def _initialise(
    processes: int | None, found: Mapping[str, str], device: torch.device, seconds: float
) -> None:
    patience = datetime.timedelta(seconds=max(seconds, _LEAST_START_SECONDS))
    rank, size = expected(processes)
    if not (found or processes):
        raise tb.ConfigurationError(
            "There are no other ranks to join: neither torchrun nor SLURM started this process. "
            "Use one of them, or pass `processes=2` to launch from here."
        )
    backend = _backend_for(device)
    try:
        if not found:
            store = _launch.launch(size, patience)
        elif _launch.PARENT in os.environ:
            _launch.follow_parent()
            store = dist.TCPStore(
                _launch.LOOPBACK, int(os.environ["MASTER_PORT"]), size, False, patience
            )
        else:
            os.environ.update(found)
            store = next(dist.rendezvous("env://", timeout=patience))[0]
        store = _meet(store, rank, size, patience)
        dist.init_process_group(
            backend if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}",
            store=store,
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=seconds),
        )
    except dist.DistError as error:
        raise TimeoutError(
            f"Rank {rank} could not gather all {size} ranks. Check that each was started (under "
            "SLURM, with `srun`), reaches `fit`, and can reach MASTER_ADDR."
        ) from error
    Channel.store = store
    atexit.register(_leave, os.getpid())


def _meet(store: dist.Store, rank: int, size: int, patience: datetime.timedelta) -> dist.Store:
    """Wait for all ranks, and return a part of the store that no earlier attempt has written to.

    torchrun keeps its store across restarts, with the dead ranks' addresses in it, and each node
    counts the restarts by itself. So rank 0 names the attempt, to each rank that takes a ticket.
    """
    store = dist.PrefixStore("trainbus", store)
    if rank:
        ticket = f"ticket/{store.add('tickets', 1)}"
        store.wait([ticket], patience)
        attempt = dist.PrefixStore(store.get(ticket).decode(), store)
        attempt.add("here", 1)
        attempt.wait(["all here"], patience)
        return attempt
    name, answered = f"attempt {store.add('attempts', 1)}", 0
    attempt, deadline = dist.PrefixStore(name, store), time.monotonic() + patience.total_seconds()
    while attempt.add("here", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("Some ranks have not come.")
        time.sleep(0.01)
        first, answered = answered + 1, store.add("tickets", 0)
        for number in range(first, answered + 1):
            store.set(f"ticket/{number}", name)
    attempt.set("all here", "")
    return attempt


def _close(key: tuple[object, float], owner: int) -> None:
    """End the channel's threads. A thread that asks for the GIL after Python ends aborts."""
    if os.getpid() == owner:
        _channels.pop(key).close()


def _leave(owner: int) -> None:
    """Close the connections. Under NCCL that waits for the other ranks, so a failed rank aborts."""
    if os.getpid() != owner or (world := dist.group.WORLD) is None:
        return
    if _launch.run_failed.is_set() or _launch.has_crashed():
        world.abort()
    else:
        dist.destroy_process_group()
