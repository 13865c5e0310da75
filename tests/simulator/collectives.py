"""Collectives for the device, which gloo runs on the same memory."""

import functools
import warnings

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from simulator import memory
from simulator.kernels import mapped, tensors_in

_NAMES = ("_allgather_base_", "_reduce_scatter_base_", "allgather_", "allreduce_", "broadcast_")
_libraries = []  # A library's registrations end when it is freed.


def _run(op, *arguments):
    tensors = tensors_in(arguments)
    hosts = {id(tensor): memory.as_host(tensor) for tensor in tensors}
    result = op(*mapped(lambda tensor: hosts[id(tensor)], arguments))
    dist.Work.unbox(result[-1]).wait()  # The memory is only borrowed.
    owners = {id(hosts[id(tensor)]): tensor for tensor in tensors}
    return mapped(lambda tensor: owners.get(id(tensor), tensor), result)


class _WithoutPinning(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        options = dict(kwargs or {})
        if op is torch.ops.aten.is_pinned.default:
            return True
        if options.get("pin_memory"):
            options["pin_memory"] = False
        if op is torch.ops.aten._to_copy.default and not args[0].is_cpu:
            options["non_blocking"] = False
        return op(*args, **options)


def without_pinning():
    """Return a context that grants requests for pinned memory, such as DDP's, with plain memory."""
    return _WithoutPinning()


def install():
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # torch says that its kernels are replaced.
        for name in _NAMES:
            op = getattr(torch.ops.c10d, name).default
            library.impl(name, functools.partial(_run, op), "PrivateUse1")
    dist.Backend.default_device_backend_map["sim"] = "gloo"
