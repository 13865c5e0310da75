"""Starting the other ranks from a plain `python train.py`, and seeing that none is left behind."""

import atexit
import datetime
import math
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import trainbus as tb

PARENT = "TRAINBUS_PARENT"
LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 10.0
_FOLDER = Path.cwd()  # The command line's relative paths start here.

run_failed = threading.Event()
"""This is set if the process's latest run ended in an exception."""


def launch(processes: int, timeout: datetime.timedelta) -> dist.Store:
    """Make this process rank 0, run its command line again for each other, and return the store."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if processes > 1 and (
        "ipykernel" in sys.modules
        or (sys.argv[0] != "-c" and not (script and Path(script).is_file()))
    ):
        raise tb.ConfigurationError(
            "`processes=` runs your script again for each rank, but there is no script: "
            "this is a notebook or a prompt. Put the code in a file and run it with `python`."
        )
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK,
        port,
        processes,
        True,
        timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    shared = {
        PARENT: os.getpid(),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "WORLD_SIZE": processes,
    }
    if "OMP_NUM_THREADS" not in os.environ:  # Otherwise every rank would take all the cores.
        torch.set_num_threads(max(1, torch.get_num_threads() // processes))
        shared["OMP_NUM_THREADS"] = torch.get_num_threads()
    children = [
        subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            cwd=_FOLDER,
            stdin=subprocess.DEVNULL,
            env=os.environ
            | {k: str(v) for k, v in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()},
        )
        for rank in range(1, processes)
    ]
    threading.Thread(target=_watch, args=(children,), daemon=True).start()
    atexit.register(_at_exit, children, os.getpid())
    return store


def follow_parent() -> None:
    """End this launched rank's process when rank 0 is gone, for whatever reason."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, args=(int(os.environ[PARENT]),), daemon=True).start()


def has_crashed() -> bool:
    """Return whether Python has shown an uncaught exception."""
    return getattr(sys, "last_value", None) is not None


def _watch(children: list[subprocess.Popen[bytes]]) -> None:
    while not any(child.poll() for child in children):
        time.sleep(0.2)
    failed = [child for child in children if child.returncode]
    time.sleep(_GRACE_SECONDS)  # This process may notice by itself, and tear down.
    _fail(children, failed[0])


def _at_exit(children: list[subprocess.Popen[bytes]], owner: int) -> None:
    if os.getpid() != owner:
        return
    if has_crashed():
        for child in children:
            if (child.poll() or 0) < 0:  # A signal left it no time to say so itself.
                _report(children, child)
        _kill(children)
        return
    # After a run that was cut short, the others may wait in a reduction that will never come.
    deadline = time.monotonic() + (_GRACE_SECONDS if run_failed.is_set() else math.inf)
    while any(child.poll() is None for child in children):
        if time.monotonic() > deadline:
            print("trainbus: rank 0 left in mid-run, so the others are ended.", file=sys.stderr)
            _kill(children)
        time.sleep(0.05)
    for child in children:
        if child.returncode:
            _fail(children, child)


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
        child.wait()


def _report(children: list[subprocess.Popen[bytes]], ended: subprocess.Popen[bytes]) -> None:
    status = ended.returncode
    how = f"ended with status {status}" if status > 0 else f"was killed by signal {-status}"
    hint = " The system may have run out of memory." if status == -9 else ""
    print(f"trainbus: rank {children.index(ended) + 1} {how}.{hint}", file=sys.stderr)


def _fail(children: list[subprocess.Popen[bytes]], failed: subprocess.Popen[bytes]) -> None:
    status = failed.returncode
    _report(children, failed)
    _kill(children)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status if status > 0 else 128 - status)
