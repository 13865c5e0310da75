"""Calls a client's methods as the training process asks, with pickles on the standard streams."""

import importlib
import os
import pickle
import signal
import sys
from typing import Any


def main() -> None:
    # A scheduler signals every process of a job, and this one must outlast the final save.
    for name in ("SIGTERM", "SIGUSR1", "SIGINT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    # The clients print, and start processes, so the pipes move to descriptors of their own.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    run: Any = None
    try:
        while True:
            method, arguments = pickle.load(requests)
            try:
                if method == "open":
                    run = importlib.import_module(f"{sys.argv[1]}_run").Run(*arguments)
                    answer = True, run.address
                else:
                    answer = True, getattr(run, method)(*arguments)
            except Exception as error:
                answer = False, f"{type(error).__name__}: {error}"
            run = None if method == "close" else run
            pickle.dump(answer, answers)
            answers.flush()
    except (EOFError, OSError, pickle.UnpicklingError):  # The training process is gone.
        if run is not None:
            run.close("interrupted")


if __name__ == "__main__":
    main()
