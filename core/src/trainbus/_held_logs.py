"""`log` calls that wait until a compiled step is over."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

if TYPE_CHECKING:
    from trainbus._trainer import Trainer


_LATEST = "_forward_cache"  # where a torchmetrics object keeps the value of its last call


def drop(*_call: object) -> None:
    """Take the place of `log_value` where a value counts for nothing."""


class HeldLogs:
    """The list is empty whenever a step begins, so its length never makes torch compile again."""

    def __init__(self, trainer: "Trainer") -> None:
        self.depth = 0
        self._trainer = trainer
        self._calls: list[tuple[Any, ...]] = []

    def hold(self, name: str, value: Any, *options: Any) -> None:
        latest = [(metric, getattr(metric, _LATEST)) for metric in _metrics_in(value)]
        self._calls.append((latest, name, _copied(value), *options[:-1]))

    def __enter__(self) -> None:
        self.depth += 1
        self._trainer._route_logs()

    def __exit__(self, *_error: object) -> None:
        self.depth -= 1
        self._trainer._route_logs()
        if not self.depth:
            calls, self._calls = self._calls, []
            for latest, *call in calls:
                for metric, value in latest:  # it may have been called again since
                    setattr(metric, _LATEST, value)
                self._trainer._log(*call, self._trainer)


def _metrics_in(value: Any) -> list[Any]:
    if isinstance(value, (Mapping, nn.ModuleDict)):
        return [metric for item in value.values() for metric in _metrics_in(item)]
    return [value] if isinstance(value, nn.Module) and hasattr(value, _LATEST) else []


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else value
