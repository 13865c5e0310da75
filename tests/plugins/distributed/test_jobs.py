"""Whole jobs, started as users start them."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from plugins.checkpoint import job
from support import ROOT, run_python, write
from trainbus_distributed import DDP
from trainbus_distributed._strategy import timed_out

SCRIPT = Path(__file__).with_name("script.py")
ENV = {"PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def expected(pair):
    return pair(lambda rank: job.build(None, plugins=[DDP()], metric=False)[1]())


def launch(folder, status=0, launcher=(), **options):
    options = {"ddp": {"processes": 2}, "metric": False, **options}
    return run_python(
        *launcher, SCRIPT, folder, json.dumps(options), env=ENV, status=status, timeout=150
    )


def outcomes(folder, name="outcome"):
    return [json.loads((folder / f"{name}-{rank}").read_text()) for rank in (0, 1)]


def alive(folder):
    def runs(pid):
        try:
            flags = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[6])
        except (FileNotFoundError, ProcessLookupError):
            return False
        return not flags & 4  # PF_EXITING: set before its pipes close, and kept by a zombie

    return [path.name for path in folder.glob("pid-*") if runs(path.name[4:])]


def test_a_plain_script_launches_its_ranks_and_a_signal_to_one_saves_and_ends_all(
    tmp_path, expected
):
    launch(tmp_path, 143, fault="SIGTERM")
    assert (alive(tmp_path), max((tmp_path / "run").glob("*.ckpt")).name) == (
        [],
        "step-00000003.ckpt",
    )
    done = launch(tmp_path)
    assert outcomes(tmp_path) == outcomes(tmp_path, "again") == expected
    assert done.stderr.count("Resuming from") == 1


@pytest.mark.parametrize(
    ("fault", "rank"), [("raise", 0), ("raise", 1), ("SIGKILL", 0), ("SIGKILL", 1), ("exit", 0)]
)
@pytest.mark.slow
def test_when_one_rank_fails_all_end_soon_and_none_is_left(tmp_path, fault, rank):
    done = launch(tmp_path, None, fault=fault, rank=rank)
    assert done.returncode != 0
    # The job's pipes close only when every rank is gone, so this is a limit on them all.
    assert time.time() - (tmp_path / "faulted").stat().st_mtime < 30
    assert (alive(tmp_path), list(tmp_path.glob("outcome-*"))) == ([], [])
    if fault == "raise":
        assert "KeyError: 'the first fault'" in done.stderr.split("Traceback")[1]


@pytest.mark.slow
def test_a_stalled_rank_is_named_with_where_the_others_wait(tmp_path):
    done = launch(tmp_path, 1, ddp={"processes": 2, "timeout": 8}, fault="stall")
    assert "for the forward pass, and rank 1 did not come" in done.stderr
    assert "at step 2" in done.stderr
    assert alive(tmp_path) == []


def test_both_of_gloos_wordings_count_as_a_time_out_and_a_lost_peer_does_not():
    said = [
        "Timed out waiting 8000ms for recv operation to complete",
        "Application timeout caused pair closure",
        "Connection closed by peer",
    ]
    assert [timed_out(RuntimeError(text)) for text in said] == [True, True, False]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.slow
def test_torchrun_restarts_a_killed_job_to_the_same_weights(tmp_path, expected):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch(tmp_path, launcher=torchrun, ddp={}, fault="SIGKILL")
    assert (len(list(tmp_path.glob("pid-*"))), outcomes(tmp_path)) == (4, expected)


@pytest.mark.slow
def test_tasks_with_slurms_variables_find_each_other(tmp_path, expected):
    shared = {
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": str(free_port()),
    }
    tasks = [
        subprocess.Popen(
            [sys.executable, SCRIPT, tmp_path, '{"ddp": {}, "metric": false}'],
            env={**os.environ, **ENV, **shared, "SLURM_PROCID": rank, "SLURM_LOCALID": rank},
        )
        for rank in "01"
    ]
    try:
        assert [task.wait(150) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    assert outcomes(tmp_path) == expected


@pytest.mark.cuda
def test_two_gpus_agree(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    run_python(SCRIPT, tmp_path, '{"ddp": {"processes": 2}}', env={"PYTHONPATH": ENV["PYTHONPATH"]})
    first, second = outcomes(tmp_path)
    assert first["weights"] == second["weights"]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.slow
def test_no_thread_of_ours_outlives_a_script_that_keeps_its_own_group(tmp_path):
    script = """
        import atexit, os, torch.distributed as dist, trainbus as tb
        from trainbus_distributed import DDP

        def threads():
            return len(os.listdir("/proc/self/task"))

        def last_words():
            dist.barrier()
            print("left:", threads() - before)

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        before = threads()
        atexit.register(last_words)
        trainer = tb.Trainer([DDP()], device="cpu")
        trainer.barrier()
        assert threads() > before
    """
    assert "left: 0" in run_python(write(tmp_path / "train.py", script), env=ENV).stdout
