"""Each feature's time at a usual size, and at ten and a hundred times that.

A figure is the ratio to the same work written by hand. The two take turns, and each one's best CPU
time counts.
"""

import argparse
import contextlib
import gc
import tempfile
import time
import warnings
from pathlib import Path

import torch

import scale_files
import scale_training
from engines import Terminal

CASES = scale_training.CASES | scale_files.CASES


def best_times(name: str, size: int, seconds: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(Terminal()):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        pair, found = CASES[name][0](size, Path(folder)), ([], [])
        while len(found[0]) < 2 or (sum(map(sum, found)) < seconds and len(found[0]) < 50):
            for work, times in zip(pair, found, strict=True):
                gc.collect()
                began = time.process_time()
                work()
                times.append(time.process_time() - began)
    return [min(times) for times in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--factors", nargs="+", type=int, default=[1, 10, 100])
    parser.add_argument("--seconds", type=float, default=1, help="the least time for each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.rows:
        _, usual, unit = CASES[name]
        cells = []
        for factor in options.factors:
            ours, by_hand = best_times(name, usual * factor, options.seconds)
            cells.append(f"{ours / by_hand:.2f} of {by_hand * 1e3:,.0f} ms")
        print(f"| `{name}` | {usual:,} {unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
