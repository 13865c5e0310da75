"""The collectives of the processes that train together."""

from typing import Any

from trainbus._errors import ConfigurationError


class RankFailure(RuntimeError):  # noqa: N818
    """Another rank has called `report_failure`. The message has its error."""


class RankGroup:
    """This class serves one process. A strategy's `rank_group` returns a subclass for several."""

    def barrier(self) -> None:
        """Wait for every rank."""

    def report_failure(self, error: BaseException) -> None:
        """Make the other ranks' next collective raise `RankFailure`."""

    def broadcast(self, value: Any, source: int) -> Any:
        """Return rank `source`'s value."""
        if source != 0:
            raise ConfigurationError(f"There is no rank {source}: this run has one process.")
        return value

    def all_gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order."""
        return [value]

    def reduce(self, value: Any, op: str) -> Any:  # noqa: ARG002
        """Return the "mean", "sum", "min" or "max" of a number or tensor over the ranks."""
        return value
