"""The device's operations: the CPU's kernels, under CUDA's rules."""

import contextlib
import functools

import torch

from simulator import memory, module, waits

aten = torch.ops.aten

# These only describe memory, so the CPU's kernel can take the device's tensors as they are.
_VIEWS = {
    "_reshape_alias", "as_strided", "is_set_to", "set_", "unfold", "view", "view_as_complex",
    "view_as_real",
}  # fmt: skip
# The host needs these operations' results, or the sizes of their results.
_WAITING = {
    "_local_scalar_dense", "_unique2", "bincount", "equal", "masked_select", "nonzero",
    "unique_consecutive", "unique_dim",
}  # fmt: skip
# torch's generic versions of these know only its own backends, or would resize borrowed memory.
_WHOLE = ("convolution", "convolution_backward", "mse_loss", "native_layer_norm", "smooth_l1_loss")
_INDEXING = {"_index_put_impl_", "index", "index_put_"}
_TAKE_HOST_SCALARS = {"fill_", "masked_fill_", "where", *_INDEXING}
_libraries = []  # A library's registrations end when it is freed.


def mapped(function, value, kind=torch.Tensor):
    """Apply `function` to each instance of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        items = [mapped(function, item, kind) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(function, item, kind) for key, item in value.items()}
    return value


def tensors_in(value):
    found = []
    mapped(found.append, value)
    return found


@functools.cache
def _describe(op):
    """Return the operation's name, its arguments' names, and those that it writes to."""
    arguments = op._schema.arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    return op._schema.name.removeprefix("aten::"), [a.name for a in arguments], written


def _apply_rules(op, name, arguments, tensors, written):
    indices = [i for i in arguments[1] if i is not None] if name in _INDEXING else []
    takes_scalars = torch.Tag.pointwise in op.tags or name in _TAKE_HOST_SCALARS
    for tensor in (t for t in tensors if t.is_cpu):
        if tensor.ndim and any(tensor is index for index in indices):
            waits.note("indices from the host")
        elif tensor.ndim or not takes_scalars or any(tensor is w for w in written):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found sim:0 and cpu in {op}."
            )
    if name == "where" and tensors[0].is_cpu:
        waits.note("a condition from the host")
    if name in _WAITING or any(index.dtype is torch.bool for index in indices):
        waits.note(name)


def _run(op, *arguments, **options):
    name, names, written_names = _describe(op)
    if name in _VIEWS:
        return op._op_dk(torch._C.DispatchKey.CPU, *arguments, **options)
    given = dict(zip(names, arguments, strict=False)) | options
    written = tensors_in([given.get(each) for each in written_names])
    tensors = tensors_in((arguments, options))
    _apply_rules(op, name, arguments, tensors, written)
    hosts = {id(tensor): memory.as_host(tensor) for tensor in tensors}
    if name == "resize_" or "out" in op._overloadname:  # Borrowed memory cannot grow.
        empty = (tensor for tensor in written if not tensor.numel())
        hosts |= {id(t): torch.empty(t.shape, dtype=t.dtype, device="cpu") for t in empty}
    arguments, options = mapped(
        lambda x: torch.device("cpu") if isinstance(x, torch.device) else hosts[id(x)],
        (arguments, options),
        (torch.Tensor, torch.device),
    )
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with _own_random_stream() if draws else contextlib.nullcontext():
        result = op(*arguments, **options)
    for tensor in written:
        host = hosts[id(tensor)]
        if host.data_ptr() != tensor.data_ptr():
            memory.point(tensor, memory.as_device(host).untyped_storage(), host)
        elif host.shape != tensor.shape:
            memory.point(tensor, tensor.untyped_storage(), host)
    owners = {id(hosts[id(tensor)]): tensor for tensor in tensors}
    return mapped(lambda t: owners[id(t)] if id(t) in owners else memory.as_device(t), result)


@contextlib.contextmanager
def _own_random_stream():
    with torch.random.fork_rng(devices=[], device_type="sim"):
        torch.set_rng_state(module.generator.get_state())
        yield
        module.generator.set_state(torch.get_rng_state())


def _copy(source, target, non_blocking=False):
    # gloo returns the device's own memory as a tensor on the host, and DDP copies that back.
    moves = memory.as_host(source).data_ptr() != memory.as_host(target).data_ptr()
    if source.is_cpu != target.is_cpu and moves and not non_blocking:
        waits.note("copy to the host" if target.is_cpu else "copy to the device")
    memory.as_host(target).copy_(memory.as_host(source))
    return target


def _autocast_linear(x, weight, bias=None):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return aten.linear(*mapped(lambda t: t.to(dtype), (x, weight, bias))).float()


def install():
    fallbacks, overrides = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((fallbacks, overrides))
    fallbacks.fallback(_run, "PrivateUse1")
    overrides.impl("_copy_from", _copy, "PrivateUse1")
    for name in _WHOLE:
        op = getattr(aten, name).default
        overrides.impl(op, functools.partial(_run, op), "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    overrides.impl("linear", _autocast_linear, "AutocastPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # So `to` keeps a Parameter's identity.
        overrides.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    memory.avoid_the_allocator()
