"""Moves arrays to and from a GPU without making a core wait for it. On a CPU nothing moves."""

from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def fetch(tensors: Iterable[Tensor]) -> list[NDArray[Any]]:
    tensors = list(tensors)
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        # Any other way to wait spins, on a core that could be decoding.
        copied = torch.cuda.Event(blocking=True)
        copied.record(torch.cuda.current_stream(gpu))
        copied.synchronize()
    return [copy.numpy() for copy in copies]
