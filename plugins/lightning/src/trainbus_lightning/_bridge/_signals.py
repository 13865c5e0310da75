"""SIGTERM ends a run between batches, so that `on_exception` can still save a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Listener:
    received = armed = False

    @contextlib.contextmanager
    def listening(self, number: int | None) -> Iterator[None]:
        """Record the signal during the block, unless the script has a handler of its own."""
        main = threading.current_thread() is threading.main_thread()
        if number is None or not main or signal.getsignal(number) != signal.SIG_DFL:
            yield
            return
        self.received, self.armed = False, True
        signal.signal(number, self._record)
        try:
            yield
        finally:
            self.armed = False
            if signal.getsignal(number) == self._record:
                signal.signal(number, signal.SIG_DFL)

    def _record(self, *_: object) -> None:
        self.received = True


class SigtermHandler(Listener):
    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self.received = False
        with self.listening(signal.SIGTERM):
            yield
        self.check()

    def check(self) -> None:
        if self.received:
            raise SystemExit(128 + signal.SIGTERM)
