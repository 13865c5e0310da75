"""Run everything that needs a GPU, within ten minutes and with no network, and write a report.

It needs torch, the dependencies of trainbus and the packages in `tests/requirements.txt`.
With `--device sim` it runs on the simulated device, which proves this command and no GPU.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT = 570  # This leaves half a minute for starting and for the report.
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:benchmark"]


def stages(device):
    """Return each stage's title, its share of the time, and its arguments for Python."""
    simulated = device == "sim"
    launcher = ["-m", "simulator"] * simulated
    tests = sorted(ROOT.glob("tests/**/test_*.py"))
    marked = [path.relative_to(ROOT) for path in tests if "mark.cuda" in path.read_text("utf-8")]
    on_device = [*PYTEST, "--device", device]
    workers = ["-n", min(12, os.cpu_count()), "--dist", "worksteal"]
    manual = [f"tests/integration/test_{name}.py" for name in ("manual", "guides", "examples")]
    waits, printing = "tests/device/test_waits.py", ["-rP", "--show-capture=stdout"]
    others = ["tests/device", "--ignore", waits, *manual * (not simulated)]
    counter = "the simulator's count" if simulated else "torch.cuda.set_sync_debug_mode"
    step = ["benchmarks/speed.py", "--device", device, "--rows", "small", "logged"]
    step += ["--rounds", 2, "--batches", 10] if simulated else ["transformer", "--rounds", 5]
    ranks = 2 if simulated else min(2, torch.cuda.device_count())
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    rows = ["ddp", "ddp-tokens", "fsdp"]
    rows += ["deepspeed-2"] if importlib.util.find_spec("deepspeed") and not simulated else []
    strategies = ["benchmarks/ddp_step.py", "--device", device, "--rows", *rows]
    strategies += ["--rounds", 2, "--repeats", 1] if simulated else ["--rounds", 13, "--repeats", 3]
    strategies += ["--batch-size", 8] * simulated
    batching = ["benchmarks/batching.py", "--device", device, "--rows"]
    prefixes = ["benchmarks/prefixes.py", "--device", device, "--engines", "trainbus"]
    if simulated:
        batching += ["synthetic-tiny", "--turns", 2, "--engines", "trainbus", "regroup"]
        prefixes += ["--model", "tiny", "--turns", 1, "--rows", "tiny"]
    else:
        batching += ["synthetic", "--turns", 20, "--batch-size", 128, "--bf16"]
        prefixes += ["trl-4", "trl-8", "trl-padding-free-4", "trl-rebalance-8", "--turns", 4]
        prefixes += ["--model", "random", "--times", 4, "--bf16"]
        prefixes += ["--rows", "few-shot", "grpo", "dpo", "system", "chat", "dense"]
    return [
        (f"Waits for the device, by {counter}", 1, [*on_device, *printing, waits]),
        *[("The CUDA tests", 3, [*PYTEST, *workers, "-m", "cuda", *marked])] * (not simulated),
        ("Against the CPU's results", 2, [*on_device, *workers, *others]),
        ("SharePrefixes beside the plain loop and the peers", 4, [*launcher, *prefixes]),
        ("Regroup beside the plain loop and the peers", 1, [*launcher, *batching]),
        ("A step beside the plain loop and the peers", 2, [*launcher, *step]),
        ("A step of each strategy", 2, [*torchrun, *launcher, *strategies]),
    ]


def search_path(scratch):
    """Return where Python finds this tree's code, whether or not trainbus is installed."""
    members = [ROOT / "core", *sorted(ROOT.glob("plugins/*/"))]
    folders = [ROOT / "tests", *(member / "src" for member in members)]
    if not importlib.metadata.entry_points(group="trainbus.plugins"):
        for member in members:  # Plugins are found by their entry points, so write those.
            project = tomllib.loads((member / "pyproject.toml").read_text("utf-8"))["project"]
            name = project["name"]
            (folder := scratch / f"{name.replace('-', '_')}-0.dist-info").mkdir()
            version = project.get("version", "0")
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            lines = []
            for group, entries in project.get("entry-points", {}).items():
                lines += [f"[{group}]", *(f"{key} = {value}" for key, value in entries.items())]
            (folder / "entry_points.txt").write_text("\n".join(lines))
        folders.append(scratch)
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def run(arguments, seconds, env):
    """Return the outcome and the output. A stage that runs out of time is ended with its ranks."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT, env=env, stdout=output, stderr=subprocess.STDOUT, start_new_session=True,
        )  # fmt: skip
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):  # torchrun passes the first one on.
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(5)
        output.seek(0)
        return outcome, output.read().strip()


def heading(device):
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    if device == "sim":
        return (
            f"# trainbus on the simulated device\n\n{versions}. This is not a GPU run: the CUDA "
            "tests were left out, and the times say nothing about any GPU."
        )
    card = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"# trainbus on {card}\n\n{versions}, CUDA {torch.version.cuda}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--stages", type=int, nargs="+", help="run only these, counting from 1")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try this command without one, pass `--device sim`.")
    deadline, waiting = time.monotonic() + TIME_LIMIT, stages(options.device)
    waiting = [waiting[number - 1] for number in options.stages] if options.stages else waiting
    sections, outcomes = [heading(options.device)], []
    options.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"PYTHONPATH": search_path(Path(scratch)), "HF_HUB_OFFLINE": "1"}
        env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        env |= {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        for at, (title, _, arguments) in enumerate(waiting):
            # A stage may overrun, as long as the later ones keep half of their shares.
            later = sum(stage[1] for stage in waiting[at + 1 :]) / sum(s[1] for s in waiting)
            began = time.monotonic()
            outcome, output = run(arguments, deadline - began - TIME_LIMIT * later / 2, env)
            outcomes.append(outcome)
            print(line := f"{title}: {outcome} in {time.monotonic() - began:.0f} s", flush=True)
            sections.append(f"## {line}\n\n```text\n{output}\n```")
            options.report.write_text("\n\n".join(sections) + "\n", "utf-8")
    print(f"The report is in {options.report}.")
    return any(outcome != "passed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
