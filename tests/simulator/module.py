"""`torch.sim`: what `torch.cuda` is to CUDA."""

import contextlib
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from simulator import waits

generator = torch.Generator()


class Event:
    """Every operation has finished when it returns, so events and streams have nothing to order."""

    def __init__(self, *_, **__):
        pass

    def query(self):
        return True

    def record(self, stream=None):
        pass

    wait = record

    def synchronize(self):
        waits.note("synchronize")


class Stream(Event):
    def record_event(self, event=None):
        return event or Event()

    wait_event = wait_stream = Event.record


def install():
    module = types.ModuleType("torch.sim")
    module.Event, module.Stream = Event, Stream
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.set_device = lambda device: None
    module.current_stream = lambda device=None: Stream()
    module.device = module.stream = lambda _: contextlib.nullcontext()
    module.synchronize = lambda device=None: waits.note("synchronize")
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    # The seed is shifted, because a GPU does not draw the CPU's numbers either.
    module.manual_seed_all = lambda seed: generator.manual_seed(seed + 1)
    module.get_rng_state = lambda device=None: generator.get_state()
    module.set_rng_state = lambda state, device=None: generator.set_state(state)
    _setup_privateuseone_for_python_backend("sim", module)
    torch.autograd.set_multithreading_enabled(False)
