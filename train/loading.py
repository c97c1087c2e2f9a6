"""Decodes batches in other processes. Threads take turns at Python, and keep a fast GPU waiting."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from foveal.runtime.errors import FovealError
from foveal.runtime.threads import core_count
from foveal.train import ranks

Item = TypeVar("Item")
Loaded = TypeVar("Loaded")

MOST_PROCESSES = 12
BATCHES_IN_FLIGHT = 4  # For each process: DataLoader's two, and room to spare.


def process_count(device: torch.device, batch_bytes: int) -> int:
    """Zero where shared memory cannot hold their batches, as in a container with its default."""
    if device.type == "cpu":
        return 0
    count = min(MOST_PROCESSES, core_count() * 3 // 4 // ranks.count_here())
    needed = ranks.count_here() * count * BATCHES_IN_FLIGHT * batch_bytes
    return count if needed < shutil.disk_usage("/dev/shm").free else 0


def in_processes(
    load: Callable[[Item], Loaded], items: Sequence[Item], count: int, device: torch.device
) -> Iterator[Loaded]:
    numbers: Any = range(len(items))
    loader = DataLoader(
        numbers,
        batch_size=None,
        collate_fn=partial(_attempt, load, items),
        num_workers=count,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",
    )
    for loaded in loader:
        if isinstance(loaded, Exception):
            raise loaded
        yield loaded


def _attempt(load: Callable[[Item], Loaded], items: Sequence[Item], number: Any) -> Any:
    try:
        return load(items[number])
    except (FovealError, OSError) as error:
        return error  # Raised here, it would come back wrapped in a traceback.
