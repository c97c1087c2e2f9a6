"""How workers share a machine: their devices and threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from foveal.runtime.threads import core_count, memory_limit

if TYPE_CHECKING:
    import torch

CPU_COUNT, MEMORY_LIMIT = core_count(), memory_limit()
RAM_PER_CPU_WORKER = 2 * 10**9
MAX_WORKERS = max(1, min(CPU_COUNT, MEMORY_LIMIT // RAM_PER_CPU_WORKER))
# One process cannot feed a fast GPU, because Python runs one thread at a time. So several share it.
RAM_PER_GPU_WORKER, CORES_PER_GPU_WORKER = 4 * 10**9, 2
MAX_REMOTE_THREADS = 8


@dataclass(frozen=True)
class WorkerResources:
    """The device and the number of threads that one worker uses."""

    device: str  # By name, so that only workers need to import torch.
    threads: int
    workers_per_gpu: int = 1  # This one included. They share its memory equally.

    def claim(self) -> "torch.device":
        """Set this process up to use them, and return the device."""
        import cv2
        import torch

        from foveal.runtime.devices import backend_of, prepare, share_gpu

        prepare(device := torch.device(self.device))
        share_gpu(self.workers_per_gpu)
        torch.set_num_threads(1 if backend_of(self.device).is_accelerator else self.threads)
        cv2.setNumThreads(1)
        return device


CPU_WORKER = WorkerResources("cpu", max(1, CPU_COUNT // MAX_WORKERS))  # As `plan_workers` plans it.
Work = Callable[[WorkerResources], Any]


class Task(NamedTuple):
    """What to do once a worker has a device, and the files that the worker must be able to read."""

    work: Work
    paths: Sequence[Path] = ()


def plan_workers(device_name: str, workers_per_gpu: int | None = None) -> list[WorkerResources]:
    """Plan one worker for each core, or several for each GPU, within the machine's memory."""
    from foveal.runtime.devices import backend_of, find_devices, workers_that_fit

    devices, per_device, total_threads = find_devices(device_name), MAX_WORKERS, CPU_COUNT
    if backend_of(devices[0]).is_accelerator:
        host_fits = min(CPU_COUNT // CORES_PER_GPU_WORKER, MEMORY_LIMIT // RAM_PER_GPU_WORKER)
        gpu_fits = min(map(workers_that_fit, devices))
        per_device = workers_per_gpu or max(1, min(host_fits // len(devices), gpu_fits))
        total_threads *= 2  # To use the cores of workers that are waiting for the GPU or the disk.
    threads = max(1, total_threads // (per_device * len(devices)))
    return [WorkerResources(str(device), threads, per_device) for device in devices * per_device]


def plan_remote_worker(device_name: str, tasks: int) -> WorkerResources:
    """Plan for one of the `tasks` that a worker of the user's own cluster runs at once."""
    from foveal.runtime.devices import backend_of, find_devices, workers_that_fit

    device = find_devices(device_name)[0]
    if not backend_of(device).is_accelerator:
        return WorkerResources(str(device), 1)
    threads = min(MAX_REMOTE_THREADS, max(1, CPU_COUNT // tasks))
    # It cannot see the GPU's other workers, so it leaves room for as many as fit.
    return WorkerResources(str(device), threads, max(tasks, workers_that_fit(device)))
