"""Whole jobs, started as users start them."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

from plugins.checkpoint import job
from support import ROOT, run_python, write
from trainbus_deepspeed._engine import import_deepspeed
from trainbus_distributed import DDP
from trainbus_distributed._process_group import _from_launcher, _own_device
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
    assert (done.stderr.count("Resuming from"), "Warning" in done.stderr) == (1, False)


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
    if (fault, rank) == ("SIGKILL", 1):
        assert "rank 1 was killed by signal 9" in done.stderr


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
@pytest.mark.parametrize("rank", [0, 1])
def test_two_agents_meet_again_after_either_node_has_failed(tmp_path, expected, rank):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=a"]
    torchrun += ["--local-addr=127.0.0.1", SCRIPT, tmp_path]
    # The other rank lingers, so that its agent restarts it as a change of membership, uncounted.
    options = {"ddp": {}, "metric": False, "fault": "SIGKILL", "rank": rank, "linger": True}
    agents = [
        subprocess.Popen([*torchrun, json.dumps(options)], env={**os.environ, **ENV})
        for _ in range(2)
    ]
    try:
        assert [agent.wait(150) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert outcomes(tmp_path) == expected
    assert sorted(path.read_text() for path in tmp_path.glob("pid-*")) == ["0", "0", "0", "1"]


def test_only_a_rank_that_has_not_failed_waits_for_the_others_at_its_exit(tmp_path):
    script = """
        import sys, torch, torch.distributed as dist, trainbus as tb
        from trainbus_distributed import DDP

        real = dist.destroy_process_group
        dist.destroy_process_group = lambda group=None: real(group) if group else print("waits")
        trainer = tb.Trainer([DDP(processes=1)], device="cpu")
        trainer.provide("predict_step")(lambda batch: 1 / batch)
        trainer.predict(torch.nn.Identity(), [int(sys.argv[1])])
    """
    path = write(tmp_path / "train.py", script)
    assert [run_python(path, n, status=1 - n).stdout for n in (0, 1)] == ["", "waits\n"]


def test_the_steps_of_neighbouring_slurm_jobs_have_ports_of_their_own():
    def port(job, step):
        env = {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_JOB_ID": job, "SLURM_STEP_ID": step}
        return _from_launcher(env, slurm=True)["MASTER_PORT"]

    assert len({port(job, step) for job in range(4700, 4730) for step in range(30)}) == 900


@pytest.mark.parametrize(
    ("tasks", "chosen", "index"),
    [("1", [0, 1], [0, 1]), ("2", [0, 0], [0, 1]), ("2", [3, 2], [3, 2])],
)
def test_in_a_scripts_own_group_a_rank_keeps_the_device_that_it_chose(pair, tasks, chosen, index):
    def choose(rank):
        number = str(rank if tasks == "2" else 0)
        slurm = {"SLURM_PROCID": number, "SLURM_LOCALID": number, "SLURM_NTASKS": tasks}
        with (
            mock.patch("torch.cuda.device_count", return_value=4),
            mock.patch("torch.accelerator.current_device_index", return_value=chosen[rank]),
            mock.patch("torch.accelerator.set_device_index"),
        ):
            return _own_device(torch.device("cuda"), _from_launcher(slurm, slurm=True), None).index

    assert pair(choose) == index


def test_deepspeed_is_told_the_index_of_the_ranks_device(monkeypatch):
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "3"})
    monkeypatch.setitem(sys.modules, "deepspeed", object())
    import_deepspeed(torch.device("cuda", 0))
    assert os.environ["LOCAL_RANK"] == "0"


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
