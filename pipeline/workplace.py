"""How workers share a machine: their devices, threads and batch sizes."""

from dataclasses import dataclass
from typing import Self

import cv2
import torch
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from foveal.pipeline.batch import batch_size_for, prefers_canvas
from foveal.runtime.devices import gpu_memory, prepare

CPU_WORKER_BYTES = 2 * 10**9
# One process cannot feed a fast GPU, because Python runs one thread at a time. So several share it.
GPU_WORKER_BYTES, GPU_WORKER_VIDEO_BYTES, GPU_WORKER_CORES = 4 * 10**9, 6 * 10**9, 2


@dataclass(frozen=True)
class Workplace:
    device: torch.device
    threads: int
    use_canvas: bool
    batch_size: int

    @classmethod
    def on(cls, device: torch.device, threads: int, working_size: int) -> Self:
        return cls(device, threads, prefers_canvas(device), batch_size_for(device, working_size))

    def set_up(self) -> None:
        """Ready this process for work here."""
        prepare(self.device)
        torch.set_num_threads(self.threads if self.device.type == "cpu" else 1)
        cv2.setNumThreads(1)


def workplaces(devices: list[torch.device], working_size: int) -> list[Workplace]:
    """One for each core, or several for each GPU, as far as memory allows."""
    if devices[0].type == "cpu":
        each = min(CPU_COUNT, MEMORY_LIMIT // CPU_WORKER_BYTES)
    else:
        each = min(
            min(CPU_COUNT // GPU_WORKER_CORES, MEMORY_LIMIT // GPU_WORKER_BYTES) // len(devices),
            min(map(gpu_memory, devices)) // GPU_WORKER_VIDEO_BYTES,
        )
    devices = devices * max(1, each)
    threads = max(1, CPU_COUNT // len(devices))
    return [Workplace.on(device, threads, working_size) for device in devices]
