"""Chooses where the arithmetic runs, and how."""

import ctypes
import platform
import re
from functools import cache
from subprocess import SubprocessError

import torch

from foveal.runtime.errors import FovealError
from foveal.runtime.terminal import warn

CPU = torch.device("cpu")
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4


def find_devices(name: str) -> list[torch.device]:
    """The devices that --device names: `auto` and `cuda` mean every GPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise FovealError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    gpus = [] if name == "cpu" else _usable_gpus()
    if name in ("auto", "cpu"):
        return gpus or [CPU]
    chosen = [gpu for gpu in gpus if name in ("cuda", str(gpu))]
    if not chosen:
        raise FovealError(
            f"Device {name} is not here: torch can use {len(gpus)} GPUs. Use --device cpu or auto."
        )
    return chosen


@cache
def _usable_gpus() -> list[torch.device]:
    if not torch.cuda.is_available():
        return []
    built_for = [
        int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    ]
    usable = []
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor >= min(built_for, default=0):
            usable.append(torch.device("cuda", index))
        else:
            warn(f"This build of torch is too new for the {torch.cuda.get_device_name(index)}.")
    return usable


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


@cache
def runs_triton(device: torch.device) -> bool:
    """Where it does not, plain torch operations give the same results more slowly."""
    if device.type != "cuda" or not has_fast_bfloat16(device):  # Triton needs the same GPUs.
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # Compiles a little C, the first time.
    except (ImportError, RuntimeError, OSError, SubprocessError, AssertionError):
        warn("The GPU would be faster with Triton, which needs a C compiler and Python's headers.")
        return False
    return True


def gpu_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def prepare(device: torch.device) -> None:
    """Set this process up for repeatable, fast work on a device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each large tensor back to the kernel, and faults it in again a moment later.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_TOP_PAD, 2**26)  # The same, for the heaps of threads.
