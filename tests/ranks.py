"""A group of real processes that runs functions for tests, so that torch is imported once."""

import contextlib
import faulthandler
import gc
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

TIME_LIMIT = int(os.environ.get("RANKS_TIME_LIMIT", "90"))
# Importing these takes each process 8 s, so the ranks are forked from one that has done it.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "torchmetrics"])


def _serve(rank, size, store, pipe, stacks):
    multiprocessing.set_start_method(None, force=True)  # loaders get the default, as in a script
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", CUDA_VISIBLE_DEVICES=""
    )
    faulthandler.register(signal.SIGUSR2, stacks.open("w"))
    torch.set_num_threads(1)
    gc.freeze()  # as in conftest.py
    gc.set_threshold(50_000)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    while True:
        function = cloudpickle.loads(pipe.recv_bytes())
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                for expected in (
                    "`training_step` returned None",
                    "This fit applied no update",
                    "The validation data was never used",
                    "'set_vital'",
                ):
                    warnings.filterwarnings("ignore", expected)
                pipe.send_bytes(cloudpickle.dumps((True, function(rank))))
        except BaseException:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))


class Ranks:
    """Call it with a function of the rank, and get each rank's result."""

    def __init__(self, size):
        self.size, self.workers, self.folder = size, [], tempfile.TemporaryDirectory()

    def __call__(self, function):
        if not self.workers:
            self._start()
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        results, waiting = {}, [pipe for _, pipe in self.workers]
        try:
            for pipe in waiting:
                pipe.send_bytes(cloudpickle.dumps(function))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, TIME_LIMIT)
                assert ready, "the ranks hang"
                for pipe in ready:
                    good, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                    assert good, results[pipe]
                    waiting.remove(pipe)
        except BaseException as error:
            error.add_note(self._where_the_ranks_are())
            self.close()
            raise
        return [results[pipe] for _, pipe in self.workers]

    def _where_the_ranks_are(self):
        for process, _ in self.workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGUSR2)
        time.sleep(0.2)
        files = sorted(Path(self.folder.name).glob("rank-*"))
        return "\n".join(f"{file.name}:\n{file.read_text()}" for file in files)

    def _start(self):
        store = tempfile.mktemp(dir=self.folder.name)
        for rank in range(self.size):
            ours, theirs = _SERVER.Pipe()
            stacks = Path(self.folder.name, f"rank-{rank}")
            process = _SERVER.Process(target=_serve, args=(rank, self.size, store, theirs, stacks))
            process.start()
            self.workers.append((process, ours))

    def close(self):
        for process, _ in self.workers:
            with contextlib.suppress(OSError):
                process.kill()
                process.join()
        self.workers = []
