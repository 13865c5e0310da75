"""Exchanging one run's messages between the ranks, including their requests to stop."""

import functools
from collections.abc import Callable
from typing import Any

import trainbus as tb
from trainbus.engine import RankFailure
from trainbus_distributed._channel import Channel, Messages

_STOP, _FAILURE = "a stop", "a failure"

Place = tuple[int, ...]
"""The batch that a collective belongs to: a position in the window, or a loader and an index."""


class Messenger:
    """Stopping costs no message of its own until some rank asks for it.

    A rank that wants to stop says so at once, in place of its next message. If all do, they stop
    there. Otherwise the others send theirs again, and everyone stops at the next opportunity.

    A rank that has no batch is waiting for a later message when the others make a collective in
    their step. It then takes part with no value, and sends its own message again.
    """

    def __init__(self, channel: Channel, serve: Callable[[list[Any]], object]) -> None:
        """`serve` takes the ranks' values, and does this rank's part in the others' collective."""
        self.channel, self._serve = channel, serve
        self.latest: Place = ()
        """This is the last batch that this rank has begun, in this window or evaluation."""
        self.without_loss: set[Place] = set()
        self._stop_next = False
        self._pending: Callable[[], object] | None = None

    def gather(self, purpose: str, value: Any = None, place: Place | None = None) -> list[Any]:
        """Return every rank's value. It is None for a rank that has no batch at `place`."""
        self.wait()
        mine = value, place, True
        return self._values(purpose, mine, self.channel.exchange(purpose, mine))

    def post(self, purpose: str, value: Any) -> Callable[[], list[Any]]:
        """Send a message without waiting, and return a function that gives every rank's value."""
        self.wait()
        mine = value, None, False
        collect = self.channel.post(purpose, mine)

        @functools.cache
        def values() -> list[Any]:
            self._pending = None
            return self._values(purpose, mine, collect())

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
        messages = self.channel.exchange(_STOP, None)
        _raise_any_failure(messages)
        return all(said == _STOP for said, _ in messages)

    def report_failure(self, cause: str) -> None:
        """Send this in place of the next message. It raises `RankFailure` on the other ranks."""
        self.wait()
        self.channel.exchange(_FAILURE, cause)

    def _values(self, purpose: str, mine: tuple[Any, Any, bool], messages: Messages) -> list[Any]:
        own = mine[1], purpose
        while not all(said == purpose and sent[1] == mine[1] for said, sent in messages):
            _raise_any_failure(messages)
            if any(said == _STOP for said, _ in messages):
                self._stop_next = True
            else:
                call = self._call_to_serve(own, messages)
                values = [sent[0] if (sent[1], said) == call else None for said, sent in messages]
                if call == own:
                    return values
                self._serve(values)
            messages = self.channel.exchange(purpose, mine)
        return [sent[0] for _, sent in messages]

    def _call_to_serve(self, own: tuple[Any, str], messages: Messages) -> tuple[Place, str]:
        """Return the earliest of the batches' collectives, if the other ranks lack that batch."""
        calls = [(place, said) for said, (_, place, _) in messages if place is not None]
        if calls and all(waits for _, (_, _, waits) in messages):
            place, _ = call = min(calls)
            agrees = call == own or place > self.latest or place in self.without_loss
            if all(answer for _, answer in self.channel.exchange("who has a batch", agrees)):
                return call
        places = "; ".join(f"rank {at} waits for {said}" for at, (said, _) in enumerate(messages))
        raise tb.ConfigurationError(
            f"The ranks are out of step: {places}. Every rank that has a batch must make the same "
            "collective calls and, under manual optimization, the same `step` calls. Where "
            "parameters are sharded, they must also call the same modules in the same order."
        )


def _raise_any_failure(messages: Messages) -> None:
    for rank, (said, cause) in enumerate(messages):
        if said == _FAILURE:
            raise RankFailure(f"Rank {rank} failed with {cause}.")
