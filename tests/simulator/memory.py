"""The device's memory is the host's. These functions give it one device's label or the other's."""

import ctypes

import torch

_CPU_KERNEL = torch._C.DispatchKey.CPU
_DEVICE_OFFSET, _EXTENSION_DEVICE = 8, 12  # DLPack's place for a device, and its code for ours.
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_host(tensor):
    """Return a CPU tensor over the same memory. It does not keep that memory alive."""
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def as_device(host):
    """Return a "sim" tensor that owns a CPU tensor's memory."""
    storage = host.untyped_storage()
    raw = torch.empty(0 if storage.nbytes() else 8, dtype=torch.uint8, device="cpu")
    capsule = torch.utils.dlpack.to_dlpack(raw.set_(storage) if storage.nbytes() else raw)
    label = ctypes.c_int32.from_address(_address_in(capsule, b"dltensor") + _DEVICE_OFFSET)
    label.value = _EXTENSION_DEVICE
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return point(tensor, torch.from_dlpack(capsule).untyped_storage(), host)


def point(tensor, storage, like):
    """Make `tensor` a view of `storage`, laid out as `like` is."""
    layout = like.storage_offset(), like.shape, like.stride()
    torch.ops.aten.set_.source_Storage_storage_offset._op_dk(_CPU_KERNEL, tensor, storage, *layout)
    return tensor


def avoid_the_allocator():
    """Python cannot give the device an allocator, and torch crashes if it looks for one."""
    clone, resize = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def clone_as_tensor(storage):
        if storage.device.type != "sim":
            return clone(storage)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return whole.clone().untyped_storage()

    def keep_size(storage, size):  # FSDP frees its buffers this way.
        return storage if storage.device.type == "sim" else resize(storage, size)

    def load(storage, location):
        if not location.startswith("sim"):
            return None
        return torch.empty(0, dtype=torch.uint8).set_(storage).to("sim").untyped_storage()

    torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = clone_as_tensor, keep_size
    torch.serialization.register_package(1, lambda _: None, load)
