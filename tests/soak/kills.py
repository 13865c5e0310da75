"""Kill real training processes at random moments, and check that nothing is lost or changed.

Each child is forked from this process, to spare it the import of torch.
"""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from plugins.checkpoint.job import Augmented, Model, build
from trainbus_checkpoint import load_weights
from trainbus_report import CSVLog
from trainbus_report._reading import read_curves

EPOCHS = 25


def train(folder, attempt, workers, background, pipe):
    os.setpgid(0, 0)
    warnings.simplefilter("error", UserWarning)

    def data():
        return DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=workers)

    # Only a run that starts afresh may depend on its seed.
    seed = attempt if any(folder.glob("*.ckpt")) else 0
    _, fit = build(folder, data, EPOCHS, [CSVLog(folder)], seed, background=background)
    pipe.send(fit())


def newest(folder):
    for path in folder.glob("*.ckpt"):
        load_weights(Model(), path)  # raises unless it is whole
    return max((int(path.stem[5:]) for path in folder.glob("*.ckpt")), default=0)


def run(folder, workers, background, chance):
    """Return the outcome, the kills, and how many of them fell inside a write."""
    fork, kills, torn, step = multiprocessing.get_context("fork"), 0, 0, 0
    while True:
        ours, theirs = fork.Pipe()
        child = fork.Process(target=train, args=(folder, kills, workers, background, theirs))
        child.start()
        child.join(chance.uniform(0.02, 0.6) if chance else None)
        if child.exitcode is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.join()
        if child.exitcode == 0:
            curves = read_curves(folder)
            del curves["steps_per_second"]
            return (ours.recv(), curves), kills, torn
        assert child.exitcode == -signal.SIGKILL, f"a child failed with {child.exitcode}"
        kills, torn = kills + 1, torn + any(folder.glob(".*.partial"))
        step, before = newest(folder), step
        assert step >= before, f"step {before} was lost"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["TRAINBUS_DISABLE"] = "progress"
    torch.set_num_threads(1)
    build(None, epochs=1)[1]()  # import everything once
    chance, began, kills, torn, runs = random.Random(options.seed), time.monotonic(), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        expected = [run(Path(scratch, f"whole-{n}"), n, False, None)[0] for n in (0, 1)]
        while kills < options.kills:
            workers, background = runs % 2, runs % 4 > 1
            outcome, more, in_write = run(Path(scratch, str(runs)), workers, background, chance)
            assert outcome == expected[workers], f"run {runs} differs"
            kills, torn, runs = kills + more, torn + in_write, runs + 1
    print(
        f"{kills} kills, {torn} of them inside a write, over {runs} runs in "
        f"{time.monotonic() - began:.0f} s: no checkpoint lost, no weight or log row different"
    )


if __name__ == "__main__":
    main()
