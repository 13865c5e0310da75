"""Where a `log` call goes: to `log_value`, to a list for later, or nowhere."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from trainbus._bus.bus import Bus
from trainbus._state.run_state import RunState

_LATEST = "_forward_cache"  # A torchmetrics object keeps the value of its last call here.
_KEYWORDS = ("name", "value", "on_step", "on_epoch", "reduce_fx", "batch_size", "prog_bar")


class LogRouter:
    """Emits `log_value`. Inside `with router:` it holds the calls back until the block is left.

    `torch.compile` can trace a call that is held back. The list of such calls is empty whenever a
    step begins, so its length never makes torch compile again.
    """

    def __init__(self, state: RunState, bus: Bus) -> None:
        self.muted = False
        """Whether values are dropped, because the running evaluation counts for nothing."""
        self._deferred: list[tuple[Any, ...]] | None = None
        self._captured: list[dict[str, Any]] | None = None
        self._state = state
        self._hook, self._active = bus.hook, bus.active
        self._warned = False
        self._depth = 0
        self._held: list[tuple[Any, ...]] = []

    def log(
        self,
        name: str,
        value: Any,
        on_step: bool | None,
        on_epoch: bool | None,
        reduce_fx: str,
        batch_size: int | None,
        prog_bar: bool,
    ) -> None:
        source = self._state.current_hook
        if self._depth:
            options = on_step, on_epoch, reduce_fx, batch_size, prog_bar, source
            self._held.append(_frozen(name, value, *options))
        elif self._deferred is not None:
            self._emit(
                *_frozen(name, value, on_step, on_epoch, reduce_fx, batch_size, prog_bar, source)
            )
        elif not self._active.log_value:
            self._warn_of_loss(name)
        elif not self.muted:
            self._hook.log_value(
                name, value, on_step, on_epoch, reduce_fx, batch_size, prog_bar, source
            )

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_error: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        calls, self._held = self._held, []
        for latest, name, value, *options in calls:  # A CUDA graph's next run overwrites its own.
            kept = value if self._deferred is None else _copied(value)
            self._emit([(metric, _copied(last)) for metric, last in latest], name, kept, *options)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[list[Any]]:
        """Keep a try's calls in a list, and emit those that are still in it after the block."""
        calls: list[Any] = []
        self._deferred = calls
        try:
            yield calls
        finally:
            self._deferred = None
            for evaluating, *call in calls:
                if self._state.window is not None:  # A collector weighs a value by its batch.
                    self._state.window.evaluating = evaluating
                self._emit(*call)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[list[dict[str, Any]]]:
        """Keep the block's calls in a list, as keyword arguments, and emit none of them."""
        outer = self._deferred, self._captured
        calls: list[dict[str, Any]] = []
        self._deferred, self._captured = [], calls  # Any list sends `log` through `_emit`.
        try:
            yield calls
        finally:
            self._deferred, self._captured = outer

    def _emit(self, latest: list[tuple[Any, Any]], *arguments: Any) -> None:
        if self._captured is not None:
            self._captured.append(dict(zip(_KEYWORDS, arguments, strict=False)))
            return
        if not self._active.log_value:
            self._warn_of_loss(arguments[0])
        if self.muted:
            return
        if self._deferred is not None:
            window = self._state.window
            self._deferred.append((window.evaluating if window else 0, latest, *arguments))
            return
        for metric, value in latest:  # The metric may have been called again since.
            setattr(metric, _LATEST, value)
        self._hook.log_value(*arguments)

    def _warn_of_loss(self, name: str) -> None:
        if not (self._warned or self.muted or self._state.is_fork):
            self._warned = True
            warnings.warn(
                f"{name!r} was logged, but no plugin collects logged values, so they are dropped. "
                "Install and enable the `metrics` plugin.",
                stacklevel=4,
            )


def _frozen(name: str, value: Any, *options: Any) -> tuple[Any, ...]:
    """Return a call as `_emit` takes it, safe from later changes to the value."""
    latest = [(metric, getattr(metric, _LATEST)) for metric in _metrics_in(value)]
    return latest, name, _copied(value), *options


def _metrics_in(value: Any) -> list[Any]:
    if isinstance(value, (Mapping, nn.ModuleDict)):
        return [metric for item in value.values() for metric in _metrics_in(item)]
    return [value] if isinstance(value, nn.Module) and hasattr(value, _LATEST) else []


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else value
