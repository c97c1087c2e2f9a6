"""What Foveal makes of a machine, and what it leaves alone. The GPUs here are mocks."""

import ctypes
import os
import subprocess
import sys
import warnings
from unittest.mock import Mock

import click
import psutil
import pytest
import torch
from click.testing import CliRunner

from foveal.pipeline.ops.excitation import Convolution
from foveal.runtime import devices, threads
from foveal.runtime.commands import Commands
from foveal.runtime.devices import CPU, find_devices
from tests.samples import GPU, run_in_tritons_interpreter

BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def warned(monkeypatch, tmp_path):
    """The warnings, on a machine whose programs are those in `tmp_path`."""
    messages = []
    monkeypatch.setattr(devices, "warn", messages.append)
    monkeypatch.setattr(devices, "usable_gpus", devices.usable_gpus.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return messages


@pytest.mark.parametrize(("cuda", "remedy"), [(None, "CUDA build"), ("13.0", "NVIDIA driver")])
def test_a_gpu_that_torch_misses_gets_its_remedy(warned, monkeypatch, tmp_path, cuda, remedy):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert find_devices("auto") == [CPU] and not warned

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert find_devices("auto") == find_devices("cpu") == [CPU]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    find_devices("auto")
    assert len(warned) == 1 and remedy in warned[0]


def test_an_old_driver_is_named(warned, monkeypatch):
    def is_available():
        warnings.warn("The driver is too old (found version 12020). Please update.", stacklevel=1)
        return False

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert find_devices("auto") == [CPU]
    assert "(found version 12020)" in warned[0] and "580" in warned[0]


def test_a_kernel_is_tried_on_just_the_gpus_in_doubt(warned, monkeypatch):
    capabilities = [(8, 9), (6, 1), (12, 0), (13, 0), (11, 0)]
    errors, tried = {1: NO_KERNEL, 2: NO_KERNEL, 4: BUSY}, []

    def ones(size, device):
        tried.append(device.index)
        if device.index in errors:
            raise RuntimeError(errors[device.index])
        return torch.zeros(size)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", "card {}".format)
    assert [gpu.index for gpu in find_devices("auto")] == [0, 3, 4]
    assert tried == [1, 2, 3, 4] and len(warned) == 2
    assert "card 1" in warned[0] and "6.1" in warned[0] and "Install" in warned[0]


def check_probe():
    from foveal.runtime.triton_probe import launch

    assert launch(CPU).tolist() == [1]


@pytest.mark.slow
def test_the_probe_in_tritons_interpreter():
    run_in_tritons_interpreter(check_probe)


@pytest.mark.parametrize("error", [None, Exception("ptxas fatal"), PermissionError()])
def test_triton_is_used_only_if_it_compiles(warned, monkeypatch, error):
    pytest.importorskip("triton")
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda _: True)
    monkeypatch.setattr("foveal.runtime.triton_probe.launch", Mock(side_effect=error))
    assert devices.runs_triton.__wrapped__(GPU) == (error is None) == (not warned)


def invoke(callback):
    return CliRunner().invoke(Commands(commands=[click.Command("go", callback=callback)]), ["go"])


def test_exclusive_mode_names_the_option():
    done = invoke(Mock(side_effect=RuntimeError(BUSY)))
    assert done.exit_code == 1 and "--workers-per-gpu 1" in done.stderr


MALLOC = """
import ctypes, platform, unittest.mock
from foveal.runtime.process import own_process, tune_malloc
libc = unittest.mock.Mock()
ctypes.CDLL, platform.libc_ver = lambda _: libc, lambda: ("glibc", "")
tune_malloc()
assert not libc.mallopt.called
own_process()
tune_malloc()
assert libc.mallopt.called
"""


def test_malloc_is_tuned_in_foveals_own_process_and_not_in_a_host_program():
    subprocess.run([sys.executable, "-c", MALLOC], check=True)


def test_a_command_that_prepares_a_device_tunes_malloc(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", libc := Mock())
    invoke(lambda: devices.prepare(CPU))
    assert libc().mallopt.called


HOST = """
import sys, cv2, numpy, torch
backends, cudnn = torch.backends, torch.backends.cudnn

def settings():
    found = [torch.get_num_threads(), cv2.getNumThreads(), cudnn.deterministic, cudnn.benchmark]
    for precision in "ieee", "none", "tf32":  # What follows the main setting must go on doing so.
        backends.fp32_precision = precision
        found += [cudnn.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision]
    return found

before = settings()
backends.fp32_precision = "ieee"
from foveal.tools import Scorer
[result] = Scorer.load(sys.argv[1])(numpy.zeros((64, 64, 3), "uint8"))
assert result.score and backends.fp32_precision == "ieee" and settings() == before
"""


@pytest.mark.slow
def test_scoring_works_under_a_hosts_settings_and_keeps_them(trained):
    subprocess.run([sys.executable, "-c", HOST, trained("ffven")], check=True)


def test_exact_convolutions_ask_for_no_tf32(monkeypatch):
    norm = {f"n.{n}": torch.ones(1) for n in ("weight", "bias", "running_mean", "running_var")}
    layer = Convolution({"c.weight": torch.ones(1, 1, 1, 1), **norm}, "c", "n")
    monkeypatch.setattr(torch, "_convolution", spy := Mock(wraps=torch._convolution))
    layer.backpropagate(layer(torch.ones(1, 1, 2, 2)), torch.ones(1, 1, 2, 2))
    flags = [(call.kwargs["allow_tf32"], call.kwargs["deterministic"]) for call in spy.mock_calls]
    assert flags == [(False, True)] * 3


V1 = "cpu,cpuacct/cpu.cfs_{}_us"


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}, 1),
        ("2:cpu,cpuacct:/docker/a", {V1.format("quota"): "400", V1.format("period"): "100"}, 4),
        ("2:cpu,cpuacct:/", {V1.format("quota"): "-1", V1.format("period"): "100"}, 64),
    ],
)
def test_cores_are_counted_within_a_containers_quota(monkeypatch, tmp_path, own, files, cores):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "OWN_CGROUPS", tmp_path / "own")
    assert threads.core_count() == cores


@pytest.mark.parametrize(
    ("own", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_memory_is_counted_within_a_containers_limit(monkeypatch, tmp_path, own, file):
    monkeypatch.setattr(threads, "CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "OWN_CGROUPS", tmp_path / "own")
    assert threads.memory_limit() == psutil.virtual_memory().total
    (tmp_path / "own").write_text(own)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    assert threads.memory_limit() == 1_000_000
