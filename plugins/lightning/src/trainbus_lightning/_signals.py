"""SIGTERM ends a run between batches, so that `on_exception` can still save a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class SigtermHandler:
    received = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Record SIGTERM during the block, unless the signal has a handler already."""
        main = threading.current_thread() is threading.main_thread()
        if not main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            yield
            return
        self.received = False
        signal.signal(signal.SIGTERM, self._record)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._record:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.check()

    def check(self) -> None:
        if self.received:
            raise SystemExit(128 + signal.SIGTERM)

    def _record(self, *_: object) -> None:
        self.received = True
