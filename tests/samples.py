"""Small data sets, and ways to run the commands as users do."""

import hashlib
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from skimage import data

from foveal.pipeline.datasets import DatasetSpec

BIN = Path(sys.executable).parent
SPLITS = ("train", "val", "train", "test", "train")
SIZES = [(640, 480), (300, 500), (224, 224), (120, 90), (800, 160), (1000, 750)]
GPU = torch.device("cuda", 0)
needs_gpu = pytest.mark.gpu
DEVICES = [
    pytest.param(torch.device("cpu"), id="cpu"),
    pytest.param(GPU, marks=needs_gpu, id="gpu"),
]


@cache
def scenes():
    return [
        Image.fromarray(p) for p in (data.astronaut(), data.coffee(), data.chelsea(), data.rocket())
    ]


def picture(number, size=None, scene=None):
    """A different photo for each number."""
    turned = scenes()[(number if scene is None else scene) % 4].rotate(7 * number)
    return turned.resize(size or SIZES[number % len(SIZES)], Image.Resampling.BICUBIC)


def rated_folder(root, count, size=None, splits=("train",)):
    """Photos with synthetic votes from 1 to 5: the dark ones get low votes."""
    root.mkdir(parents=True)
    lines = ["photo,split,count_1,count_2,count_3,count_4,count_5"]
    for number in range(count):
        # Each scene comes both light and dark, so that only darkness tells the votes.
        turn, place = divmod(number, len(splits))
        dark, image = turn % 2, picture(number, size, scene=place + turn // 2)
        image.point(lambda level, dark=dark: level // 4 if dark else level).save(
            root / f"{number}.jpg"
        )
        votes = f"9,{number + 1},2,1,0" if dark else f"0,1,2,{number + 1},9"
        lines.append(f"{number}.jpg,{splits[number % len(splits)]},{votes}")
    (root / "votes.csv").write_text("\n".join(lines) + "\n")
    return DatasetSpec("folder", root)


def call(program, *words, ok=True):
    """A command in this process, which saves the seconds that `run` takes to import torch."""
    main = import_module(f"foveal.{'tools' if program == 'foveal' else program}.cli").main
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result


def run(*words, ok=True, **options):
    done = subprocess.run(
        [BIN / words[0], *map(str, words[1:])], capture_output=True, text=True, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stderr
    return done


@contextmanager
def started(*words, **options):
    """A command in a process group of its own, which does not outlive the test."""
    command = [BIN / words[0], *map(str, words[1:])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A background job inherits a deaf ear to Ctrl-C.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with psutil.Popen(command, start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            kill(process)


def with_startup_code(folder, code):
    """An environment in which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def wait_until(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def contents(folder, pattern="*"):
    """Less the features that a training may have cached in a shared store."""
    files = (f for f in folder.rglob(pattern) if f.is_file() and f.parent.parent.name != "features")
    return {str(f.relative_to(folder)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


def times(folder):
    return {
        str(f.relative_to(folder)): f.stat().st_mtime_ns for f in folder.rglob("*") if f.is_file()
    }


def touched(before, folder):
    """The stages' tars that have been written since `before = times(folder)`."""
    return {n for n, time in times(folder).items() if n.endswith(".tar") and before.get(n) != time}


def gap(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float))


def run_in_tritons_interpreter(check):
    """In a new process, since Triton reads the setting as it is imported."""
    pytest.importorskip("triton")
    script = f"from {check.__module__} import {check.__name__} as check; check()"
    env = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
