"""Running a check on several ranks, each a new process on this machine."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

__tracebackhide__ = True  # pytest shows the author the message, and not our source


def gather(value: Any, ranks: int) -> list[Any]:
    """Return every rank's value."""
    values = [value] * ranks
    if ranks > 1:
        dist.all_gather_object(values, value)
    return values


def launch(check: Callable[[], None], ranks: int, sent: Iterable[object]) -> None:
    """Call `check` in a new process group, and repeat here what it raises and warns.

    `sent` holds the author's functions and classes, whose modules the ranks may fail to import.
    """
    import cloudpickle  # noqa: PLC0415 (only this option needs it)

    named = {getattr(item, "__module__", None) for item in sent} - {"__main__"}
    named -= cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in named if name and name in sys.modules]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        job = cloudpickle.dumps(check)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(job)
        command = [sys.executable, "-c", f"import {__name__} as ranks; ranks.serve()", name]
        processes = [
            subprocess.Popen([*command, str(rank), str(ranks)], env=environment)
            for rank in range(ranks)
        ]
        try:
            while None in (ends := [process.poll() for process in processes]) and not any(ends):
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        # The first error is the cause. The later ones only say that a rank has gone.
        if errors := sorted(folder.glob("error-*.pickle")):
            raise pickle.loads(errors[0].read_bytes())
        if any(ends):
            raise AssertionError(f"A rank's process died. The exit statuses were {ends}.")
        for message in pickle.loads((folder / "warnings").read_bytes()):
            warnings.warn(message, stacklevel=3)


def serve() -> None:
    """Be one of the processes that `launch` starts."""
    folder, rank, ranks = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)
    try:
        with warnings.catch_warnings(record=True) as said:
            pickle.loads((folder / "job").read_bytes())()
    except Exception as error:
        path = folder / f"error-{time.time_ns()}-{rank}"
        path.write_bytes(pickle.dumps(_portable(error, rank)))
        path.rename(path.with_suffix(".pickle"))
        sys.exit(1)
    if rank == 0:
        messages = (str(one.message) for one in said if issubclass(one.category, UserWarning))
        (folder / "warnings").write_bytes(pickle.dumps(list(dict.fromkeys(messages))))


def _portable(error: Exception, rank: int) -> Exception:
    """Return an error that the launching process can unpickle, with this one's traceback."""
    known = type(error).__module__.partition(".")[0] in ("builtins", "trainbus")
    plain = known and all(isinstance(argument, str) for argument in error.args)
    sent = type(error)(*error.args) if plain else AssertionError(repr(error))
    sent.add_note(f"check_plugin: on rank {rank}\n{''.join(traceback.format_exception(error))}")
    return sent
