"""Exchanging one run's messages between the ranks, including their requests to stop."""

import functools
from collections.abc import Callable
from typing import Any

from trainbus_distributed._channel import Channel, out_of_step_error

_STOP = "a stop"


class Messenger:
    """Stopping costs no message of its own until some rank asks for it.

    A rank that wants to stop says so at once, in place of its next message. If all do, they stop
    there. Otherwise the others send theirs again, and everyone stops at the next opportunity.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._stop_next = False
        self._pending: Callable[[], object] | None = None

    def gather(self, purpose: str, value: Any = None) -> list[Any]:
        return self.post(purpose, value)()

    def post(self, purpose: str, value: Any) -> Callable[[], list[Any]]:
        """Send a message without waiting, and return a function that gives every rank's value."""
        self.wait()
        collect = self.channel.post(purpose, value)

        @functools.cache
        def values() -> list[Any]:
            self._pending = None
            messages = collect()
            if any(said == _STOP for said, _ in messages):
                self._stop_next = True
                messages = self.channel.exchange(purpose, value)
            if any(said != purpose for said, _ in messages):
                raise out_of_step_error(messages)
            return [value for _, value in messages]

        self._pending = values
        return values

    def wait(self) -> None:
        """Wait for the message that is under way, if there is one."""
        if self._pending is not None:
            self._pending()

    def should_stop(self, requested: bool) -> bool:
        self.wait()
        if self._stop_next or not requested:
            return self._stop_next
        self._stop_next = True
        return all(said == _STOP for said, _ in self.channel.exchange(_STOP, None))
