"""Run the example's batch script under real SLURM: signalled, requeued, resumed and finished.

It needs root, iproute2, and Debian's `slurm-wlm` and `munge`. The daemons run in a network
namespace that has only a loopback device, and keep their files in a temporary folder.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/slurm"
CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes={host} Default=YES State=UP
"""


def run(*command, check=True):
    return subprocess.run(command, check=check, text=True, stdout=subprocess.PIPE).stdout.strip()


def wait_for(what, condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


@contextlib.contextmanager
def daemon(folder, *command):
    log = folder / f"{command[0]}.log"
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            yield
        except BaseException:
            print(f"--- {command[0]}\n{log.read_text()[-1500:]}")
            raise
        finally:
            process.terminate()


@contextlib.contextmanager
def cluster(folder):
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # SLURM resolves nothing without it.
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder))
    os.environ.update(
        SLURM_CONF=str(folder / "slurm.conf"),
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    )
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    folder.chmod(0o755)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with daemon(folder, "munged", "--foreground", f"--socket={folder}/munge.socket", *files):
        wait_for("munge", (folder / "munge.socket").exists, 20)
        with daemon(folder, "slurmctld", "-D"), daemon(folder, "slurmd", "-D"):
            wait_for("the node", lambda: run("sinfo", "-ho", "%T", check=False) == "idle", 60)
            try:
                yield
            finally:
                run("scancel", "--partition=all")
                wait_for("the jobs to end", lambda: not run("squeue", "-h"), 60)


def train(folder, *, signal):
    """Return the job's output, and how often SLURM restarted it."""
    output = folder.with_suffix(".out")
    submit = ["sbatch", "--parsable", f"--chdir={EXAMPLE}", f"--output={output}"]
    job = run(*submit, EXAMPLE / "job.sbatch", "--folder", folder, "--epochs", "12")
    try:
        if signal:
            wait_for("a checkpoint", lambda: any(folder.glob("*.ckpt")))
            run("scancel", "--signal=USR1", job)
        wait_for("the job", lambda: not run("squeue", "-h"))
    finally:
        print(output.read_text() if output.exists() else "There is no output.")
    record = run("scontrol", "show", "job", job)
    assert "JobState=COMPLETED" in record, record
    return output.read_text(), int(re.search(r"Restarts=(\d+)", record)[1])


def main():
    if sys.argv[1:] != ["inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "inside"])
    with tempfile.TemporaryDirectory() as scratch, cluster(Path(scratch)):
        cut, restarts = train(Path(scratch, "cut"), signal=True)
        whole, none = train(Path(scratch, "whole"), signal=False)
    assert (restarts, none) == (1, 0)
    step = int(re.search(r"Resuming from .* at step (\d+)", cut)[1])
    assert 0 < step < 12 * 29
    weights = [re.findall(r"Finished with the weights (\w+)", text) for text in (cut, whole)]
    assert len(weights[0]) == 1
    assert weights[0] == weights[1], weights
    print(f"The job was requeued at step {step}, and ended with the uninterrupted run's weights.")


if __name__ == "__main__":
    main()
