"""A signal to the whole job may end a loader's worker only after the fit has saved and left."""

import os
import signal

import pytest

import trainbus as tb
from support import Regressor, loader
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
