"""Real jobs, signalled as a scheduler does it."""

import os
import socket
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.cluster


def job(launcher, *arguments):
    return subprocess.run(
        [sys.executable, *launcher, ROOT / "tests/cluster/job.py", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"},
        start_new_session=True,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )


def assert_saved_and_exact(launcher, folder, workers, stopped):
    (file,) = (folder / "cut").glob("*.ckpt")
    assert 2 <= int(file.stem[5:]) <= 4, stopped.stderr
    resumed, whole = (job(launcher, folder / name, workers) for name in ("cut", "whole"))
    assert resumed.stdout == whole.stdout != "", resumed.stderr


@pytest.mark.parametrize("workers", ["fork", "spawn", "forkserver", "early"])
def test_sigterm_to_the_group_saves(workers, tmp_path):
    stopped = job([], tmp_path / "cut", workers, "SIGTERM")
    assert stopped.returncode == 143, stopped.stderr
    assert_saved_and_exact([], tmp_path, workers, stopped)


@pytest.mark.parametrize(
    ("workers", "name", "target"),
    [
        ("fork", "SIGTERM", "launcher"),
        ("fork", "SIGUSR1", "launcher"),
        ("early", "SIGTERM", "group"),
    ],
)
def test_a_signal_under_torchrun_saves(workers, name, target, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={port}")
    stopped = job(torchrun, tmp_path / "cut", workers, name, target)
    assert_saved_and_exact(torchrun, tmp_path, workers, stopped)
