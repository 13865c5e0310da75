"""Keeping loader workers from ruining a save when a signal reaches every process of the job.

The workers that a fit starts ignore the signals. Others cannot be reached, and die. torch would
then raise an error wherever the main process happens to be, even inside an update.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

import trainbus as tb


@contextlib.contextmanager
def shielded(trainer: tb.Trainer, numbers: Sequence[int]) -> Iterator[None]:
    """Have new workers ignore the signals until the block ends."""
    given = [each for stage in trainer.loaders.values() for each in stage.values()]
    with contextlib.ExitStack() as stack:
        for loader in {id(each): each for each in _data_loaders_in(given)}.values():
            if loader.num_workers:
                fitting, own = _fitting_flag(os.getpid()), loader.worker_init_fn
                stack.callback(setattr, loader, "worker_init_fn", own)
                stack.callback(setattr, fitting, "value", fitting.value)
                loader.worker_init_fn = _StartWorker(own, fitting, numbers)
                fitting.value = True
        yield


def _data_loaders_in(loaders: Iterable[object]) -> Iterator[DataLoader[Any]]:
    for loader in loaders:
        if isinstance(loader, DataLoader):
            yield loader
        elif isinstance(inner := getattr(loader, "loaders", None), Mapping):  # It is like a `Mix`.
            yield from _data_loaders_in(inner.values())


@contextlib.contextmanager
def deaths_deferred(trainer: tb.Trainer) -> Iterator[None]:
    """Turn a worker's death into an interruption. Call it from the main thread."""
    if not hasattr(signal, "SIGCHLD"):
        yield
        return
    _set_SIGCHLD_handler()  # torch does this once, and would later put its handler before ours.
    before = signal.getsignal(signal.SIGCHLD)

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            if callable(before):
                before(number, frame)
        except RuntimeError as error:
            if not trainer.interrupted:  # Otherwise the signal that stops the run has ended it.
                trainer.interrupt(error)
            # A loader that is waiting for that worker must be woken.
            if any(f.f_code.co_name == "_try_get_data" for f, _ in traceback.walk_stack(frame)):
                raise

    signal.signal(signal.SIGCHLD, handle)
    try:
        yield
    finally:
        if trainer.interrupted and callable(before):  # Its signal may yet end some workers.
            before = before if isinstance(before, _Expecting) else _Expecting(before)
            before.expect_deaths()
        signal.signal(signal.SIGCHLD, before or signal.SIG_DFL)


class _Expecting:
    """torch's handler of SIGCHLD, but silent about the workers of the last interrupted fit."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler, self._pids = handler, list[int]()

    def expect_deaths(self) -> None:
        children = vars(multiprocessing.process)["_children"]  # `active_children` would poll them.
        self._pids = [child.pid for child in list(children)]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handler(number, frame)
        except RuntimeError as error:
            if not any(f"(pid {pid})" in str(error) for pid in self._pids):
                raise


@functools.cache
def _fitting_flag(_pid: int) -> Any:
    """Return a flag that this process shares with its workers, also across fits."""
    return multiprocessing.RawValue("b")


class _StartWorker:
    """A `worker_init_fn` that sets the signals' handlers, and then calls the loader's own."""

    def __init__(self, own: Callable[[int], None] | None, fitting: Any, numbers: Sequence[int]):
        self._own, self._fitting, self._numbers = own, fitting, tuple(numbers)

    def __call__(self, worker: int) -> None:
        for number in self._numbers:
            signal.signal(number, self._handle)
        if self._own is not None:
            self._own(worker)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        # When Python exits, it ends its workers with SIGTERM, and waits for them.
        if number == signal.SIGTERM and not self._fitting.value:
            os._exit(0)
