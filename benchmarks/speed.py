"""A step's time under trainbus and its peers, as ratios to a plain loop within one run.

The engines take turns with the plain loop on one thread, and each must train to its weights.
"""

import argparse
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping

import attrs
import torch

import engines
from engines import Engine
from workloads import SMALL, TRANSFORMER, WIDE, Work, statistics_of

PEERS: Mapping[str, Engine] = {
    "trainbus": engines.trainbus,
    "Lightning": engines.lightning,
    "Accelerate": engines.under_accelerate,
    "Ignite": engines.under_ignite,
}
TUNED: Mapping[str, Engine] = {
    "FusedOptimizer": functools.partial(engines.trainbus, extra=["fused-optimizer"]),
    "fused by hand": functools.partial(engines.plain, fused=True),
    "FusedOptimizer and Compile": functools.partial(
        engines.trainbus, extra=["fused-optimizer", "compile"]
    ),
    "both by hand": functools.partial(engines.plain, fused=True, compiled=True),
}
TWINS = {
    "FusedOptimizer": "fused by hand",
    "fused by hand": "fused by hand",
    "FusedOptimizer and Compile": "both by hand",
    "both by hand": "both by hand",
}
TRACKED = functools.partial(engines.trainbus, tracked=True)
FULL = attrs.evolve(
    TRANSFORMER, logged=lambda _, loss: [loss] * 10, accumulate=4, clip=1.0, csv=True
)
ROWS: Mapping[str, tuple[Work, Mapping[str, Engine]]] = {
    "small": (SMALL, {**PEERS, "plain, with our shortcuts": engines.plain_without_labels}),
    "logged": (attrs.evolve(SMALL, logged=statistics_of), PEERS),
    "logged-loss": (attrs.evolve(SMALL, logged=lambda _, loss: [loss] * 10), PEERS),
    "listeners": (
        attrs.evolve(SMALL, listeners=10),
        {k: v for k, v in PEERS.items() if k != "Accelerate"},
    ),
    "transformer": (FULL, PEERS),
    # This run is long enough for MLflow's process to start, and to be sent points meanwhile.
    "tracked": (attrs.evolve(FULL, batches=800), {"with the record and MLflow": TRACKED}),
    "tuned-mlp": (WIDE, TUNED),
    "tuned-transformer": (TRANSFORMER, TUNED),
}
# By peer: its package, and whether it runs on any device that torch has.
PACKAGES = {
    "Lightning": ("lightning", False),
    "Accelerate": ("accelerate", False),
    "Ignite": ("ignite", True),
}
STARTS = {
    "trainbus": "import trainbus; trainbus.Trainer()",
    "Lightning": "import lightning.pytorch as pl; pl.Trainer()",
    "Accelerate": "import accelerate; accelerate.Accelerator()",
    "Ignite": "import ignite.engine as e; e.Engine(lambda engine, batch: None)",
}


def run(engine: Engine, work: Work) -> tuple[float, torch.Tensor]:
    net, data = work.network(), work.data()
    engine(work, net, data)
    return data.seconds_a_batch, torch.nn.utils.parameters_to_vector(
        net.parameters()
    ).detach().cpu()


def takes_part(label: str, options: argparse.Namespace) -> bool:
    if options.engines and label not in options.engines:
        return False
    package, any_device = PACKAGES.get(label, ("trainbus", True))
    if importlib.util.find_spec(package) is None:
        print(f"{label} is left out, because it is not installed.")
    elif not any_device and options.device not in ("cpu", "cuda", "mps"):
        print(f"{label} is left out, because it does not know this device.")
    else:
        return True
    return False


def compare(name: str, options: argparse.Namespace) -> None:
    work, contenders = ROWS[name]
    work = attrs.evolve(work, device=options.device, batches=options.batches or work.batches)
    ratios: dict[str, list[float]] = {k: [] for k in contenders if takes_part(k, options)}
    tolerance = 0 if work.device == "cpu" else 1e-3  # A GPU's kernels may add in any order.
    (before, expected), steps = run(engines.plain, work), []
    # Other kernels round differently, so there the same kernels by hand give the right weights.
    by_hand = {label: run(TUNED[twin], work)[1] for label, twin in TWINS.items() if label in ratios}
    for _ in range(options.rounds):
        torch.compiler.reset()
        for label, found in ratios.items():
            (taken, weights), (after, _) = run(contenders[label], work), run(engines.plain, work)
            if not torch.allclose(weights, by_hand.get(label, expected), rtol=0, atol=tolerance):
                raise SystemExit(f"In the row {name!r}, {label} trained to other weights.")
            found.append(2 * taken / (before + after))
            steps.append(before := after)
    print(f"{name}: the plain loop takes {statistics.median(steps) * 1e6:,.0f} us a batch")
    for label, found in ratios.items():
        report(label, found)


def start_up(rounds: int) -> None:
    seconds: dict[str, list[float]] = {label: [] for label in STARTS}
    for _ in range(rounds):
        for label, code in STARTS.items():
            script = f"import torch, time; t = time.time(); {code}; print(time.time() - t)"
            done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
            seconds[label].append(float(done.stdout.split()[-1]))
    print("start-up: seconds to import and build a trainer, after torch")
    for label, found in seconds.items():
        report(label, found)


def report(label: str, found: list[float]) -> None:
    low, middle, high = statistics.quantiles(found, n=4, method="inclusive")
    print(f"  {label:<28}{middle:.2f} ({low:.2f} to {high:.2f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=[*ROWS, "start-up"], default=[*ROWS, "start-up"]
    )
    parser.add_argument("--engines", nargs="+", help="leave the others out")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--batches", type=int, help="in a round, in place of the row's own number")
    parser.add_argument("--device", default="cpu", help='a type of device, such as "cuda"')
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for name in options.rows:
        if name == "start-up":
            start_up(max(2, options.rounds // 5))
        else:
            compare(name, options)


if __name__ == "__main__":
    main()
