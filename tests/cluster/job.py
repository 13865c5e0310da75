"""A job that has a signal sent to its whole group, or to its launcher, in its second window.

Usage: job.py FOLDER WORKERS SIGNAL TARGET. It prints the outcome if it finishes.
"""

import json
import os
import signal
import subprocess
import sys
import time

from torch.utils.data import DataLoader

from plugins.checkpoint.job import build
from support import dataset
from trainbus_distributed import DDP


def main(folder, workers, name="", target="group"):
    def data():
        early = workers == "early"
        method = "fork" if early else workers
        options = {"multiprocessing_context": method, "persistent_workers": early}
        loader = DataLoader(dataset(64), 2, shuffle=True, num_workers=1, **options)
        if early:
            next(iter(loader))
        return loader

    ranks = [DDP(shard=False, timeout=60)] if "RANK" in os.environ else []
    trainer, fit = build(folder, data, 2, ranks, metric=False, every_steps=100)

    @trainer.on("before_backward")
    def send():
        if name and trainer.progress.batches.ready == 3 and trainer.rank == 0:
            whom = os.getppid() if target == "launcher" else -os.getpid()
            # torch's workers treat a signal from their own parent as a request to leave.
            kill = f"import os; os.kill({whom}, {getattr(signal, name).value})"
            subprocess.run([sys.executable, "-S", "-c", kill], start_new_session=True, check=True)
            time.sleep(1)

    outcome = fit()
    if trainer.rank == 0:
        print(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
