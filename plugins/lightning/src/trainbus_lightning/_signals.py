"""SIGTERM ends a run between batches, so that `on_exception` can still save a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Termination:
    def __init__(self) -> None:
        self.received = False

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """Note the signal in the block, unless it has a handler already."""
        main = threading.current_thread() is threading.main_thread()
        if not main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            yield
            return
        self.received = False
        signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._note:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.check()

    def check(self) -> None:
        if self.received:
            raise SystemExit(128 + signal.SIGTERM)

    def _note(self, *_: object) -> None:
        self.received = True
