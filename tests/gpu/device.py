"""What runs in, or talks to, the process that has a simulated GPU or a real one."""

import os
import shutil
from unittest.mock import patch

import torch
from matplotlib.figure import Figure

from foveal.runtime.devices import find_devices
from tests.gpu import simulated
from tests.samples import call


def set_up_process(is_simulated):
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # No bfloat16, so that the CPU gives fp32.
    Figure.savefig = lambda _, file, **__: file.write(b"unrendered")
    if is_simulated:
        torch.set_num_threads(1)
        simulated.install()


def the_gpu():
    return find_devices("auto")[0]


def run_command(words, cache):
    """The command's output, and whether this process put anything on the GPU for it."""

    def allocations():
        return torch.get_device_module(the_gpu()).memory_stats().get("allocation.all.allocated", 0)

    before = allocations()
    with patch.dict(os.environ, FOVEAL_CACHE=str(cache), FOVEAL_FEATURES_GB="1"):
        return call(*words).output, allocations() > before


class Device:
    """Runs functions and commands in the process that has the GPU."""

    def __init__(self, pool, is_simulated):
        self.pool, self.is_simulated = pool, is_simulated
        self.type = simulated.NAME if is_simulated else "cuda"
        self.tolerance = 1e-3 if is_simulated else 0.05  # A real GPU computes in bfloat16.

    def run(self, function, *arguments):
        return self.pool.submit(function, *arguments).result()

    def beside_cpu(self, command, folder, copy=None, **paths):
        """Run a command twice, and return what stood for `{out}`: the GPU's folder, then the CPU's.

        Each has its own cache, and `copy` as its shards, so neither finds the other's features.
        """
        outs = folder / "device", folder / "cpu"
        for out, name, precision in zip(outs, ("auto", "cpu"), ("auto", "fp32"), strict=True):
            out.mkdir(parents=True, exist_ok=True)
            if copy:
                shutil.copytree(copy, out / "shards")
            words = [word.format(out=out, precision=precision, **paths) for word in command.split()]
            words.append(f"--device={name}")
            output, used = self.run(run_command, words, out / "cache")
            # A build's workers are other processes, which it names by their device.
            assert (used or f"on {self.type}" in output) == (name == "auto"), output
        return outs
