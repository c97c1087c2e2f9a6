"""Finds the CPU or GPUs to run on, and says what each can do."""

import os
import platform
import re
import subprocess
import warnings
from functools import cache
from typing import NamedTuple

import torch

from foveal.runtime.errors import FovealError
from foveal.runtime.process import tune_malloc
from foveal.runtime.terminal import warn

CPU = torch.device("cpu")
TORCH_BUILDS = "https://pytorch.org/get-started/locally/"
NO_KERNEL = re.compile("no kernel image|invalid device function|PTX")  # CUDA's wording.

GPU_BYTES_PER_WORKER = 6 * 10**9  # The least share of a GPU that a worker gets by default.
# The rest of a worker's share is for its CUDA context and its weights.
BATCHES_SHARE_OF_WORKER = 2 / 3
# Even alone on a GPU, a batch leaves room for a display, an optimizer and a training step's graph.
BATCH_SHARE_OF_GPU = 1 / 4

_workers_per_gpu = 1


class Backend(NamedTuple):
    """What other modules need to know of a kind of device."""

    is_accelerator: bool  # It runs large batches asynchronously, while the CPU loads the next.
    pins_memory: bool
    has_graphs: bool  # It can capture and replay CUDA graphs.
    process_group: str  # The backend for torch.distributed.


BACKENDS = {
    "cpu": Backend(False, False, False, "gloo"),
    "cuda": Backend(True, True, True, "cpu:gloo,cuda:nccl"),
}


def backend_of(device: torch.device | str) -> Backend:
    return BACKENDS[torch.device(device).type]


def find_devices(name: str) -> list[torch.device]:
    """The devices that --device names: `auto` and `cuda` mean every GPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise FovealError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    gpus = [] if name == "cpu" else usable_gpus()
    if name in ("auto", "cpu"):
        return gpus or [CPU]
    chosen = [gpu for gpu in gpus if name in ("cuda", str(gpu))]
    if not chosen:
        raise FovealError(
            f"Device {name} is not here: torch can use {len(gpus)} GPUs. Use --device cpu or auto."
        )
    return chosen


@cache
def usable_gpus() -> list[torch.device]:
    """The GPUs that torch can use. For any other, it warns and says how to fix it."""
    with warnings.catch_warnings(record=True) as caught:  # torch gives the cause only as a warning.
        warnings.simplefilter("always")
        has_cuda = torch.cuda.is_available()
    if has_cuda:
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        return list(filter(_runs_kernels, gpus))
    if caught or _has_nvidia_gpu():
        warn(_why_no_cuda([str(warning.message) for warning in caught]))
    return []


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # Hidden on purpose.
        return False
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.returncode == 0 and bool(listing.stdout.strip())


def _why_no_cuda(causes: list[str]) -> str:
    start = f"The GPU goes unused: torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{start} is a CPU build. Install a CUDA build from {TORCH_BUILDS}"
    reason = f" ({causes[0].partition('. ')[0]})" if causes else ""
    return (
        f"{start} cannot start CUDA {torch.version.cuda}{reason}. Update the NVIDIA driver "
        "(CUDA 13 needs 580 or later), or install a torch for an older CUDA, such as 12.6, "
        f"from {TORCH_BUILDS}"
    )


def _runs_kernels(gpu: torch.device) -> bool:
    """Whether torch can run on a GPU. It tries a kernel only if it has none built for that GPU.

    Trying leaves a CUDA context, which takes memory and, in exclusive mode, the whole GPU.
    """
    major, minor = torch.cuda.get_device_capability(gpu.index)
    if any(f"sm_{major}{earlier}" in torch.cuda.get_arch_list() for earlier in range(minor + 1)):
        return True
    try:
        torch.ones(1, device=gpu).cpu()
    except RuntimeError as error:
        if not NO_KERNEL.search(str(error)):
            return True  # It may only be busy. The process that uses it will report the cause.
        name = torch.cuda.get_device_name(gpu.index)
        warn(
            f"The {name} goes unused: torch {torch.__version__} has no code for compute "
            f"capability {major}.{minor}. Install a torch that has (the CUDA 12.6 build "
            f"for an old card, the latest for a new one) from {TORCH_BUILDS}"
        )
        return False
    return True


@cache
def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    try:
        # The second check obeys ONEDNN_MAX_CPU_ISA, but passes where bfloat16 is only emulated.
        return (
            torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
    except AttributeError:  # Both are private, so a later torch may lack them.
        return False


def has_fast_int8(device: torch.device) -> bool:
    """Whether this is a CPU that oneDNN has int8 kernels for."""
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_vectors and torch.backends.mkldnn.is_available()


@cache
def runs_triton(device: torch.device) -> bool:
    """Whether Triton kernels compile here. If not, torch gives the same results more slowly."""
    if device.type != "cuda" or not has_fast_bfloat16(device):  # Triton needs the same GPUs.
        return False
    try:
        from foveal.runtime.triton_probe import launch

        launch(device)
    except Exception as error:  # noqa: BLE001  Each of Triton's tools has errors of its own.
        warn(
            f"The GPU would be faster with Triton, which cannot compile ({type(error).__name__}). "
            "It needs a C compiler, Python's headers and a TRITON_CACHE_DIR that it can write to."
        )
        return False
    return True


def gpu_memory(device: torch.device) -> int:
    """The GPU's total memory, in bytes."""
    return torch.get_device_module(device).get_device_properties(device).total_memory


def workers_that_fit(device: torch.device) -> int:
    """How many workers a GPU has memory for. It is at least one."""
    return max(1, gpu_memory(device) // GPU_BYTES_PER_WORKER)


def share_gpu(workers: int) -> None:
    """Size this process's batches for a GPU that this many workers share equally."""
    global _workers_per_gpu
    _workers_per_gpu = workers


def batch_memory(device: torch.device, at_once: int = 1) -> int:
    """The bytes of a GPU that one batch may take, if a worker runs `at_once` of them together."""
    share = BATCHES_SHARE_OF_WORKER / (_workers_per_gpu * at_once)
    return int(gpu_memory(device) * min(share, BATCH_SHARE_OF_GPU))


def describe(device: torch.device) -> str:
    """A device's name, for logs and reports."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def prepare(device: torch.device) -> None:
    """Set this process up for repeatable, fast work on a device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    tune_malloc()
