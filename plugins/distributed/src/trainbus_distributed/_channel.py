"""Small messages between all ranks, on the CPU.

Each message says what it is for. Ranks that have fallen out of step therefore get an error that
says where each one is, and not a hang or another message's data.
"""

import contextlib
import datetime
import io
import pickle
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

_SLOT_BYTES, _HEADER_BYTES = 256, 8

Messages = list[tuple[str, Any]]


class Pickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, Tensor) and not (obj.is_cpu or obj.is_meta):
            return _to_own_device, (obj.detach().cpu(), obj.device.type)
        return NotImplemented


def _to_own_device(tensor: Tensor, device_type: str) -> Tensor:
    """A tensor arrives on the receiver's current device, and not on the sender's."""
    return tensor.to(device_type)


class Channel:
    """Uses a gloo group of its own, so that no message waits behind gradients or for a GPU."""

    store: ClassVar[Any] = None
    """This is the job's key-value store, if this package made it."""

    def __init__(self, seconds: float) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._seconds = seconds
        self.group = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=seconds))
        self._out, self._in = (bytearray(_SLOT_BYTES * self.size) for _ in range(2))
        self._sent = torch.frombuffer(self._out, dtype=torch.uint8)
        self._received = torch.frombuffer(self._in, dtype=torch.uint8)

    def close(self) -> None:
        with contextlib.suppress(ValueError, AssertionError):  # The group may be gone already.
            dist.destroy_process_group(self.group)
        self.group = None

    def exchange(self, purpose: str, value: Any) -> Messages:
        """Return every rank's purpose and value. Only large values take a second collective."""
        return self.post(purpose, value)()

    def post(self, purpose: str, value: Any) -> Callable[[], Messages]:
        """Begin an exchange, and return a function that ends it. Exchanges must not overlap."""
        buffer = io.BytesIO()
        Pickler(buffer).dump((purpose, value))
        payload = buffer.getvalue()
        start = len(payload).to_bytes(_HEADER_BYTES) + payload[: _SLOT_BYTES - _HEADER_BYTES]
        self._out[:] = start.ljust(_SLOT_BYTES) * self.size
        began = time.monotonic()
        # This reaches every rank in one hop. gloo's `all_gather` goes round a ring, and is slower.
        work = dist.all_to_all_single(self._received, self._sent, group=self.group, async_op=True)

        def collect() -> Messages:
            try:
                work.wait()
                payloads = [self._payload_of(rank, payload) for rank in range(self.size)]
            except RuntimeError as error:
                raise self._failure(purpose, time.monotonic() - began) from error
            return [pickle.loads(data) for data in payloads]

        return collect

    def _payload_of(self, rank: int, own: bytes) -> bytearray:
        slot = self._in[rank * _SLOT_BYTES : (rank + 1) * _SLOT_BYTES]
        length = int.from_bytes(slot[:_HEADER_BYTES])
        if length <= _SLOT_BYTES - _HEADER_BYTES:
            return slot[_HEADER_BYTES : _HEADER_BYTES + length]
        whole = bytearray(own if rank == self.rank else length)
        dist.broadcast(torch.frombuffer(whole, dtype=torch.uint8), rank, self.group)
        return whole

    def _failure(self, purpose: str, waited: float) -> Exception:
        if waited < 0.9 * self._seconds:
            return ConnectionError(
                f"Rank {self.rank} lost another rank while waiting for {purpose}. The cause is in "
                "that rank's own error, if it lived to show one."
            )
        return TimeoutError(
            f"Rank {self.rank} waited {waited:.0f} s for {purpose}, and {self._absent()} did not "
            "come. Look for what holds it up; if it is only slow, raise `timeout`."
        )

    def _absent(self) -> str:
        """Name the stalled ranks. They are those that do not report a time-out to the store."""
        with contextlib.suppress(Exception):
            self.store.set(f"waited/{self.rank}", "")
            time.sleep(1)
            silent = [str(r) for r in range(self.size) if not self.store.check([f"waited/{r}"])]
            if silent:
                return f"rank {', '.join(silent)}"
        return "another rank"
