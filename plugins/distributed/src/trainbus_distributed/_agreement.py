"""One run's conversation between the ranks, with requests to stop folded in."""

from typing import Any

from trainbus_distributed._channel import Channel, out_of_step

_STOP = "a stop"


class Agreement:
    """Stopping costs no message of its own until some rank asks for it.

    A rank that wants to stop says so at once, in place of its next message. If all do, they stop
    there. Otherwise the others send theirs again, and everyone stops at the next opportunity.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._stop_next = False

    def gather(self, purpose: str, value: Any = None) -> list[Any]:
        messages = self.channel.exchange(purpose, value)
        if any(said == _STOP for said, _ in messages):
            self._stop_next = True
            messages = self.channel.exchange(purpose, value)
        if any(said != purpose for said, _ in messages):
            raise out_of_step(messages)
        return [value for _, value in messages]

    def should_stop(self, requested: bool) -> bool:
        if self._stop_next or not requested:
            return self._stop_next
        self._stop_next = True
        return all(said == _STOP for said, _ in self.channel.exchange(_STOP, None))
