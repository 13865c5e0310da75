"""Turning a signal into a stop between windows."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import trainbus as tb
from trainbus_checkpoint import _workers

_NAMES = ("SIGTERM", "SIGUSR1", "SIGINT")


class Interrupted(KeyboardInterrupt, SystemExit):
    """It can be caught like Ctrl-C. If nothing catches it, the process exits with its status."""


def exit_error(number: int) -> SystemExit:
    error = Interrupted(128 + number) if number == signal.SIGINT else SystemExit(128 + number)
    error.code = 128 + number
    return error


class Signals:
    """Remembers the first signal."""

    def __init__(self) -> None:
        self.received = 0

    @contextlib.contextmanager
    def handled(self, trainer: tb.Trainer) -> Iterator[None]:
        """Interrupt the trainer on a signal. Only the main thread can have handlers."""
        owner = os.getpid()

        def handle(number: int, _frame: FrameType | None) -> None:
            if os.getpid() != owner:
                return  # This is a forked loader worker, which must keep serving until the save.
            if self.received and number == signal.SIGINT:
                raise KeyboardInterrupt
            if not self.received:
                self.received = number
                trainer.interrupt()
                text = f"\n{signal.Signals(number).name}: saving after this step. "
                with contextlib.suppress(OSError):  # `print` is not safe in a handler.
                    os.write(2, f"{text}To stop at once, press Ctrl-C now.\n".encode())

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                numbers = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
                for number in numbers:
                    # A handler that was installed outside Python could not be put back.
                    if (before := signal.getsignal(number)) is not None:
                        stack.callback(signal.signal, number, before)
                        signal.signal(number, handle)
                stack.enter_context(_workers.shielded(trainer, numbers))
                stack.enter_context(_workers.deaths_deferred(trainer))
                if "TORCHELASTIC_RUN_ID" in os.environ and hasattr(signal, "SIGUSR1"):
                    stack.enter_context(_watching_parent(lambda: handle(signal.SIGUSR1, None)))
            yield


@contextlib.contextmanager
def _watching_parent(when_gone: Callable[[], None]) -> Iterator[None]:
    """torchrun passes SIGTERM on to its ranks, but by default it dies of SIGUSR1."""
    over, parent = threading.Event(), os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            if over.wait(0.2):
                return
        when_gone()

    threading.Thread(target=watch, name="trainbus-launcher", daemon=True).start()
    try:
        yield
    finally:
        over.set()
