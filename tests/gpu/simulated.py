"""A device that computes real values on the CPU, and refuses to mix with it as a GPU does.

It has no streams, graphs, pinned memory or bfloat16. Installing it cannot be undone, so it needs a
process of its own.
"""

import os
import weakref
from types import SimpleNamespace

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

from foveal.runtime import devices

NAME, MEMORY = "simulated", 10**9  # Little, so that a few photos fill a batch.
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
aten = torch.ops.aten
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}

_libraries = []  # Their kernels last only as long as they do.


class DeviceTensor(torch.Tensor):
    """Claims to be on the device, and keeps its values in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        with torch.inference_mode(host.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls,
                host.shape,
                host.stride(),
                host.storage_offset(),
                dtype=host.dtype,
                device=torch.device(NAME, 0),
            )
        tensor.host = host
        module.count(host.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        # Inference mode leaves `to` and its like whole, which would hide where they send a tensor.
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), COMPOSITE):
            return operation._op_dk(COMPOSITE, *args, **kwargs or {})
        return run(operation, *args, **kwargs or {})

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)  # As if every file were loaded onto the CPU.

    def __repr__(self):
        return f"DeviceTensor({self.host})"


def run(operation, *args, **kwargs):
    """Run an operation on the CPU, and put its results on the device that it asks for."""
    check_devices(operation, args, kwargs)
    given = {id(t.host): t for t in tree_leaves((args, kwargs)) if isinstance(t, DeviceTensor)}
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda t: t.host, (args, kwargs))
    if target := kwargs.get("device"):
        host_kwargs |= {"device": devices.CPU}
    if "non_blocking" in kwargs:
        host_kwargs |= {"non_blocking": False}
    results = operation(*host_args, **host_kwargs)
    if operation is aten.copy_.default:
        return args[0]
    if target and target.type != NAME:
        return results

    def on_device(host):
        is_in_place = operation._schema.is_mutable and id(host) in given
        return given[id(host)] if is_in_place else DeviceTensor(host)

    return tree_map_only(torch.Tensor, on_device, results)


def check_devices(operation, args, kwargs):
    """As in CUDA, the only CPU tensors allowed are copies, indices, and scalars that are read."""
    if operation.overloadpacket in COPIES:
        return
    if operation.overloadpacket in INDEXING and isinstance(args[0], DeviceTensor):
        args = args[0], args[2:]
    for position, tensor in enumerate(tree_leaves((args, kwargs))):
        if isinstance(tensor, torch.Tensor) and not isinstance(tensor, DeviceTensor):
            is_written = position == 0 and operation._schema.is_mutable
            if tensor.ndim or is_written:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {operation} got one of "
                    f"shape {tuple(tensor.shape)} on {tensor.device}."
                )


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor` copies this way, with `__torch_dispatch__` turned off."""
    target.host.copy_(source)
    return target


class Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU. Its memory is that of tensors, with no kernel's workspace."""

    def __init__(self):
        self.sizes, self.peak, self.allocations = {}, 0, 0

    def count(self, storage):
        if (key := id(storage)) not in self.sizes:
            self.sizes[key] = storage.nbytes()
            self.allocations += 1
            weakref.finalize(storage, self.sizes.pop, key)
            self.peak = max(self.peak, self.memory_allocated())

    def memory_stats(self):
        return {"allocation.all.allocated": self.allocations}

    def memory_allocated(self):
        return sum(self.sizes.values())

    def max_memory_allocated(self):
        return self.peak

    def reset_peak_memory_stats(self):
        self.peak = self.memory_allocated()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=MEMORY)


module = Module()


def install():
    """Make it the one GPU of this process, and of the Dask workers that this process starts."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
    _libraries.append(kernels)
    # Kernels reach every thread, which a TorchDispatchMode would not.
    for factory in aten.empty.memory_format, aten.empty_strided.default, *_ranges():
        kernels.impl(factory, lambda *args, op=factory, **kwargs: run(op, *args, **kwargs))
    kernels.impl(aten._copy_from.default, _copy_from)

    devices.BACKENDS[NAME] = devices.Backend(True, False, False, "gloo")
    devices.usable_gpus = lambda: [torch.device(NAME, 0)]
    os.environ["DASK_DISTRIBUTED__WORKER__PRELOAD"] = repr([__name__])


def _ranges():
    """These would otherwise resize an empty tensor, which a subclass cannot follow."""
    arange = aten.arange
    return arange.default, arange.start, arange.start_step, aten.linspace.default, aten.eye.default


def dask_setup(worker):
    install()
