"""Running several training loops in turns, so that a machine's changing speed touches all alike."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import torch


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j"]
    ]


_GLIBC = ctypes.CDLL("libc.so.6")
_GLIBC.mallinfo2.restype = _MallocInfo
_MOST_ARENAS = -8


class Turns:
    """One loop's clock. The loop runs in a thread, and calls `give_way` after each piece of work.

    On the CPU it counts the process's CPU time, and on an accelerator the time until it is idle.
    """

    def __init__(self, device: torch.device) -> None:
        self.seconds: list[float] = []
        self.peak_bytes = 0
        self.done = False
        self.error: BaseException | None = None
        self._device = device
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._began, self._held, self._others = 0.0, 0, 0

    def give_way(self, *_: object) -> None:
        self.seconds.append(self._now() - self._began)
        if self._device.type == "cuda" and len(self.seconds) > 1:
            self.peak_bytes = max(self.peak_bytes, torch.cuda.max_memory_allocated() - self._others)
        self._held = self._allocated() - self._others
        self._paused.release()
        self._wait()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        began = self._now()
        yield
        self._began += self._now() - began

    def begin_peak(self) -> None:
        """Count only what this loop allocates from now on."""
        self.peak_bytes, self._others = 0, self._allocated()

    def note_memory(self) -> None:
        """Count what this loop has allocated, and not freed, in its own turns."""
        if self._device.type == "cuda":
            return  # Its allocator keeps the peak.
        began = time.process_time()
        self.peak_bytes = max(self.peak_bytes, self._allocated() - self._others)
        self._began += time.process_time() - began if self._device.type == "cpu" else 0

    def take_turn(self) -> None:
        self._go.release()
        self._paused.acquire()

    def run(self, loop: Callable[["Turns"], None]) -> None:
        try:
            self._wait()
            loop(self)
        except BaseException as error:
            self.error = error
        self.done = True
        self._paused.release()

    def _wait(self) -> None:
        self._go.acquire()
        self._others = self._allocated() - self._held
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self._began = self._now()

    def _now(self) -> float:
        if self._device.type == "cpu":
            return time.process_time()
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter()

    def _allocated(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.memory_allocated()
        info = _GLIBC.mallinfo2()
        return int(info.mapped + info.used)


def in_turns(
    loops: Mapping[str, Callable[[Turns], None]], device: torch.device
) -> dict[str, Turns]:
    _GLIBC.mallopt(_MOST_ARENAS, 1)  # Each thread allocates as a script's main thread would.
    # cuDNN's attention plans anew for each shape. The batching plugins turn it off, so all do.
    torch.backends.cuda.enable_cudnn_sdp(False)
    clocks = {name: Turns(device) for name in loops}
    for name, loop in loops.items():
        threading.Thread(target=clocks[name].run, args=(loop,), daemon=True).start()
    while waiting := [clock for clock in clocks.values() if not clock.done]:
        for clock in waiting:
            clock.take_turn()
            if clock.error is not None:
                raise clock.error
    return clocks
