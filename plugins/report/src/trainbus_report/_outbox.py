"""Handing a tracker's work to another process, so that training never waits for the service.

The client runs in a process, and not merely in a thread. There it cannot hold the interpreter's
lock, draw from the run's random streams or hang the exit, and it outlives a run that is killed.
"""

import collections
import contextlib
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

Point = tuple[int, float, dict[str, float]]
"""A step, the time, and the values."""

_SENDER = Path(__file__).with_name("_sender")
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 60.0
_PATIENCE_SECONDS, _UPLOAD_PATIENCE_SECONDS = 120.0, 3600.0
_BATCH_POINTS, _MOST_POINTS, _MOST_CALLS = 500, 100_000, 200


class _ClientError(Exception):
    """The client has raised, and this is its message."""


class Outbox:
    """Keeps what the service has not yet taken, and a thread that offers it again and again."""

    def __init__(self, package: str, opening: tuple[Any, ...]) -> None:
        self.address: str | None = None
        self.failure: str | None = None
        """The first thing that went wrong."""
        self._package, self._opening = package, opening
        self._process: subprocess.Popen[bytes] | None = None
        self._is_open = False
        self._lock = threading.Lock()
        self._sending: list[Point] = []
        self._points: collections.deque[Point] = collections.deque(maxlen=_MOST_POINTS)
        self._calls: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=_MOST_CALLS)
        self._added = 0  # Each call begins with this count of points, which go before it.
        self._status = "running"
        self._closing = threading.Event()
        self._deadline = float("inf")  # By then the running call should have been answered.
        self._thread = threading.Thread(target=self._work, name=f"trainbus-{package}", daemon=True)
        self._thread.start()

    def add_points(self, points: list[Point]) -> None:
        with self._lock:
            if len(self._points) + len(points) > _MOST_POINTS:
                self._fail(f"it is {_MOST_POINTS:,} rows behind, so the oldest are dropped")
            self._points.extend(points)
            self._added += len(points)

    def add_call(self, method: str, *arguments: Any) -> None:
        if len(self._calls) == _MOST_CALLS:
            self._fail(f"it is {_MOST_CALLS} images and texts behind, so the oldest are dropped")
        self._calls.append((self._added, method, *arguments))

    def unsent(self) -> list[Point]:
        with self._lock:
            return [*self._sending, *self._points]

    def close(self, status: str) -> None:
        """Send what is left, for as long as the service answers."""
        self._status = status
        self._closing.set()
        try:
            while self._thread.is_alive() and time.monotonic() < self._deadline:
                self._thread.join(0.05)
        finally:
            if self._thread.is_alive():
                self._fail("it gave no answer")
            self._end_process()

    def _work(self) -> None:
        pause = _PAUSE_SECONDS
        while True:
            last_try = self._closing.is_set()
            try:
                self._send_everything()
                pause = _PAUSE_SECONDS
                if last_try:
                    self._call("close", self._status)
            except _ClientError as error:
                self._fail(str(error))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                last_try = self._closing.is_set()
            if last_try:
                return
            self._closing.wait(pause)

    def _send_everything(self) -> None:
        if not self._is_open:
            self.address = self._call("open", *self._opening)
            self._is_open = True
        # What arrives meanwhile waits for the next round, or else the batches would be tiny.
        added, calls = self._added, len(self._calls)
        for _ in range(calls):
            self._send_points(self._calls[0][0])
            try:
                self._call(*self._calls.popleft()[1:])
            except _ClientError as error:  # One file that is refused must not hold up the rest.
                self._fail(str(error))
        self._send_points(added)

    def _send_points(self, until: int) -> None:
        """Send what is left of the first `until` points that were ever added."""
        while True:
            with self._lock:
                left = len(self._points) - (self._added - until)
                room = min(_BATCH_POINTS - len(self._sending), left)
                self._sending += [self._points.popleft() for _ in range(room)]
            if not self._sending:
                return
            self._call("log_points", self._sending)
            self._sending = []

    def _call(self, method: str, *arguments: Any) -> Any:
        uploads = method == "log_checkpoint" or (method == "close" and self._package == "wandb")
        patience = _UPLOAD_PATIENCE_SECONDS if uploads else _PATIENCE_SECONDS
        self._deadline = time.monotonic() + patience
        try:
            if self._process is None:
                self._process = subprocess.Popen(
                    [sys.executable, _SENDER, self._package],
                    stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )  # fmt: skip
            requests, answers = self._process.stdin, self._process.stdout
            assert requests is not None
            assert answers is not None
            pickle.dump((method, arguments), requests)
            requests.flush()
            succeeded, answer = pickle.load(answers)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            self._end_process()
            raise _ClientError(f"its process ended with {error!r}") from error
        finally:
            self._deadline = float("inf")
        if not succeeded:
            raise _ClientError(answer)
        return answer

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason

    def _end_process(self) -> None:
        process, self._process, self._is_open = self._process, None, False
        if process is not None:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass  # Leaving the block closes the pipes, and collects the process.
