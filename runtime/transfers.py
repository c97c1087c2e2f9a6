"""Copies arrays to and from a GPU without blocking the CPU."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.runtime.devices import backend_of


def stacked(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Stack arrays into a CPU tensor, pinned if `device` can then copy it asynchronously."""
    dtype = getattr(torch, arrays[0].dtype.name)
    pinned = backend_of(device).pins_memory
    batch = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=pinned)
    np.stack(arrays, out=batch.numpy())  # torch would copy on every core, for every thread.
    return batch


def send_stacked(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Stack arrays into one tensor on `device`."""
    return stacked(arrays, device).to(device, non_blocking=True)


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy one array to `device`."""
    return send_stacked([array], device)[0]


def as_bytes(tensor: Tensor) -> memoryview:
    """A tensor's content, also for types that NumPy lacks, such as bfloat16."""
    return tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data


def fetch(tensors: Iterable[Tensor]) -> list[NDArray[Any]]:
    """Copy tensors to the CPU as arrays, waiting once for each GPU."""
    tensors = list(tensors)
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        # Other ways to wait busy-loop, on a core that could be decoding.
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(gpu))
        copied.synchronize()
    return [copy.numpy() for copy in copies]
