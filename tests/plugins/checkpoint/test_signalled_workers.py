"""What a signal to the whole job does to the workers of its loaders."""

import multiprocessing
import os
import signal
import subprocess

import pytest
import torch

import trainbus as tb
from support import Regressor, loader, mse, network
from trainbus_batching import Mix
from trainbus_checkpoint import Checkpoint


def kill_worker_of(batches):
    os.kill(pid := batches._workers[0].pid, signal.SIGKILL)  # noqa: SLF001
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGCHLD)


def test_only_the_workers_of_the_interrupted_fit_may_die_in_silence(tmp_path):
    data = loader(num_workers=1, persistent_workers=True)
    trainer = tb.Trainer([Checkpoint(tmp_path)], max_epochs=1)
    trainer.on("step_end")(lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer.fit(Regressor(), data)
    kill_worker_of(data._iterator)  # noqa: SLF001
    next(later := iter(loader(num_workers=1)))
    with pytest.raises(RuntimeError, match="killed by signal"):
        kill_worker_of(later)


def test_the_workers_inside_a_mix_go_on_serving_after_a_signal(tmp_path):
    others = set(multiprocessing.active_children())
    mix = Mix({"only": loader(num_workers=1, prefetch_factor=1)})
    trainer = tb.Trainer([Checkpoint(tmp_path)], max_steps=5)

    @trainer.on("step_end")
    def signal_the_worker_from_outside():
        if trainer.progress.step == 1:
            (worker,) = set(multiprocessing.active_children()) - others
            subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"], check=True)

    trainer.provide("training_step")(lambda model, batch: mse(model, batch[1]))
    trainer.fit(net := network(), mix, optimizers=torch.optim.SGD(net.parameters(), lr=0.1))
    assert trainer.progress.step == 5
    assert mix.loaders["only"].worker_init_fn is None
