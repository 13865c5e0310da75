"""Turning a signal into a stop between windows."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_NAMES = ("SIGTERM", "SIGUSR1", "SIGINT")


class Interrupted(KeyboardInterrupt, SystemExit):
    """Caught as Ctrl-C is, and if it is not, ends the process with its status."""


def leave(number: int) -> SystemExit:
    error = Interrupted(128 + number) if number == signal.SIGINT else SystemExit(128 + number)
    error.code = 128 + number
    return error


class Signals:
    """Remembers the first signal."""

    def __init__(self) -> None:
        self.received = 0

    @contextlib.contextmanager
    def handled(self, stop: Callable[[], None]) -> Iterator[None]:
        """Call `stop` on a signal. Only the main thread can have handlers."""
        owner = os.getpid()

        def handle(number: int, _frame: FrameType | None) -> None:
            if os.getpid() != owner:
                return  # a forked loader worker, which has to outlive the window
            if self.received and number == signal.SIGINT:
                raise KeyboardInterrupt
            if not self.received:
                self.received = number
                stop()
                name = signal.Signals(number).name
                with contextlib.suppress(OSError):  # `print` is not safe in a handler
                    os.write(
                        2, f"\n{name}: saving after this step. Ctrl-C stops at once.\n".encode()
                    )

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                    if (before := signal.getsignal(number)) is not None:  # else it is not Python's
                        stack.callback(signal.signal, number, before)
                        signal.signal(number, handle)
            yield
