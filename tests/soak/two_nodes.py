"""Run a two-node torchrun job in two network namespaces, cut the link once, and compare results.

Needs root and iproute2. All traffic stays on a veth pair between the two namespaces made here.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "plugins/distributed/script.py"
NODES = [f"trainbus-{os.getpid()}-{n}" for n in (0, 1)]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]
TIMEOUT, CUT = 10, 16


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextlib.contextmanager
def network():
    with contextlib.ExitStack() as stack:
        for node in NODES:
            ip(f"netns add {node}")
            stack.callback(ip, f"netns delete {node}")
        ip(f"link add wire netns {NODES[0]} type veth peer name wire netns {NODES[1]}")
        for node, address in zip(NODES, ADDRESSES, strict=True):
            ip(f"-n {node} address add {address}/24 dev wire")
            ip(f"-n {node} link set wire up")
            ip(f"-n {node} link set lo up")
        yield


def run(folder, port, cut):
    folder.mkdir()
    options = json.dumps({"ddp": {"timeout": TIMEOUT}, "epochs": 40, "pause": 0.1})
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    command += [f"--master-addr={ADDRESSES[0]}", f"--master-port={port}"]
    with (folder / "log").open("w") as log:
        agents = [
            subprocess.Popen(
                [
                    "ip",
                    "netns",
                    "exec",
                    node,
                    *command,
                    f"--node-rank={rank}",
                    SCRIPT,
                    folder,
                    options,
                ],
                env={**os.environ, "GLOO_SOCKET_IFNAME": "wire", "CUDA_VISIBLE_DEVICES": ""},
                stderr=log,
            )
            for rank, node in enumerate(NODES)
        ]
    try:
        if cut:
            deadline = time.monotonic() + 200
            while not any(folder.glob("run/step-0000001*.ckpt")):
                assert time.monotonic() < deadline, "the job did not start"
                time.sleep(0.05)
            ip(f"-n {NODES[1]} link set wire down")
            time.sleep(CUT)
            ip(f"-n {NODES[1]} link set wire up")
        assert [agent.wait(300) for agent in agents] == [0, 0]
    except BaseException:
        print((folder / "log").read_text()[-6000:])
        raise
    finally:
        for agent in agents:
            agent.send_signal(signal.SIGTERM)
    outcomes = [json.loads((folder / f"outcome-{rank}").read_text()) for rank in (0, 1)]
    return outcomes, len(list(folder.glob("pid-*")))


def main():
    with tempfile.TemporaryDirectory() as scratch, network():
        expected, _ = run(Path(scratch, "whole"), 29500, cut=False)
        outcomes, started = run(Path(scratch, "cut"), 29501, cut=True)
    assert started > 2, "the cut did not make the job restart"
    assert outcomes == expected
    print(f"link cut for {CUT} s; {started} ranks started in all; the same weights and metrics")


if __name__ == "__main__":
    main()
