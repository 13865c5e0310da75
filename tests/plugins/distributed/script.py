"""The checkpoint tests' training under DDP, as a user's script.

Usage: script.py FOLDER JSON. Each rank leaves its process id and its outcome in the folder.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from plugins.checkpoint.job import build
from trainbus_distributed import DDP


def main(folder, ddp, fault=None, rank=1, epochs=3, pause=0, metric=True, linger=False):
    trainer, fit = build(folder / "run", plugins=[DDP(**ddp)], epochs=epochs, metric=metric)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    trainer.on("setup")(lambda: (folder / f"pid-{os.getpid()}").write_text(restarts) and None)
    trainer.on("teardown")(lambda error: time.sleep(100) if error and linger else None)
    trainer.on("step_end")(lambda: time.sleep(pause))

    @trainer.on("batch_start")
    def misbehave():
        once = folder / "faulted"
        if fault and trainer.rank == rank and trainer.progress.step == 2 and not once.exists():
            once.touch()
            if fault == "raise":
                raise KeyError("the first fault")
            if fault == "stall":
                time.sleep(200)
            if fault == "exit":
                sys.exit(0)
            os.kill(os.getpid(), getattr(signal, fault))

    outcome = fit()
    (folder / f"outcome-{trainer.rank}").write_text(json.dumps(outcome))
    if ddp.get("processes"):
        # A second trainer in the same job.
        again, fit = build(None, plugins=[DDP(**ddp)], epochs=epochs, metric=metric)
        outcome = fit()
        (folder / f"again-{again.rank}").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
