"""The `profile` plugin."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, ClassVar

import attrs
import torch

import trainbus as tb
from trainbus import inspection, options
from trainbus_speed._clock import Clock, Key

_WARM_UP_WINDOWS = 3
_LEAST_SHARE = 0.001


def _file(given: str | os.PathLike[str] | None) -> Path | None:
    if given is not None and not options.path().accepts(given):
        raise tb.ConfigurationError(f'Profile(trace={given!r}): give a file, as in "trace.json".')
    return None if given is None else Path(given).expanduser().absolute()


@attrs.define(eq=False, kw_only=True)
class Profile:
    """Times every hook of every plugin, and prints a table on rank 0 when the run ends.

    On an accelerator it waits for the device around each call, which slows the run.

    Args:
        trace: A file for a `torch.profiler` trace, in which each call has a label.
        trace_steps: How many windows the trace covers, after three to warm up.
    """

    name: ClassVar[str] = "profile"
    traits = tb.Traits(skips_alike=True)

    trace: Path | None = attrs.field(default=None, converter=_file)
    trace_steps: int = attrs.field(default=5, validator=options.count(least=1))

    _clock: Clock = attrs.field(factory=Clock, init=False, repr=False)
    _profiler: torch.profiler.profile | None = attrs.field(default=None, init=False, repr=False)
    _windows: int = attrs.field(default=0, init=False, repr=False)

    @property
    def seconds(self) -> dict[tuple[str, str], float]:
        """The latest run's time by plugin and hook, most first. Nested calls are not included."""
        return dict(sorted(self._clock.seconds.items(), key=lambda item: -item[1]))

    def table(self) -> str:
        """Return the latest run's times as text: by plugin, and under each by hook."""
        seconds, calls = self.seconds, self._clock.calls
        total = sum(seconds.values()) or 1.0
        plugins: dict[str, float] = {}
        for (plugin, _), taken in seconds.items():
            plugins[plugin] = plugins.get(plugin, 0.0) + taken
        rows = [("plugin, hook", "share", "seconds", "calls", "us a call")]
        for plugin, whole in sorted(plugins.items(), key=lambda item: -item[1]):
            label = inspection.printable(plugin)
            rows.append((label, f"{whole / total:.1%}", f"{whole:.3f}", "", ""))
            for (owner, hook), taken in seconds.items():
                if owner == plugin and taken >= _LEAST_SHARE * total:
                    count = calls.get((owner, hook))
                    each = (f"{count:,}", f"{taken / count * 1e6:,.1f}") if count else ("", "")
                    rows.append((f"  {hook}", f"{taken / total:.1%}", f"{taken:.3f}", *each))
        width = max(len(row[0]) for row in rows)
        lines = (f"{first:<{width}}" + "".join(f"{c:>12}" for c in rest) for first, *rest in rows)
        return "\n".join(line.rstrip() for line in lines)

    def fork(self) -> None:
        """Take no part in a trial run, whose time counts towards the hook that starts it."""

    def wrap_call(
        self, trainer: tb.Trainer, function: Callable[..., Any], hook: str, plugin: str, role: str
    ) -> Callable[..., Any] | None:
        if plugin == self.name or hook in ("join_ranks", "teardown"):
            return None
        return functools.partial(
            self._wrapper if role == "wrapper" else self._call, trainer, (plugin, hook), function
        )

    def join_ranks(self, trainer: tb.Trainer) -> None:
        """Start the clock. This is a run's first hook, and the device is known by now."""
        device = trainer.device
        wait = None if device.type == "cpu" else torch.get_device_module(device).synchronize
        if wait is not None and device.index:  # It need not be the current device.
            wait = functools.partial(wait, device)
        self._clock, self._windows = Clock(wait), 0
        if self.trace is not None and trainer.rank == 0 and trainer.stage == "train":
            if self.trace.exists():
                raise tb.ConfigurationError(
                    f"{self.trace} exists. Remove it, or name another file."
                )
            self.trace.parent.mkdir(parents=True, exist_ok=True)

    def step_end(self, trainer: tb.Trainer) -> None:
        self._windows += 1
        if self._windows == _WARM_UP_WINDOWS and self.trace is not None and trainer.rank == 0:
            with self._timed((self.name, "starting the trace"), evaluating=False):
                self._profiler = torch.profiler.profile(acc_events=True)
                self._profiler.start()
        elif self._windows == _WARM_UP_WINDOWS + self.trace_steps:
            self._end_trace()

    @tb.hookimpl(wrapper=True)
    def teardown(self, trainer: tb.Trainer) -> Generator[None, Any, Any]:
        result = yield  # The progress bar closes first, so that the table follows it.
        self._end_trace()
        if trainer.rank == 0:
            print(self.table(), file=sys.stderr)
            if self.trace is not None and 0 < self._windows <= _WARM_UP_WINDOWS:
                print("The fit was too short for a trace: it warms up first.", file=sys.stderr)
        return result

    def _end_trace(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            with self._timed((self.name, "writing the trace"), evaluating=False):
                profiler.stop()
                if self._windows > _WARM_UP_WINDOWS:
                    profiler.export_chrome_trace(str(self.trace))

    def _call(
        self, trainer: tb.Trainer, key: Key, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        clock = self._clock
        clock.enter(key, evaluating=trainer.stage != "train")
        try:
            if self._profiler is None:
                return function(*arguments)
            with torch.profiler.record_function(": ".join(key)):
                return function(*arguments)
        finally:
            clock.leave()

    def _wrapper(
        self, trainer: tb.Trainer, key: Key, function: Callable[..., Any], *arguments: Any
    ) -> Generator[None, Any, Any]:
        """Time a wrapper's two halves, and not what runs between them."""
        inner, evaluating = function(*arguments), trainer.stage != "train"
        with self._timed(key, evaluating=evaluating):
            next(inner)
        try:
            resume = functools.partial(inner.send, (yield))
        except BaseException as error:
            resume = functools.partial(inner.throw, error)
        try:
            with self._timed(key, evaluating=False, counts=False):
                resume()
        except StopIteration as finished:
            return finished.value
        yield  # The wrapper yielded twice. Doing the same lets the bus report that.

    @contextlib.contextmanager
    def _timed(self, key: Key, *, evaluating: bool, counts: bool = True) -> Iterator[None]:
        clock = self._clock
        clock.enter(key, evaluating=evaluating, counts=counts)
        try:
            yield
        finally:
            clock.leave()
