"""Chooses where the arithmetic runs, and how."""

import ctypes
import platform
import re

import torch

from foveal.runtime.errors import FovealError

CPU = torch.device("cpu")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def find_devices(name: str) -> list[torch.device]:
    """The devices that --device names: `auto` and `cuda` mean every GPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise FovealError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    gpu_count = 0 if name == "cpu" else torch.cuda.device_count() * torch.cuda.is_available()
    gpus = [torch.device("cuda", index) for index in range(gpu_count)]
    if name in ("auto", "cpu"):
        return gpus or [CPU]
    chosen = [gpu for gpu in gpus if name in ("cuda", str(gpu))]
    if not chosen:
        raise FovealError(
            f"Device {name} is not here: torch sees {gpu_count} GPUs. Use --device cpu or auto."
        )
    return chosen


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported()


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
